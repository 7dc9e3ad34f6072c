"""Writing replies: JSON, server-sent events, and stopping when the client leaves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.errors import StokerError
from stoker.server.errors import describe

_SLICE_BYTES = 2**18

_encode = msgspec.json.Encoder().encode


def encoded(value: object) -> msgspec.Raw:
    """A part of a reply, written early: it then takes less memory, and the whole less time."""
    return msgspec.Raw(_encode(value))


class JsonReply(Response):
    """A JSON response."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends it in slices, so that a slow client's request keeps its admission slot."""
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        for offset in range(0, len(self.body), _SLICE_BYTES):
            piece = self.body[offset : offset + _SLICE_BYTES]
            has_more = offset + _SLICE_BYTES < len(self.body)
            await send({"type": "http.response.body", "body": piece, "more_body": has_more})
            if has_more:
                await asyncio.sleep(0)  # `send` waits only for a client that is behind


class BytesReply(JsonReply):
    """A response of plain bytes, which is sent in slices too."""

    media_type = "application/octet-stream"

    def render(self, content: bytes) -> bytes:
        return content


class LateJsonReply(Response):
    """A JSON response that awaits its content only when sent, so any thread may create it.

    Content that is a response already is sent as it is.
    """

    def __init__(self, content: Callable[[], Awaitable[object]]) -> None:
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        content = await self._content()
        reply = content if isinstance(content, Response) else JsonReply(content)
        await reply(scope, receive, send)


class DetachedReply(Response):
    """A response about work that goes on when it has been sent, or when its client has left."""

    def __init__(self, start: Callable[[], asyncio.Task[None]], reply: Response) -> None:
        """The endpoint calls `start` on the event loop, before `reply` is sent."""
        self.start = start
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._reply(scope, receive, send)


def event(data: object) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def _error_event(error: Exception) -> bytes:
    return event(describe(error)[1])


class EventStream(Response):
    """A response of server-sent events. It closes their generator however it ends.

    The status has gone by the time of an error, so it is sent as the events that `failed` makes.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        request_id: str,
        events: AsyncGenerator[bytes, None],
        failed: Callable[[Exception], bytes] = _error_event,
        end: bytes = b"data: [DONE]\n\n",
    ) -> None:
        self._request_id = request_id
        self._events = events
        self._failed = failed
        self._end = end
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        end = self._end
        try:
            async with aclosing(self._events):
                async for piece in self._events:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
        except Exception as error:
            if not isinstance(error, StokerError):
                logging.getLogger("stoker").exception("Request %r failed.", self._request_id)
            end = self._failed(error) + end
        await send({"type": "http.response.body", "body": end})


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, but cancel it if the client leaves. The request's body must have been read."""
    working = asyncio.create_task(work)
    leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    try:
        with suppress(asyncio.CancelledError):
            await working
    finally:
        del working  # its error's traceback leads back here, and that cycle would keep the body

"""uvicorn's HTTP connection, which declines upgrades and ends clients that stop making headway."""

from __future__ import annotations

import asyncio
import logging
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20


class _Parser(httptools.HttpRequestParser):
    """A parser that stops at an upgrade request, and keeps the bytes after it in `unread`."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own parser has
        self.unread: memoryview | None = None

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unread = memoryview(data)[upgrade.args[0] :]


class Connection(HttpToolsProtocol):
    """One HTTP connection, which ends a client that stalls for `timeout` seconds.

    That goes for reading too, since a stream's tokens pile up while its writes are paused.
    """

    parser: _Parser

    def __init__(self, *arguments: Any, timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.parser = _Parser(self)
        self._plain_head = b""
        self._timeout = timeout
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head(self._timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._reader_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self._plain_head and (unread := self.parser.unread) is not None:
            head, self._plain_head, self.parser = self._plain_head, b"", _Parser(self)
            super().data_received(head)
            if not self.transport.is_closing():
                super().data_received(cast(bytes, unread))
        if self._head_timer and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response("The request's URL and headers are larger than 1 MiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head(self._timeout)

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_timer, self._head_bytes = None, 0
        kept = [(name, value) for name, value in self.headers if name != b"upgrade"]
        if self.parser.should_upgrade() and len(kept) < len(self.headers):
            # Java's client offers h2c with each request. The parser takes the offer as accepted and
            # skips the body, so a new one reads the request again, as if it had made none.
            version = self.parser.get_http_version().encode()
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
            self._plain_head = b"\r\n".join([start, *map(b": ".join, kept), b"", b""])
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        _cancel(self._reader_timer)
        self._reader_timer = self.loop.call_later(self._timeout, self._cut_off)

    def resume_writing(self) -> None:
        _cancel(self._reader_timer)
        super().resume_writing()

    def _await_head(self, seconds: float) -> None:
        _cancel(self._head_timer)
        self._head_timer = self.loop.call_later(seconds, self._check_head)

    def _check_head(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
        else:  # pipelined, and nothing is read before the reply ahead of it ends
            self._await_head(self._timeout)

    def _cut_off(self) -> None:
        logging.getLogger("stoker").warning(
            "A client was cut off, as it left its reply unread for %g s (--client-timeout).",
            self._timeout,
        )
        self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()

"""What every POST route does before and around its own work."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Generic

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from stoker.server.body import AnyBody, parse_body, read_body
from stoker.server.replies import while_connected
from stoker.server.service import Service

_LARGE_BODY_BYTES = 4096  # parsing and tokenising this much takes about two milliseconds
# No dialect can name a picture, which may take long to fetch, without one of these in its body.
_MAY_HAVE_MEDIA = re.compile(rb"image|video|\\u00[67]")

# Checks and tokenises a request, on any thread. Generation begins when the reply is sent.
Handler = Callable[[Service, AnyBody, Headers], Response]


def post(path: str, schema: type[AnyBody], handler: Handler[AnyBody]) -> Route:
    return Route(path, _Endpoint(schema, handler), methods=["POST"])


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


class _Endpoint(Generic[AnyBody]):
    def __init__(self, schema: type[AnyBody], handler: Handler[AnyBody]) -> None:
        self._schema = schema
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = service_of(request)
        with service.admission.place() as place:
            try:
                data = await read_body(request, service.patience, place)
            except ClientDisconnect:
                return

            async def answer() -> None:
                reply = await self._prepare(service.holding(place), data, request.headers)
                await reply(scope, receive, send)

            await while_connected(answer(), receive)

    async def _prepare(self, service: Service, data: bytearray, headers: Headers) -> Response:
        lanes = service.lanes
        is_large = len(data) > _LARGE_BODY_BYTES  # enough to stall the other streams
        parse = partial(parse_body, data, self._schema)
        body = await lanes.computing.run(parse) if is_large else parse()
        service = service.serving(body.model, body.adapter)
        handle = partial(self._handler, service, body, headers)
        if service.llm.core.media and (is_large or _MAY_HAVE_MEDIA.search(data)):
            return await lanes.fetching.run(handle)
        if body.compiles:
            return await lanes.compiling.run(handle)
        return await lanes.computing.run(handle) if is_large else handle()

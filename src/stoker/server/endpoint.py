"""What every POST route does before and around its own work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Generic

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from stoker.server.http.body import AnyBody, parse_body, read_body
from stoker.server.http.decoding import in_utf8
from stoker.server.http.replies import while_connected
from stoker.server.service import Service

# A request within all three is prepared on the event loop, in a few milliseconds at most.
_SMALL_BODY_BYTES = 4096
_FEW_VALUES = 64
_FEW_SAMPLES = 8
_HUGE_BODY_BYTES = 2**20
# No dialect can name a picture, which may take long to fetch, without one of these in its body.
_SIGNS_OF_MEDIA = (b"image", b"video", rb"\u006", rb"\u007")

# Checks and tokenises a request, on any thread. Generation begins when the reply is sent.
Handler = Callable[[Service, AnyBody, Headers], Response]


def post(path: str, schema: type[AnyBody], handler: Handler[AnyBody]) -> Route:
    return Route(path, _Endpoint(schema, handler), methods=["POST"])


def service_of(request: Request) -> Service:
    """The only way for a route to get the service, so each sees the view for its request's key."""
    service: Service = request.app.state.service
    return service.for_tenant(request.user) if "user" in request.scope else service


async def short_body(request: Request, schema: type[AnyBody]) -> AnyBody:
    """For the routes that manage the server, which answer however full it is."""
    data = await read_body(request, service_of(request).patience)
    return parse_body(in_utf8(data) or b"{}", schema)


class _Endpoint(Generic[AnyBody]):
    def __init__(self, schema: type[AnyBody], handler: Handler[AnyBody]) -> None:
        self._schema = schema
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = service_of(request)
        with service.admission.place() as place:
            data = await read_body(request, service.patience, place)

            async def answer() -> None:
                reply = await self._prepare(service.holding(place), data, request.headers)
                await reply(scope, receive, send)

            await while_connected(answer(), receive)

    async def _prepare(self, service: Service, data: bytearray, headers: Headers) -> Response:
        lanes, size = service.lanes, len(data)
        is_small = size <= _SMALL_BODY_BYTES and data.count(b",") <= _FEW_VALUES
        lane = lanes.bulk if size > _HUGE_BODY_BYTES else lanes.computing

        def parse() -> tuple[AnyBody, bool]:
            text = in_utf8(data)
            fetches = service.llm.core.media and any(each in text for each in _SIGNS_OF_MEDIA)
            return parse_body(text, self._schema, service.place), bool(fetches)

        body, fetches = parse() if is_small else await lane.run(parse)
        data.clear()  # the body's strings take over its share of the place
        handle = partial(self._handler, service.serving(body.model, body.adapter), body, headers)
        if fetches:
            lane = lanes.fetching
        elif body.compiles and lane is not lanes.bulk:
            lane = lanes.compiling
        elif is_small and body.num_samples <= _FEW_SAMPLES:
            return handle()
        return await lane.run(handle)

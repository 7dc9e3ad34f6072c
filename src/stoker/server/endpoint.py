"""What every POST route does around its own work: admit, read, parse, prepare, and reply."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from stoker.errors import RequestError
from stoker.llm.thread_pools import Size
from stoker.server.admission import AdmissionSlot
from stoker.server.context import RequestContext
from stoker.server.http.body import AnyBody, BaseBody, fields_in, parse_body, read_body, typed_body
from stoker.server.http.decoding import in_utf8
from stoker.server.http.replies import DetachedReply, while_connected
from stoker.server.served import ServedModel
from stoker.server.service import Service

SEED_KEY = "stoker.seed"  # in the ASGI scope, for `RequestContext.seed`

# A request within all three is small.
_SMALL_BODY_BYTES = 4096
_FEW_VALUES = 64
_FEW_SAMPLES = 8
_HUGE_BODY_BYTES = 2**20
_TRUNCATION_HINT = re.compile(r",? or set truncate_prompt_tokens( to -1)?")

# Checks and tokenises a request, on any thread. Generation begins when the reply is sent.
Handler = Callable[[RequestContext, AnyBody], Response]
# Finds a request's model, on the event loop, or answers it with none.
Chooser = Callable[[Service, AnyBody], ServedModel | Response]


def _named_model(service: Service, body: BaseBody) -> ServedModel:
    return service.find(body.model_and_adapter[0])


class Action(NamedTuple):
    """How a request is read, and what answers it."""

    schema: type[Any]
    handler: Handler[Any]
    choose: Chooser[Any] = _named_model


def post(
    path: str,
    schema: type[AnyBody],
    handler: Handler[AnyBody],
    choose: Chooser[AnyBody] = _named_model,
) -> Route:
    """A route that gives the model work, and so needs an admission slot."""
    return Route(path, Endpoint(Action(schema, handler, choose)), methods=["POST"])


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def tenant_of(request: Request) -> int | None:
    """A hash of the request's API key, if the server has any."""
    tenant: int | None = request.scope.get("user")
    return tenant


@asynccontextmanager
async def model_in_query(request: Request) -> AsyncIterator[ServedModel]:
    """The server's model, loaded. Of several, it is the one that `?model=` names."""
    service = service_of(request)
    served = service.find(request.query_params.get("model") if service.residency else None)
    async with service.using(served):
        yield served


async def short_body(request: Request, schema: type[AnyBody]) -> AnyBody:
    """The body of a route that manages the server, which answers however full it is."""
    data = await read_body(request, service_of(request).client_timeout)
    return parse_body(in_utf8(data) or b"{}", schema)


class Endpoint:
    """The ASGI application of one route."""

    def __init__(self, action: Action | Callable[[Request, dict[str, Any]], Action]) -> None:
        """A function picks the action by the body's fields, on any thread."""
        self.action = action

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = service_of(request)
        async with AsyncExitStack() as uses:
            slot = uses.enter_context(service.admission.slot())
            data = await read_body(request, service.client_timeout, slot)

            async def answer() -> None:
                reply = await self._prepare(request, data, slot, uses)
                if isinstance(reply, DetachedReply):  # its work keeps the slot and the model
                    uses.push_async_callback(asyncio.wait, [reply.start()])
                await reply(scope, receive, send)

            await while_connected(answer(), receive)

    async def _prepare(
        self, request: Request, data: bytearray, slot: AdmissionSlot, uses: AsyncExitStack
    ) -> Response:
        """`uses` keeps the request's model loaded."""
        service, size, arrived_at = service_of(request), _size(data), time.monotonic()

        def parse() -> tuple[Action, BaseBody, bool]:
            fields = fields_in(in_utf8(data), slot)
            action = self.action(request, fields) if callable(self.action) else self.action
            body = typed_body(fields, action.schema)
            return action, body, body.has_media

        action, body, has_media = await service.thread_pools.prepare(parse, size)
        data.clear()  # the body's strings take over its share of the slot
        if isinstance(served := action.choose(service, body), Response):
            return served
        await uses.enter_async_context(service.using(served))
        context = RequestContext(
            service=service,
            served=served,
            adapter=served.find_adapter(*body.model_and_adapter),
            slot=slot,
            headers=request.headers,
            tenant=tenant_of(request),
            seed=request.scope.get(SEED_KEY),
            arrived_at=arrived_at,
            loaded_at=time.monotonic(),
        )
        return await service.thread_pools.prepare(
            partial(_handle, action.handler, context, body),
            "large" if size == "small" and body.num_samples > _FEW_SAMPLES else size,
            compiles=body.compiles,
            fetches=has_media and served.model.info.takes_media,
        )


def _handle(handler: Handler[Any], context: RequestContext, body: BaseBody) -> Response:
    """Runs a handler. Its errors advise truncation only if this body has the field for that."""
    try:
        return handler(context, body)
    except RequestError as error:
        if not hasattr(body, "truncate_prompt_tokens"):
            error.args = (_TRUNCATION_HINT.sub("", str(error)),)
        raise


def _size(data: bytearray) -> Size:
    if len(data) <= _SMALL_BODY_BYTES and data.count(b",") <= _FEW_VALUES:
        return "small"
    return "huge" if len(data) > _HUGE_BODY_BYTES else "large"

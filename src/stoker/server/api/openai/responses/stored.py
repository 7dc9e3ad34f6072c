"""The routes of /v1/responses/{id}, and other requests' references to stored responses."""

from __future__ import annotations

import re
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from stoker.errors import RequestError
from stoker.server import footprint
from stoker.server.api.common import Json
from stoker.server.api.openai.responses.reply import response_id_of
from stoker.server.context import RequestContext
from stoker.server.endpoint import service_of, tenant_of
from stoker.server.errors import HttpError
from stoker.server.http.body import read_body
from stoker.server.http.replies import EventStream, JsonReply, while_connected
from stoker.server.jobs import replay
from stoker.server.store import Store, Stored


async def by_id(request: Request) -> Response:
    store, key = _store_of(request), request.path_params["id"]
    await read_body(request, service_of(request).client_timeout)  # so that a disconnect comes next
    job = store.jobs.get(key)
    if request.method == "DELETE":
        if job:
            await job.cancel()
        else:
            _stored(store, key)
        store.delete(key)
        return JsonReply({"id": key, "object": "response", "deleted": True})
    if request.query_params.get("stream") != "true":
        return JsonReply(job.snapshot() if job else msgspec.Raw(_stored(store, key).response))
    first = _first_event(request)
    if job and job.is_streamed:
        return _Followed(key, job.follow(first), end=b"")
    if not job and (events := _stored(store, key).events):
        return _Followed(key, replay(events, first), end=b"")
    raise RequestError(
        "This response has no events: they are kept if it was made with background and stream, "
        "and fit --responses-store-bytes. Leave stream out.",
        "stream",
    )


async def cancel(request: Request) -> Response:
    """A response that has ended stays as it is."""
    store, key = _store_of(request), request.path_params["id"]
    if job := store.jobs.get(key):
        await job.cancel()
        return JsonReply(job.snapshot())
    if not (entry := _stored(store, key)).is_background:
        raise RequestError("Only a response that was made with background can be cancelled.")
    return JsonReply(msgspec.Raw(entry.response))


class _Followed(EventStream):
    """A stream that ends when its client leaves, as no endpoint sees to that."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(super().__call__(scope, receive, send), receive)


def _store_of(request: Request) -> Store:
    return service_of(request).responses.of(tenant_of(request))


def _first_event(request: Request) -> int:
    after = request.query_params.get("starting_after", "-1")
    if not re.fullmatch("-1|[0-9]{1,18}", after):
        raise RequestError("starting_after must be an event's sequence_number.", "starting_after")
    return int(after) + 1


def _stored(store: Store, key: str, param: str | None = None) -> Stored:
    if key in store.jobs:
        raise RequestError(f"The response {key!r} is still running; wait, or cancel it.", param)
    if (entry := store.get(key)) is None:
        raise HttpError(
            404,
            f"The response {key!r:.80} is not stored. It may have made room for newer ones; "
            "send the whole conversation, or raise --responses-store-bytes.",
            param,
        )
    return entry


def conversation_of(context: RequestContext, key: str) -> list[Json]:
    """All the items that led to a response, and its own."""
    stored = _stored(context.responses, key, "previous_response_id")
    return [*_parsed(context, stored.input), *_parsed(context, stored.response)["output"]]


def resolved(context: RequestContext, items: list[Json]) -> list[Json]:
    """With each reference replaced by the stored item."""
    keys = {response_id_of(each["id"]) for each in items if is_reference(each)}
    responses = [
        _parsed(context, _stored(context.responses, key, "input").response) for key in keys
    ]
    known = {item["id"]: item for each in responses for item in each["output"]}
    # Each stands in once, so that a short body cannot make a huge conversation.
    return [known.pop(each["id"], each) if is_reference(each) else each for each in items]


def is_reference(item: Json) -> bool:
    """Whether an item stands for a stored one. Its type may be left out."""
    is_meant = item.get("type") in ("item_reference", None) and "role" not in item
    return is_meant and isinstance(item.get("id"), str)


def _parsed(context: RequestContext, data: bytes) -> Any:
    """Stored JSON as values. It counts for the request, as a short body can name a long one."""
    context.slot.take(size=len(data) + footprint.of_parsing(data), param="input")
    return msgspec.json.decode(data)


ROUTES = [
    Route("/v1/responses/{id}", by_id, methods=["GET", "DELETE"]),
    Route("/v1/responses/{id}/cancel", cancel, methods=["POST"]),
]

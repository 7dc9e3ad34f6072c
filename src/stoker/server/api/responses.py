"""POST /v1/responses, and GET and DELETE /v1/responses/{id}."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import ContextOverflow, RequestError
from stoker.server import footprint
from stoker.server.api.blocks import BlocksBody
from stoker.server.api.dialogue import format_note, verbosity_note
from stoker.server.api.offer import Offer, full_name
from stoker.server.api.openai import Json
from stoker.server.api.responses_items import ItemReader
from stoker.server.api.responses_reply import ResponseWriter, failed_stream, response_id_of
from stoker.server.api.responses_tools import client_tools
from stoker.server.api.transcript import fields_of
from stoker.server.conversation import Toolbox
from stoker.server.endpoint import post, service_of
from stoker.server.errors import HttpError
from stoker.server.http.replies import JsonReply
from stoker.server.service import Service
from stoker.server.store import Stored
from stoker.text.chat.messages import merge_turns

_FIELD_NAMES = {"prompt": "input", "max_tokens": "max_output_tokens", "structured_outputs": "text"}
_SERVED_TOOLS = ("function", "custom", "namespace", "tool_search")
_CONFIGURING_ITEMS = ("additional_tools", "tool_search_output", "configuration_update")


class CacheOptions(msgspec.Struct):
    prewarm: bool = False

    def __post_init__(self) -> None:
        if self.prewarm:
            raise ValueError("prewarm is not supported; ask for one token instead")


class ResponsesBody(BlocksBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **BlocksBody.unsupported,
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "background_options": ({},),
        "multi_agent": ({"enabled": False},),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    }
    harmless: ClassVar[frozenset[str]] = BlocksBody.harmless | {
        *("max_tool_calls", "access_programs", "storage_routing", "client_metadata")
    }
    keeps_nulls: ClassVar[frozenset[str]] = BlocksBody.keeps_nulls | {"text", "input"}

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: tuple[str, ...] = ()
    max_output_tokens: int | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    prompt_cache_options: CacheOptions | None = None
    metadata: dict[str, Any] = {}  # noqa: RUF012

    @property
    def compiles(self) -> bool:
        """A stored conversation may be long, so it is prepared aside too."""
        items = [] if isinstance(self.input, str) else self.input
        return (
            bool(self.text.get("format") or self.previous_response_id)
            or any(_is_reference(x) or x.get("type") in _CONFIGURING_ITEMS for x in items)
            or super().compiles
        )

    def toolbox(self, offer: Offer) -> Toolbox:
        match self.tool_choice:
            case str(mode):
                return offer.toolbox(mode, None, self.parallel_tool_calls)
            case {"type": "function" | "custom", "name": str(name)} as named:
                only = [full_name(name, named.get("namespace"))]
                return offer.toolbox("required", only, parallel=False)
            case {
                "type": "allowed_tools",
                "mode": "auto" | "required" as mode,
                "tools": list(some),
            }:
                only = [each.function["name"] for each in client_tools(Offer(), some)]
                return offer.toolbox(mode, only, self.parallel_tool_calls)
        raise RequestError("tool_choice must name a function, or allowed_tools.", "tool_choice")

    def settings(self) -> Json:
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "max_output_tokens": self.max_output_tokens,
            "tools": [x for x in self.tools if x["type"] in _SERVED_TOOLS],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": self.text | {"format": self.text.get("format") or {"type": "text"}},
            "reasoning": self.reasoning,
            "metadata": self.metadata,
            "truncation": "disabled",
        }


def respond(service: Service, body: ResponsesBody, _headers: Headers) -> Response:
    try:
        return _respond(service, body)
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        if body.stream and isinstance(error, ContextOverflow):
            # OpenAI reports it within the stream, and Codex recognises it nowhere else.
            return failed_stream(service.model_names[0], body.settings(), error)
        raise


def _respond(service: Service, body: ResponsesBody) -> Response:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include cannot ask for logprobs; chat completions has them.", "include")
    earlier: list[Json] = []
    if body.previous_response_id is not None:
        stored = _stored(service, body.previous_response_id, "previous_response_id")
        earlier = _parsed(service, stored.input) + _parsed(service, stored.response)["output"]
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = _resolved(service, [fields_of(each) for each in given])
    reader = ItemReader(service, "input")
    reader.read_tools(body.tools)
    if body.instructions:
        reader.say("system", body.instructions)
    for item in earlier:
        reader.read_item(item, "An item of the previous response")
    for index, item in enumerate(items):
        reader.read_item(item, f"input[{index}]")
    messages = merge_turns(reader.messages)
    if body.reasoning.context == "current_turn":
        messages = _with_current_thoughts(messages)
    structure, description = _structure(reader.format or body.text.get("format"))
    verbosity = verbosity_note(body.text.get("verbosity"), "text.verbosity")
    toolbox = body.toolbox(reader.offer)
    notes = (*reader.offer.notes(), verbosity, format_note(description))
    conversation = body.dialogue(service, messages, toolbox, notes, effort=reader.effort)
    limits = (
        body.max_output_tokens,
        body.max_tokens,
        service.llm.core.default_sampling.get("max_tokens"),
    )
    sampling = {"max_tokens": next((each for each in limits if each is not None), None)}
    run = body.start(service, conversation, "resp", sampling, _FIELD_NAMES, structure)
    tools = reader.offer.tools(toolbox.only)
    return ResponseWriter(run, body.settings(), earlier + items, tools).reply(body.stream)


def _structure(text_format: Any) -> tuple[Json | None, object]:
    """Keywords of `StructuredOutputsParams`, and the format's description."""
    match text_format:
        case None | {"type": "text"}:
            return None, None
        case {"type": "json_object"}:
            return {"json_object": True}, None
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"json": schema}, text_format.get("description")
    raise RequestError(
        "text.format must be text, json_object, or json_schema with a schema.", "text"
    )


def _with_current_thoughts(messages: list[Json]) -> list[Json]:
    """Only the reasoning since the user last spoke."""
    turn = max((i for i, each in enumerate(messages) if each["role"] == "user"), default=0)
    return [fields_of(each, ["reasoning"]) for each in messages[:turn]] + messages[turn:]


async def by_id(request: Request) -> Response:
    service, key = service_of(request), request.path_params["id"]
    if request.query_params.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed; leave stream out.", "stream")
    entry = _stored(service, key, None)
    if request.method != "DELETE":
        return JsonReply(msgspec.Raw(entry.response))
    service.responses.delete(key)
    return JsonReply({"id": key, "object": "response", "deleted": True})


def _stored(service: Service, key: str, param: str | None) -> Stored:
    if (entry := service.responses.get(key)) is None:
        raise HttpError(
            404,
            f"The response {key!r:.80} is not stored. It may have made room for newer ones; "
            "send the whole conversation, or raise --responses-store-bytes.",
            param,
        )
    return entry


def _parsed(service: Service, data: bytes) -> Any:
    """A short body can name a long conversation, so that counts as part of it."""
    service.place.take(size=len(data) + footprint.of_parsing(data), param="input")
    return msgspec.json.decode(data)


def _resolved(service: Service, items: list[Json]) -> list[Json]:
    """With each reference replaced by the stored item."""
    keys = {response_id_of(each["id"]) for each in items if _is_reference(each)}
    responses = [_parsed(service, _stored(service, key, "input").response) for key in keys]
    known = {item["id"]: item for each in responses for item in each["output"]}
    # Each stands in once, so that a short body cannot make a huge conversation.
    return [known.pop(each["id"], each) if _is_reference(each) else each for each in items]


def _is_reference(item: Json) -> bool:
    """Its type may be left out."""
    is_meant = item.get("type") in ("item_reference", None) and "role" not in item
    return is_meant and isinstance(item.get("id"), str)


ROUTES = [
    post("/v1/responses", ResponsesBody, respond),
    Route("/v1/responses/{id}", by_id, methods=["GET", "DELETE"]),
]

"""POST /v1/responses, and GET and DELETE /v1/responses/{id}."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import ContextOverflow, RequestError
from stoker.server import footprint
from stoker.server.api.common import Json
from stoker.server.api.common.blocks import BlocksBody
from stoker.server.api.common.chat_body import format_note, verbosity_note
from stoker.server.api.common.tools import Toolbox, ToolSet, full_name
from stoker.server.api.common.transcript import fields_of, holds_media
from stoker.server.api.openai.responses.items import ItemReader
from stoker.server.api.openai.responses.reply import ResponseWriter, failed_stream, response_id_of
from stoker.server.api.openai.responses.tools import client_tools
from stoker.server.context import RequestContext
from stoker.server.endpoint import post, service_of, tenant_of
from stoker.server.errors import HttpError
from stoker.server.http.replies import JsonReply
from stoker.server.store import Store, Stored
from stoker.text.templates.messages import merge_turns

_FIELD_NAMES = {"prompt": "input", "max_tokens": "max_output_tokens", "structured_outputs": "text"}
_SERVED_TOOLS = ("function", "custom", "namespace", "tool_search")
_CONFIGURING_ITEMS = ("additional_tools", "tool_search_output", "configuration_update")


class CacheOptions(msgspec.Struct):
    """The `prompt_cache_options`, of which only `prewarm` would change the reply."""

    prewarm: bool = False

    def __post_init__(self) -> None:
        if self.prewarm:
            raise ValueError("prewarm is not supported; ask for one token instead")


class ResponsesBody(BlocksBody, kw_only=True):
    """The body of /v1/responses."""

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
        """Also true where it names a stored conversation, which may be long."""
        items = [] if isinstance(self.input, str) else self.input
        return (
            bool(self.text.get("format") or self.previous_response_id)
            or any(_is_reference(x) or x.get("type") in _CONFIGURING_ITEMS for x in items)
            or super().compiles
        )

    @property
    def has_media(self) -> bool:
        return holds_media(self.input)

    def toolbox(self, toolset: ToolSet) -> Toolbox:
        match self.tool_choice:
            case str(mode):
                return toolset.toolbox(mode, None, self.parallel_tool_calls)
            case {"type": "function" | "custom", "name": str(name)} as named:
                only = [full_name(name, named.get("namespace"))]
                return toolset.toolbox("required", only, parallel=False)
            case {
                "type": "allowed_tools",
                "mode": "auto" | "required" as mode,
                "tools": list(some),
            }:
                only = [each.function["name"] for each in client_tools(ToolSet(), some)]
                return toolset.toolbox(mode, only, self.parallel_tool_calls)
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


def respond(context: RequestContext, body: ResponsesBody) -> Response:
    try:
        return _respond(context, body)
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        if body.stream and isinstance(error, ContextOverflow):
            # OpenAI reports it within the stream, and Codex recognises it nowhere else.
            return failed_stream(context.model_name, body.settings(), error)
        raise


def _respond(context: RequestContext, body: ResponsesBody) -> Response:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include cannot ask for logprobs; chat completions has them.", "include")
    earlier: list[Json] = []
    if body.previous_response_id is not None:
        stored = _stored(context.responses, body.previous_response_id, "previous_response_id")
        earlier = _parsed(context, stored.input) + _parsed(context, stored.response)["output"]
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = _resolved(context, [fields_of(each) for each in given])
    reader = ItemReader(context, "input")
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
    toolbox = body.toolbox(reader.toolset)
    notes = (*reader.toolset.notes(), verbosity, format_note(description))
    chat = body.chat(context, messages, toolbox, notes, effort=reader.effort)
    limits = (
        body.max_output_tokens,
        body.max_tokens,
        context.model.info.default_sampling.get("max_tokens"),
    )
    sampling = {"max_tokens": next((each for each in limits if each is not None), None)}
    choices = body.prepare_chat(context, chat, "resp", sampling, _FIELD_NAMES, structure)
    tools = reader.toolset.tools(toolbox.only)
    return ResponseWriter(choices, body.settings(), earlier + items, tools).reply(body.stream)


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
    store, key = service_of(request).responses.of(tenant_of(request)), request.path_params["id"]
    if request.query_params.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed; leave stream out.", "stream")
    entry = _stored(store, key, None)
    if request.method != "DELETE":
        return JsonReply(msgspec.Raw(entry.response))
    store.delete(key)
    return JsonReply({"id": key, "object": "response", "deleted": True})


def _stored(store: Store, key: str, param: str | None) -> Stored:
    if (entry := store.get(key)) is None:
        raise HttpError(
            404,
            f"The response {key!r:.80} is not stored. It may have made room for newer ones; "
            "send the whole conversation, or raise --responses-store-bytes.",
            param,
        )
    return entry


def _parsed(context: RequestContext, data: bytes) -> Any:
    """Stored JSON as values. It counts for the request, as a short body can name a long one."""
    context.slot.take(size=len(data) + footprint.of_parsing(data), param="input")
    return msgspec.json.decode(data)


def _resolved(context: RequestContext, items: list[Json]) -> list[Json]:
    """With each reference replaced by the stored item."""
    keys = {response_id_of(each["id"]) for each in items if _is_reference(each)}
    responses = [
        _parsed(context, _stored(context.responses, key, "input").response) for key in keys
    ]
    known = {item["id"]: item for each in responses for item in each["output"]}
    # Each stands in once, so that a short body cannot make a huge conversation.
    return [known.pop(each["id"], each) if _is_reference(each) else each for each in items]


def _is_reference(item: Json) -> bool:
    """Whether an item stands for a stored one. Its type may be left out."""
    is_meant = item.get("type") in ("item_reference", None) and "role" not in item
    return is_meant and isinstance(item.get("id"), str)


ROUTES = [
    post("/v1/responses", ResponsesBody, respond),
    Route("/v1/responses/{id}", by_id, methods=["GET", "DELETE"]),
]

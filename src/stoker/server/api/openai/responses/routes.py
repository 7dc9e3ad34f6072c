"""POST /v1/responses and /v1/responses/input_tokens"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
from starlette.responses import Response

from stoker.config.server import ServerArgs
from stoker.errors import ContextOverflow, RequestError, TextTooLong
from stoker.llm.request import ChatPrompt
from stoker.server.api.common import Json
from stoker.server.api.common.blocks import BlocksBody
from stoker.server.api.common.chat_body import format_note, verbosity_note
from stoker.server.api.common.counting import check_count, count_tokens, countable
from stoker.server.api.common.tools import ClientTool, Toolbox, ToolSet, full_name
from stoker.server.api.common.transcript import fields_of, holds_media
from stoker.server.api.openai.responses import stored
from stoker.server.api.openai.responses.background import BackgroundWriter
from stoker.server.api.openai.responses.items import ItemReader
from stoker.server.api.openai.responses.reply import ResponseWriter, failed_stream
from stoker.server.api.openai.responses.tools import client_tools
from stoker.server.api.openai.responses.truncation import truncated
from stoker.server.context import RequestContext, fields_named
from stoker.server.endpoint import post
from stoker.server.errors import SchemaError
from stoker.server.http.replies import JsonReply
from stoker.text.templates.messages import merge_turns

_FIELD_NAMES = {
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "structured_outputs": "text",
    "logprobs": "top_logprobs",
}
_REPLY_SHARE = 4  # truncation leaves the reply its limit, but at most a quarter of the context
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
        "context_management": ([],),
        "background_options": ({},),
        "multi_agent": ({"enabled": False},),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    }
    harmless: ClassVar[frozenset[str]] = BlocksBody.harmless | {
        *("max_tool_calls", "access_programs", "storage_routing", "client_metadata")
    }
    keeps_nulls: ClassVar[frozenset[str]] = BlocksBody.keeps_nulls | {"text", "input"}

    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    include: tuple[str, ...] = ()
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0
    enable_response_messages: bool = False
    max_output_tokens: int | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    prompt_cache_options: CacheOptions | None = None
    metadata: dict[str, Any] = {}  # noqa: RUF012

    @property
    def compiles(self) -> bool:
        """Also true where it names a stored conversation, which may be long."""
        items = self.input if isinstance(self.input, list) else []
        return (
            bool(self.text.get("format") or self.previous_response_id)
            or any(stored.is_reference(x) or x.get("type") in _CONFIGURING_ITEMS for x in items)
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

    def token_limit(self, context: RequestContext) -> int | None:
        default = context.model.info.default_sampling.get("max_tokens")
        limits = self.max_output_tokens, self.max_tokens, default
        return next((each for each in limits if each is not None), None)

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
            "background": self.background,
            "truncation": self.truncation,
            "top_logprobs": self.top_logprobs,
        }


class _Conversation(NamedTuple):
    """A request, read."""

    chat: ChatPrompt
    items: list[Json]  # all that it is made of, also those of earlier responses
    tools: list[ClientTool]
    structure: Json | None


def respond(context: RequestContext, body: ResponsesBody) -> Response:
    try:
        with fields_named({"messages": "input"}):
            return _writer(context, body).reply(body.stream)
    except ContextOverflow as error:
        if not body.stream:
            raise
        # OpenAI reports it within the stream, and Codex recognises it nowhere else.
        return failed_stream(context.model_name, body.settings(), error)


def input_tokens(context: RequestContext, body: ResponsesBody) -> Response:
    with fields_named({"messages": "input"}):
        count = check_count(context, count_tokens(context, _read(context, body).chat))
    return JsonReply({"object": "response.input_tokens", "input_tokens": count})


def _writer(context: RequestContext, body: ResponsesBody) -> ResponseWriter:
    if body.background and not body.store:
        raise RequestError("background needs store to be true.", "background")
    if body.background and not isinstance(context.args, ServerArgs):
        raise RequestError("background needs a server; leave it out of a batch.", "background")
    chat, items, tools, structure = _read(context, body)
    has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    sampling = {
        "max_tokens": body.token_limit(context),
        "logprobs": body.top_logprobs if has_logprobs else None,
    }
    choices = body.prepare_chat(context, chat, "resp", sampling, _FIELD_NAMES, structure)
    kind = BackgroundWriter if body.background else ResponseWriter
    return kind(choices, body.settings(), items, tools, shows_tokens=body.enable_response_messages)


def _read(context: RequestContext, body: ResponsesBody) -> _Conversation:
    earlier: list[Json] = []
    if body.previous_response_id is not None:
        earlier = stored.conversation_of(context, body.previous_response_id)
    elif body.input is None:
        raise SchemaError("input is required.", "input")
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = stored.resolved(context, [fields_of(each) for each in given or ()])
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

    def chat(some: list[Json]) -> ChatPrompt:
        return body.chat(context, some, toolbox, notes, effort=reader.effort)

    def fits(some: list[Json]) -> bool:
        length = context.model.info.max_model_len
        room = min(body.token_limit(context) or length, length // _REPLY_SHARE)
        try:
            return count_tokens(context, chat(some)) <= length - room
        except (TextTooLong, ContextOverflow):  # too long even to be counted
            return False

    if body.truncation == "auto":
        messages = truncated(countable(context, messages), fits)
    tools = reader.toolset.tools(toolbox.only)
    return _Conversation(chat(messages), earlier + items, tools, structure)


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


ROUTES = [
    post("/v1/responses", ResponsesBody, respond),
    post("/v1/responses/input_tokens", ResponsesBody, input_tokens),
    *stored.ROUTES,
]

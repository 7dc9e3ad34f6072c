"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.request import ChatPrompt
from stoker.server.api.anthropic.content import BlockReader, InputMessage
from stoker.server.api.anthropic.context_management import ContextManagement
from stoker.server.api.anthropic.reply import MessageWriter
from stoker.server.api.common import Json
from stoker.server.api.common.blocks import BlocksBody
from stoker.server.api.common.counting import check_count, count_tokens, countable
from stoker.server.api.common.sampling import StopStrings
from stoker.server.api.common.transcript import holds_media
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.errors import UnsupportedThreadError
from stoker.server.http.replies import JsonReply
from stoker.text.templates.messages import merge_turns

_FIELD_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "structured_outputs": "output_config",
}


class ToolChoiceField(msgspec.Struct):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(msgspec.Struct):
    """The JSON schema of the answer."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    """The effort and the format of the answer."""

    effort: str | None = None
    format: Format | None = None
    task_budget: dict[str, Any] | None = None


class Thread(msgspec.Struct):
    """A conversation that Anthropic's servers keep. None can be continued here."""

    type: Literal["create", "continue"]


class Resumption(msgspec.Struct):
    """A turn that Anthropic's servers have paused. None can be resumed here."""

    token: str | None = None


class CountBody(BlocksBody, kw_only=True):
    """The body of count_tokens: a message request without the fields of its reply."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **BlocksBody.unsupported,
        "container": ({},),
        "compaction": (),
        "top_logprobs": (0,),
    }
    harmless: ClassVar[frozenset[str]] = BlocksBody.harmless | {
        *("cache_control", "diagnostics", "billing_policy", "inference_geo", "speed"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    }
    keeps_nulls: ClassVar[frozenset[str]] = BlocksBody.keeps_nulls | {
        *("messages", "output_config", "output_format")
    }

    messages: Annotated[list[InputMessage], msgspec.Meta(min_length=1)]
    system: str | list[dict[str, Any]] = ""
    tool_choice: ToolChoiceField = msgspec.field(default_factory=ToolChoiceField)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Format | None = None  # the older place
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)
    thread: Thread | None = None
    resumption: Resumption | None = None
    mcp_servers: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None

    @property
    def compiles(self) -> bool:
        # A block may define a tool.
        kinds = (block.get("type") for each in self.messages for block in each.blocks)
        return super().compiles or any(each in ("tool_addition", "compaction") for each in kinds)

    @property
    def has_media(self) -> bool:
        return holds_media([self.system, *(each.content for each in self.messages)])

    def to_chat(self, context: RequestContext) -> ChatPrompt:
        self._refuse_hosted_state()
        reader = BlockReader(context, "messages")
        reader.read_tools(self.tools)
        reader.read_system(self.system)
        reader.read_messages(self.messages)
        choice = self.tool_choice
        toolbox = reader.toolset.toolbox(
            "none" if choice.type == "none" else "auto" if choice.type == "auto" else "required",
            [choice.name] if choice.type == "tool" else None,
            parallel=choice.type != "tool" and not choice.disable_parallel_tool_use,
        )

        def converse(messages: list[Json]) -> ChatPrompt:
            last = messages[-1] if messages else {}
            return self.chat(
                context,
                messages,
                toolbox,
                reader.toolset.notes(),
                effort=reader.effort or self.output_config.effort,
                keeps_thoughts=self.context_management.keeps_thoughts,
                continues=last.get("role") == "assistant" and "tool_calls" not in last,
            )

        messages = merge_turns(reader.messages)
        if self.context_management.edits:
            messages = countable(context, messages)
        for edit in self.context_management.edits:
            messages = edit.apply(messages, lambda some: count_tokens(context, converse(some)))
        return converse(messages)

    def _refuse_hosted_state(self) -> None:
        if self.thread is not None and self.thread.type == "continue":
            raise UnsupportedThreadError(
                "A thread cannot be continued; send the whole conversation.", "thread"
            )
        if self.resumption is not None and self.resumption.token is not None:
            raise RequestError("resumption has a token, but no turn is paused here.", "resumption")
        if self.output_config.task_budget is not None:
            message = "output_config.task_budget is not supported; leave it out."
            raise RequestError(message, "output_config")


class MessagesBody(CountBody, kw_only=True):
    """The body of /v1/messages."""

    max_tokens: int
    stop_sequences: StopStrings | None = None

    @property
    def compiles(self) -> bool:
        return bool(self.output_config.format or self.output_format) or super().compiles


def create(context: RequestContext, body: MessagesBody) -> Response:
    wanted = body.output_config.format or body.output_format
    choices = body.prepare_chat(
        context,
        body.to_chat(context),
        "msg",
        {"stop": body.stop_sequences or body.stop},
        _FIELD_NAMES,
        None if wanted is None else {"json": wanted.schema},
    )
    return MessageWriter(choices).reply(body.stream)


def count(context: RequestContext, body: CountBody) -> Response:
    num_tokens = count_tokens(context, body.to_chat(context))
    return JsonReply({"input_tokens": check_count(context, num_tokens)})


ROUTES = [
    post("/v1/messages", MessagesBody, create),
    post("/v1/messages/count_tokens", CountBody, count),
]

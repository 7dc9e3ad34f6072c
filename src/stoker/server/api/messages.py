"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.server.api.blocks import BlocksBody
from stoker.server.api.messages_blocks import BlockReader, InputMessage
from stoker.server.api.messages_edits import ContextManagement
from stoker.server.api.messages_reply import MessageWriter
from stoker.server.api.openai import MAX_STOP_STRINGS, Json
from stoker.server.api.tokens import token_ids
from stoker.server.conversation import Conversation
from stoker.server.endpoint import post
from stoker.server.errors import NoThreads
from stoker.server.http.replies import JsonReply
from stoker.server.service import Service
from stoker.text.chat.messages import merge_turns

_FIELD_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "structured_outputs": "output_config",
}


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: Format | None = None
    task_budget: dict[str, Any] | None = None


class Thread(msgspec.Struct):
    type: Literal["create", "continue"]


class Resumption(msgspec.Struct):
    token: str | None = None


class CountBody(BlocksBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **BlocksBody.unsupported,
        "container": ({},),
        "compaction": (),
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
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Format | None = None  # the older place
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)
    thread: Thread | None = None
    resumption: Resumption | None = None
    mcp_servers: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None

    @property
    def compiles(self) -> bool:
        """A block may define a tool."""
        kinds = (block.get("type") for each in self.messages for block in each.blocks)
        return super().compiles or any(each in ("tool_addition", "compaction") for each in kinds)

    def conversation(self, service: Service) -> Conversation:
        self._refuse_hosted_state()
        reader = BlockReader(service, "messages")
        reader.read_tools(self.tools)
        reader.read_system(self.system)
        reader.read_messages(self.messages)
        choice = self.tool_choice
        toolbox = reader.offer.toolbox(
            "none" if choice.type == "none" else "auto" if choice.type == "auto" else "required",
            [choice.name] if choice.type == "tool" else None,
            parallel=choice.type != "tool" and not choice.disable_parallel_tool_use,
        )

        def converse(messages: list[Json]) -> Conversation:
            last = messages[-1] if messages else {}
            return self.dialogue(
                service,
                messages,
                toolbox,
                reader.offer.notes(),
                effort=reader.effort or self.output_config.effort,
                keeps_thoughts=self.context_management.keeps_thoughts,
                continues=last.get("role") == "assistant" and "tool_calls" not in last,
            )

        messages = merge_turns(reader.messages)
        for edit in self.context_management.edits:
            messages = edit.apply(messages, lambda some: _num_tokens(service, converse(some)))
        return converse(messages)

    def _refuse_hosted_state(self) -> None:
        if self.thread is not None and self.thread.type == "continue":
            raise NoThreads("A thread cannot be continued; send the whole conversation.", "thread")
        if self.resumption is not None and self.resumption.token is not None:
            raise RequestError("resumption has a token, but no turn is paused here.", "resumption")
        if self.output_config.task_budget is not None:
            message = "output_config.task_budget is not supported; leave it out."
            raise RequestError(message, "output_config")


class MessagesBody(CountBody, kw_only=True):
    max_tokens: int
    stop_sequences: Annotated[list[str], msgspec.Meta(max_length=MAX_STOP_STRINGS)] | None = None

    @property
    def compiles(self) -> bool:
        return bool(self.output_config.format or self.output_format) or super().compiles


def create(service: Service, body: MessagesBody, _headers: Headers) -> Response:
    wanted = body.output_config.format or body.output_format
    run = body.start(
        service,
        body.conversation(service),
        "msg",
        {"stop": body.stop_sequences or body.stop},
        _FIELD_NAMES,
        None if wanted is None else {"json": wanted.schema},
    )
    return MessageWriter(run).reply(body.stream)


def count_tokens(service: Service, body: CountBody, _headers: Headers) -> Response:
    return JsonReply({"input_tokens": _num_tokens(service, body.conversation(service))})


def _num_tokens(service: Service, conversation: Conversation) -> int:
    return len(token_ids(service, conversation.prompt(service.llm.core), "messages", False))


ROUTES = [
    post("/v1/messages", MessagesBody, create),
    post("/v1/messages/count_tokens", CountBody, count_tokens),
]

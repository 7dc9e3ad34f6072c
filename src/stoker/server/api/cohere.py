"""POST /v2/chat: Cohere's chat API, also under /cohere, where vLLM has it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.server.api.common import Json
from stoker.server.api.common.blocks import BlocksBody, BlockWriter, OutputBlock
from stoker.server.api.common.sampling import StopStrings
from stoker.server.api.common.tools import Mode, Toolbox
from stoker.server.api.common.transcript import fields_of, text_part
from stoker.server.choices import Choices
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.errors import describe
from stoker.server.http.body import Body, Label
from stoker.server.http.replies import JsonReply
from stoker.text.parsers.json_calls import dumps

_FIELD_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "top_k": "k",
    "top_p": "p",
    "structured_outputs": "response_format",
    "thinking_token_budget": "thinking.token_budget",
}
_MODES: dict[str | None, Mode] = {None: "auto", "REQUIRED": "required", "NONE": "none"}
_CONTENT_TYPES = {"content": "text", "reasoning": "thinking"}


class Document(msgspec.Struct):
    """Something for the model to read, given beside the conversation or as a tool's result."""

    data: Json | str
    id: str | None = None

    def flat(self) -> Json:
        """As templates take a document."""
        data = {"text": self.data} if isinstance(self.data, str) else self.data
        return data if self.id is None else {"id": self.id} | data


class Part(msgspec.Struct):
    """A piece of a message. Its value is in the field that its type names."""

    type: Literal["text", "thinking", "image_url", "document"]
    text: str | None = None
    thinking: str | None = None
    image_url: Json | None = None
    document: Document | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs a field of that name")

    def for_chat(self) -> Json:
        value = getattr(self, self.type)
        if isinstance(value, Document):
            return text_part(dumps(value.flat()))
        return {"type": self.type, self.type: value}


class Message(msgspec.Struct):
    """A turn of the conversation. The citations of an earlier answer are not shown."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    tool_plan: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None

    def for_chat(self) -> Json:
        message = msgspec.structs.asdict(self) | {"reasoning": self.tool_plan}
        if isinstance(self.content, list):
            message["content"] = [part.for_chat() for part in self.content]
        return fields_of(message)


class Tool(msgspec.Struct):
    """A function that the model may call."""

    function: Json
    type: Literal["function"] = "function"


class Format(msgspec.Struct, forbid_unknown_fields=True):
    """The format of the answer. A misspelt key would leave it free, so it is refused."""

    type: Literal["text", "json_object"] = "text"
    json_schema: Json | None = None

    def __post_init__(self) -> None:
        if self.json_schema is not None and self.type == "text":
            raise ValueError("json_schema needs the type json_object")

    def structure(self) -> Json | None:
        if self.type == "text":
            return None
        return {"json_object": True} if self.json_schema is None else {"json": self.json_schema}


class Thinking(msgspec.Struct):
    """Whether the model reasons, and for how long at most."""

    type: Literal["enabled", "disabled"] = "enabled"
    token_budget: int | None = None


class ChatBody(Body, kw_only=True):
    """The body of /v2/chat."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "citation_options": ({}, {"mode": "OFF"}, {"mode": "DISABLED"}),
        "safety_mode": ("CONTEXTUAL",),
        "logprobs": (False,),
        "kv_transfer_params": ({},),
    }
    keeps_nulls: ClassVar[frozenset[str]] = frozenset(
        ("messages", "documents", "tools", "response_format")
    )

    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    documents: list[Document | str] = []  # noqa: RUF012 (msgspec copies it)
    tools: list[Tool] = []  # noqa: RUF012
    tool_choice: Literal["REQUIRED", "NONE"] | None = None
    strict_tools: bool = False
    response_format: Format = msgspec.field(default_factory=Format)
    thinking: Thinking | None = None
    stream: bool = False
    max_tokens: int | None = None
    stop_sequences: StopStrings | None = None
    temperature: float | None = None
    k: int | None = None
    p: float | None = None
    seed: int | None = None
    watermarking: bool | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    priority: int = 0
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    cache_salt: Label | None = None

    @property
    def compiles(self) -> bool:
        return bool(self.tools or self.response_format.structure())

    @property
    def has_media(self) -> bool:
        parts = (each.content for each in self.messages if isinstance(each.content, list))
        return any(part.type == "image_url" for each in parts for part in each)

    def prepare(self, context: RequestContext) -> Choices:
        documents = [Document(each) if isinstance(each, str) else each for each in self.documents]
        common = BlocksBody(
            documents=[each.flat() for each in documents] or None,
            thinking=self.thinking.type if self.thinking else None,
            thinking_token_budget=self.thinking.token_budget if self.thinking else None,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.k,
            top_p=self.p,
            seed=self.seed,
            watermarking=self.watermarking,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            priority=self.priority,
            chat_template_kwargs=self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )
        functions = [tool.function for tool in self.tools]
        strict = [each.get("name", "") for each in functions if self.strict_tools]
        toolbox = Toolbox(functions, _MODES[self.tool_choice], strict=strict)
        chat = common.chat(context, [each.for_chat() for each in self.messages], toolbox, ())
        usual_limit = context.model.info.default_sampling.get("max_tokens")
        limit = {"max_tokens": usual_limit if self.max_tokens is None else self.max_tokens}
        structure = self.response_format.structure()
        return common.prepare_chat(context, chat, "chat", limit, _FIELD_NAMES, structure)


class ChatWriter(BlockWriter):
    """Writes a reply and its events. Calls and contents are two lists, each with its own index."""

    call_id_prefix = "call_"
    stream_end = b"data: [DONE]\n\n"
    _num_calls = 0  # that have ended

    def opening(self) -> list[Json]:
        delta = {"message": {"role": "assistant"}}
        return [{"type": "message-start", "id": self.choices.id, "delta": delta}]

    def begun(self, block: OutputBlock) -> list[Json]:
        return [self._event(block, "start", _written(block))]

    def grown(self, block: OutputBlock, text: str) -> list[Json]:
        if block.kind == "call":
            return [self._event(block, "delta", {"function": {"arguments": text}})]
        return [self._event(block, "delta", {_CONTENT_TYPES[block.kind]: text})]

    def ended(self, block: OutputBlock) -> list[Json]:
        event = self._event(block, "end")
        self._num_calls += block.kind == "call"
        return [event]

    def closing(self) -> list[Json]:
        version = self.choices.weight_version
        return [{"type": "message-end", "delta": self._outcome(), "weight_version": version}]

    def failed(self, error: Exception) -> list[Json]:
        delta = {"finish_reason": "ERROR", "error": describe(error, "/v2/chat")[1]["message"]}
        return [{"type": "message-end", "delta": delta}]

    def whole(self) -> Json:
        message = {
            "role": "assistant",
            "content": [_written(each) for each in self.blocks if each.kind != "call"] or None,
            "tool_calls": [_written(each) for each in self.blocks if each.kind == "call"] or None,
        }
        return {
            "id": self.choices.id,
            "message": fields_of(message),
            "weight_version": self.choices.weight_version,
            **self._outcome(),
        }

    def _event(self, block: OutputBlock, stage: str, piece: Json | None = None) -> Json:
        if block.kind == "call":
            kind, field, index = "tool-call", "tool_calls", self._num_calls
        else:
            kind, field, index = "content", "content", block.index - self._num_calls
        event = {"type": f"{kind}-{stage}", "index": index}
        return event | {"delta": {"message": {field: piece}}} if piece else event

    def _outcome(self) -> Json:
        if self.finish_reason != "stop":
            reason = "MAX_TOKENS" if self.finish_reason == "length" else "ERROR"
        elif self.has_called:
            reason = "TOOL_CALL"
        else:
            reason = "STOP_SEQUENCE" if isinstance(self.stop_reason, str) else "COMPLETE"
        given, made = self.choices.num_prompt_tokens, self.choices.num_completion_tokens
        tokens = {"input_tokens": given, "output_tokens": made}
        usage: Json = {"billed_units": tokens, "tokens": tokens}
        if self.choices.context.args.enable_prompt_tokens_details:
            usage["cached_tokens"] = self.choices.num_cached_tokens
        return {"finish_reason": reason, "usage": usage}


def _written(block: OutputBlock) -> Json:
    if block.kind == "call":
        function = {"name": block.name, "arguments": block.text}
        return {"id": block.call_id, "type": "function", "function": function}
    return {"type": _CONTENT_TYPES[block.kind], _CONTENT_TYPES[block.kind]: block.text}


def chat(context: RequestContext, body: ChatBody) -> Response:
    return ChatWriter(body.prepare(context)).reply(body.stream)


def render(context: RequestContext, body: ChatBody) -> Response:
    """The prompt's tokens, and the sampling fields with which a completion would go on from it."""
    if body.has_media:
        raise RequestError("messages has an image, which tokens cannot carry.", "messages")
    if body.strict_tools or body.tool_choice == "REQUIRED":
        name = "strict_tools" if body.strict_tools else "tool_choice"
        raise RequestError(f"{name} needs a grammar of calls, which is not rendered.", name)
    choices = body.prepare(context)
    (prepared,) = choices.prompts
    # What is left out is the model's default, there as here.
    usual = asdict(context.sampling_params({}))
    sampling = {name: x for name, x in asdict(prepared.params).items() if x != usual[name]}
    sampling["max_tokens"] = prepared.requests[0].max_tokens
    tokens = list(prepared.prompt_token_ids)
    return JsonReply({"request_id": choices.id, "token_ids": tokens, "sampling_params": sampling})


ROUTES = [
    post("/v2/chat", ChatBody, chat),
    post("/cohere/v2/chat", ChatBody, chat),
    post("/cohere/v2/chat/render", ChatBody, render),
]

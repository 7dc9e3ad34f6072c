"""POST /api/chat and /api/generate, which become a chat completion or a plain one."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.request import ChatPrompt
from stoker.server.api.common import Json
from stoker.server.api.common.structured_outputs import StructuredOutputs
from stoker.server.api.ollama.body import OPTION_NAMES, OllamaBody, choose_model, timestamp
from stoker.server.api.ollama.reply import ReplyWriter, Shape
from stoker.server.api.openai.chat import ChatOptions
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.http.body import Label
from stoker.server.http.replies import JsonReply
from stoker.server.served import ServedModel
from stoker.server.service import Service
from stoker.text.infill import Infill


class Function(msgspec.Struct):
    """What a call has called."""

    name: str
    arguments: dict[str, Any] | None = None


class Call(msgspec.Struct):
    """One of a message's `tool_calls`."""

    function: Function
    id: str | None = None


class Message(msgspec.Struct):
    """One of `messages`. `images` are in base64."""

    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        self.role = self.role.lower()  # as Ollama does; a template would write it as it is


class GenerationBody(OllamaBody, kw_only=True):
    """The fields of both routes."""

    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("format", "tools", "messages"))
    # A prompt that is too long is refused, and never cut or shifted.
    harmless: ClassVar[frozenset[str]] = frozenset(("truncate", "shift"))

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Label | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def compiles(self) -> bool:
        return self.format != ""

    @property
    def is_empty(self) -> bool:
        """Such a request only loads its model, or with a `keep_alive` of 0 unloads it."""
        raise NotImplementedError

    @staticmethod
    def shape(text: str, others: Json) -> Json:
        """A line of the reply, from its text and any `thinking` and `tool_calls`."""
        raise NotImplementedError

    def as_chat(self, tools: list[Json]) -> ChatOptions:
        structure = None
        if self.format != "":
            is_schema = isinstance(self.format, dict)
            structure = StructuredOutputs(
                self.format if is_schema else None, json_object=not is_schema
            )
        return ChatOptions(
            **self.sampling(),
            tools=tools,
            structured_outputs=structure,
            enable_thinking=self.think if isinstance(self.think, bool) else None,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
        )


class ChatBody(GenerationBody, kw_only=True):
    """The body of /api/chat."""

    messages: list[Message] = []  # noqa: RUF012 (msgspec copies it)
    tools: list[dict[str, Any]] = []  # noqa: RUF012

    @property
    def compiles(self) -> bool:
        return bool(self.tools) or super().compiles

    @property
    def has_media(self) -> bool:
        return any(each.images for each in self.messages)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    @staticmethod
    def shape(text: str, others: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **others}}


class GenerateBody(GenerationBody, kw_only=True):
    """The body of /api/generate."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "template": ("",),
        "context": ([],),
    }

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] | None = None
    raw: bool = False

    @property
    def has_media(self) -> bool:
        return bool(self.images)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @staticmethod
    def shape(text: str, others: Json) -> Json:
        return {"response": text, **others}


def chat(context: RequestContext, body: ChatBody) -> Response:
    if body.is_empty:
        return _nothing(body, "load")
    options, last = body.as_chat(body.tools), body.messages[-1]
    options.continue_final_message = last.role == "assistant" and not last.tool_calls
    prompt = options.to_chat(context, _conversation(body.messages))
    return _reply(context, body, options, prompt, "messages")


def generate(context: RequestContext, body: GenerateBody) -> Response:
    if body.is_empty:
        return _nothing(body, "load")
    options = body.as_chat([])
    if (body.raw or body.suffix) and (body.system or body.images):
        field = "raw" if body.raw else "suffix"
        raise RequestError(f"A prompt with {field} takes no system and no images.", field)
    if body.suffix:
        infill = Infill.of(context.model.tokenizer)
        options.stop_token_ids = infill.stop_token_ids
        return _reply(context, body, options, infill.prompt(body.prompt, body.suffix), "prompt")
    if body.raw or not (context.model.tokenizer.chat_template or body.system or body.images):
        return _reply(context, body, options, body.prompt, "prompt")
    messages = [Message("system", body.system)] if body.system else []
    messages.append(Message("user", body.prompt, images=body.images))
    return _reply(
        context, body, options, options.to_chat(context, _conversation(messages)), "prompt"
    )


def _conversation(messages: list[Message]) -> list[Json]:
    """A result may have no id, and then answers the first open call of its tool."""
    conversation: list[Json] = []
    unanswered: dict[str, list[str]] = {}  # ids, by tool
    for message in messages:
        turn: Json = {"role": message.role, "content": message.content or ""}
        if message.images:
            urls = [{"url": f"data:;base64,{each}"} for each in message.images]
            pictures = [{"type": "image_url", "image_url": each} for each in urls]
            turn["content"] = [*pictures, {"type": "text", "text": turn["content"]}]
        if message.thinking:
            turn["reasoning"] = message.thinking
        if message.tool_calls:
            unanswered, turn["tool_calls"] = {}, []
            for number, call in enumerate(message.tool_calls):
                key, name = call.id or f"call{len(conversation):03}{number:02}", call.function.name
                function = {"name": name, "arguments": call.function.arguments or {}}
                turn["tool_calls"].append({"id": key, "type": "function", "function": function})
                unanswered.setdefault(name, []).append(key)
        if message.role == "tool":
            name = message.tool_name or next(iter(unanswered), "")
            keys = unanswered.get(name, [])
            turn |= {"tool_call_id": message.tool_call_id or (keys.pop(0) if keys else None)}
            turn |= {"name": message.tool_name}
            if not keys:
                unanswered.pop(name, None)
        conversation.append(turn)
    return conversation


def _reply(
    context: RequestContext,
    body: GenerationBody,
    options: ChatOptions,
    prompt: str | ChatPrompt,
    prompt_field: str,
) -> Response:
    if body.think not in (None, False, "", "none") and not context.model.can_think:
        # Clients look for these words, and then ask again without it.
        raise RequestError(
            f'"{body.model or context.model_name}" does not support thinking', "think"
        )
    sampling = {
        "logprobs": body.top_logprobs if body.logprobs else None,
        "max_tokens": options.max_tokens,
    }
    if options.max_tokens is None:
        sampling["max_tokens"] = context.model.info.default_sampling.get("max_tokens")
    names = {"prompt": prompt_field, "structured_outputs": "format", "logprobs": "top_logprobs"}
    choices = options.prepare(
        context,
        options.reply_id(context, "ollama"),
        [prompt],
        sampling,
        {**names, **OPTION_NAMES},
        add_special_tokens=isinstance(prompt, str),
        clamp_max_tokens=True,  # clients send one `num_predict` to every model
    )
    shape: Shape = body.shape
    return ReplyWriter(choices, shape, body.top_logprobs).reply(body.stream)


def _nothing(body: GenerationBody, reason: str) -> Response:
    head = {"model": body.model, "created_at": timestamp(time.time())}
    return JsonReply(head | body.shape("", {}) | {"done": True, "done_reason": reason})


def _choose(service: Service, body: GenerationBody) -> ServedModel | Response:
    """A model is not loaded in order to unload it."""
    served = choose_model(service, body)
    if not (body.is_empty and body.keep_seconds == 0 and service.residency):
        return served
    if served.state in ("unloaded", "unloading"):  # or the next load would end with its request
        service.residency.residents[served].keep_alive = None
    service.residency.advance()
    return _nothing(body, "unload")


ROUTES = [
    post("/api/chat", ChatBody, chat, _choose),
    post("/api/generate", GenerateBody, generate, _choose),
]

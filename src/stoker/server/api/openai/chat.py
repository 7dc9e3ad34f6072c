"""POST /v1/chat/completions, for one conversation or a batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.deltas import BlockText, Delta, ReplyBlock
from stoker.llm.prompts import TokensPrompt
from stoker.llm.request import ChatPrompt
from stoker.llm.request_state import RequestState
from stoker.outputs import PositionLogprobs
from stoker.sampling_params import checked_token_ids
from stoker.server import footprint
from stoker.server.admission import check_sequences
from stoker.server.api.common import Json
from stoker.server.api.common.chat_body import ChatFields, verbosity_note
from stoker.server.api.common.logprobs import token_logprobs
from stoker.server.api.common.tools import ClientTool, Toolbox, ToolSet, client_tool, custom_input
from stoker.server.api.common.transcript import file_parts, holds_media
from stoker.server.api.openai.writer import Writer
from stoker.server.choices import Choices
from stoker.server.context import RequestContext, fields_named
from stoker.server.endpoint import post
from stoker.server.errors import quoted
from stoker.server.http.replies import encoded
from stoker.text.templates.messages import normalise_messages

_OLDER_NAMES = {"tools": "functions", "tool_choice": "function_call"}
_GIVEN_IDS = "kv_transfer_params.prompt_token_ids"


class _Named(msgspec.Struct):
    name: str


class ChatOptions(ChatFields, kw_only=True):
    """The fields of a chat completion that /tokenize takes too."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        k: v for k, v in ChatFields.unsupported.items() if k not in ("functions", "function_call")
    }
    keeps_nulls: ClassVar[frozenset[str]] = ChatFields.keeps_nulls | {"functions"}

    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    # OpenAI's first form of tools, with one call in a reply.
    functions: list[dict[str, Any]] = []  # noqa: RUF012 (msgspec copies it)
    function_call: Literal["auto", "none"] | _Named = "auto"
    verbosity: str | None = None

    @property
    def compiles(self) -> bool:
        return bool(self.functions) or super().compiles

    def to_chat(self, context: RequestContext, messages: list[Json]) -> ChatPrompt:
        notes = [verbosity_note(self.verbosity, "verbosity")]
        readable = [_with_files_read(each, index) for index, each in enumerate(messages)]
        return self.chat(context, readable, self._toolbox(), notes)

    def _toolbox(self) -> Toolbox:
        toolset = ToolSet()
        if self.functions or isinstance(self.function_call, _Named):
            return self._older_toolbox(toolset)
        toolset.define(_tools(self.tools, "tools"))
        match self.tool_choice:
            case str(mode):
                return toolset.toolbox(mode, None, self.parallel_tool_calls)
            case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
                return toolset.toolbox("required", [name], parallel=False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
                only = [each.name for each in _tools(some, "tool_choice")]
                return toolset.toolbox(mode, only, self.parallel_tool_calls)
        raise RequestError("tool_choice must name a function, or allowed_tools.", "tool_choice")

    def _older_toolbox(self, toolset: ToolSet) -> Toolbox:
        if self.tools or self.tool_choice != "auto":
            message = "Give tools and tool_choice, or functions and function_call, not both."
            raise RequestError(message, "functions")
        with fields_named(_OLDER_NAMES):
            toolset.define(_tools([{"function": each} for each in self.functions], "tools"))
            if isinstance(self.function_call, _Named):
                return toolset.toolbox("required", [self.function_call.name], parallel=False)
            return toolset.toolbox(self.function_call, None, parallel=False)


def _tools(tools: list[Any], param: str) -> Iterator[ClientTool]:
    for tool in tools:
        match tool:
            case {"function": {"name": str()} as function}:  # templates get it as it is
                yield replace(
                    client_tool("function", function, None), function=function, is_deferred=False
                )
            case {"custom": {"name": str()} as custom}:
                yield client_tool("custom", custom, None)
            case _:
                shape = "{'type': 'function', 'function': {'name': ...}}"
                raise RequestError(f"Each tool in {param} must be {shape}, or a custom one.", param)


def _with_files_read(message: Json, index: int) -> Json:
    if not isinstance(given := message.get("content"), list):
        return message
    parts: list[Any] = []
    for number, part in enumerate(given):
        match part:
            case {"type": "file", "file": dict(file)}:
                parts += file_parts(file, f"messages[{index}].content[{number}]", "messages")
            case _:
                parts.append(part)
    return message | {"content": parts}


class ChatBody(ChatOptions, kw_only=True):
    """The body of /v1/chat/completions."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        k: v for k, v in ChatOptions.unsupported.items() if k != "kv_transfer_params"
    }
    with_experts: ClassVar[bool] = True

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    include_reasoning: bool = True
    return_prompt_text: bool = False
    kv_transfer_params: dict[str, Any] = {}  # noqa: RUF012

    @property
    def conversations(self) -> list[Any]:
        return [self.messages]

    @property
    def has_media(self) -> bool:
        return holds_media(self.messages)

    def rendered(self, context: RequestContext) -> TokensPrompt | None:
        """The prompt's token ids, if a router has rendered the messages already."""
        for key, value in self.kv_transfer_params.items():
            if key != "prompt_token_ids" and value is not False:
                problem = f"kv_transfer_params has {quoted(key)}, but stoker transfers no KV cache"
                raise RequestError(f"{problem}; leave it out.", "kv_transfer_params")
        if (given := self.kv_transfer_params.get("prompt_token_ids")) is None:
            return None
        if not context.args.enable_prompt_token_ids:  # ids can spell any turn, which text cannot
            message = f"{_GIVEN_IDS} needs a server started with --enable-prompt-token-ids."
            raise RequestError(message, _GIVEN_IDS)
        ids = checked_token_ids(_GIVEN_IDS, given, context.model.info.vocab_size)
        return {"prompt_token_ids": ids}


class BatchBody(ChatBody, kw_only=True):
    """The body of /v1/chat/completions/batch, whose reply has the choices of each conversation."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatBody.unsupported,
        **dict.fromkeys(("stream", "echo", "return_prompt_text"), (False,)),
        "prompt_logprobs": (),
        "kv_transfer_params": ({},),
    }

    messages: Annotated[list[list[dict[str, Any]]], msgspec.Meta(min_length=1)]  # type: ignore[assignment]

    @property
    def conversations(self) -> list[Any]:
        return self.messages


def chat(context: RequestContext, body: ChatBody) -> Response:
    return ChatWriter(chat_choices(context, body), body).reply()


def limit_of(context: RequestContext, body: ChatBody) -> int | None:
    """A chat's `max_tokens`: its own, the model's, or None to fill the context."""
    default = context.model.info.default_sampling.get("max_tokens")
    limits = body.max_completion_tokens, body.max_tokens, default
    return next((each for each in limits if each is not None), None)


def chat_choices(context: RequestContext, body: ChatBody) -> Choices:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    num_best = body.top_logprobs if body.logprobs else None
    sampling: Json = {"logprobs": num_best, "max_tokens": limit_of(context, body)}
    field_names = {"prompt": "messages", "logprobs": "top_logprobs"}
    if body.max_completion_tokens is not None:
        field_names["max_tokens"] = "max_completion_tokens"
    if rendered := body.rendered(context):
        field_names["prompt"] = _GIVEN_IDS
    check_sequences(len(body.conversations), "messages")
    if num_copies := len(body.conversations) - 1:  # each conversation's prompt has its own
        shared = body.tools, body.functions, body.response_format, body.chat_template_kwargs
        context.slot.take(size=num_copies * footprint.of_copy(shared), param="messages")
    return body.prepare(
        context,
        body.reply_id(context, "chatcmpl"),
        [replace(body.to_chat(context, each), rendered=rendered) for each in body.conversations],
        sampling,
        field_names,
        add_special_tokens=body.add_special_tokens,
    )


class ChatWriter(Writer):
    """Writes each choice as a message, or as the chunks of one."""

    object_name = "chat.completion"
    chunk_object_name = "chat.completion.chunk"

    def __init__(self, choices: Choices, body: ChatBody) -> None:
        super().__init__(choices, body)
        shows_all = body.top_logprobs == -1 or body.logprob_token_ids
        self._num_best = None if shows_all else body.top_logprobs
        self._parser_config = choices.prompts[0].parser_config
        self._shows_reasoning = body.include_reasoning and not body.reasoning.exclude
        # Logprobs and ids would spell out the reasoning.
        self._hides_tokens = choices.may_reason and not self._shows_reasoning
        self._shows_ids = body.return_token_ids and not self._hides_tokens
        self._role = choices.context.args.response_role
        self._shows_prompt = body.return_prompt_text
        self._is_named = isinstance(body.function_call, _Named) or (
            isinstance(body.tool_choice, dict) and "allowed_tools" not in body.tool_choice
        )
        self._is_older = bool(body.functions)
        self._custom_tools = {x.name for x in _tools(body.tools, "tools") if x.kind == "custom"}
        self._is_plain = not (body.logprobs or body.return_token_ids or self.counts_each_chunk)
        # These three by choice:
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # what surrounds a chunk's content
        self._held: dict[int, list[BlockText]] = {}  # a custom call that is not complete
        self._num_calls: Counter[int] = Counter()  # those that have been announced
        self._echo = ""
        if body.echo and body.messages and body.messages[-1].get("role") == "assistant":
            self._echo = normalise_messages(body.messages[-1:], keep_parts=False)[0]["content"]
            # It is whole even where the prompt was truncated.
            choices.context.slot.take(size=len(self._echo) * body.num_samples, param="echo")

    def prompt_fields(self, state: RequestState) -> Json:
        fields, prepared = super().prompt_fields(state), state.prepared
        if not self._shows_prompt:
            return fields
        text = prepared.prompt or self.tokenizer.decode(prepared.prompt_token_ids)
        return fields | {"prompt_text": text}

    def whole(self, choices: list[Delta]) -> Json:
        written = [self._choice(each, message=self._message(each)) for each in choices]
        is_batch = isinstance(self.body, BatchBody)
        return {"choices": written} | ({} if is_batch else self.prompt_fields(choices[0].state))

    def piece(self, delta: Delta) -> Json:
        news, opening = self._fields(delta), {}
        if not delta.start:
            news |= {"role": self._role, "content": self._echo + news.get("content", "")}
            opening = self.prompt_fields(delta.state)
        return {"choices": [self._choice(delta, delta=news or {"content": ""})], **opening}

    def chunks(self, delta: Delta) -> bytes:
        """Nearly all of a choice's chunks differ only in their content, so the rest is kept."""
        is_usual = self._is_plain and delta.start and not delta.finish_reason and not self._held
        if not is_usual or len(delta.events) != 1 or delta.events[0].block.kind != "content":
            return self._chunks(delta)
        if (frame := self._frames.get(delta.index)) is None:
            blank = self._chunks(replace(delta, events=[]))
            before, _, after = blank.rpartition(b'"content":""')
            frame = self._frames[delta.index] = before + b'"content":', after
        return b"".join((frame[0], encoded(delta.events[0].text), frame[1]))

    def _chunks(self, delta: Delta) -> bytes:
        opening, state, news = b"", delta.state, self._fields(delta)
        if not delta.start:
            empty = Delta(state, delta.index, 0, "", [], None)
            role = self._choice(empty, delta={"role": self._role, "content": ""})
            opening = self.chunk({"choices": [role], **self.prompt_fields(state)}, state, 0)
            if self._echo:
                news["content"] = self._echo + news.get("content", "")
        fields = {"choices": [self._choice(delta, delta=news or {"content": ""})]}
        return opening + self.chunk(fields, state, delta.start + len(delta.token_ids))

    def _message(self, whole: Delta) -> Json:
        fields = self._fields(whole)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = self._echo + fields.pop("content", "")
        message = {
            "role": self._role,
            "content": content or (None if fields else ""),
            "reasoning": None,
        }
        if self.choices.may_reason:
            message["reasoning_content"] = None
        return message | fields

    def _fields(self, delta: Delta) -> Json:
        """What a delta adds to the fields of its message."""
        texts: dict[str | ReplyBlock, list[str]] = {}  # by field, or by call
        for block, text in self._released(delta):
            texts.setdefault(block if block.kind == "call" else block.kind, []).append(text)
        fields: Json = {}
        for key, parts in texts.items():
            text = "".join(parts)
            if isinstance(key, ReplyBlock):
                fields.setdefault("tool_calls", []).append(self._call(delta.index, key, text))
            elif key == "content":
                fields[key] = text
            elif self._shows_reasoning:
                fields["reasoning"] = fields["reasoning_content"] = text
        return fields

    def _released(self, delta: Delta) -> list[BlockText]:
        """The events to write. A custom tool's call is held, as its input needs whole arguments."""
        events = self._held.pop(delta.index, [])
        events += delta.events
        if not events or not delta.in_call or delta.finish_reason:
            return events
        if (call := events[-1].block).name not in self._custom_tools:
            return events
        first = next(at for at, each in enumerate(events) if each.block == call)
        self._held[delta.index] = events[first:] if first else events
        return events[:first]

    def _call(self, choice: int, block: ReplyBlock, arguments: str) -> Json:
        """An entry of `tool_calls`. Only the first for a call has its name and an id."""
        index, name = block.call_number, block.name
        if index < self._num_calls[choice]:
            return {"index": index, "function": {"arguments": arguments}}
        self._num_calls[choice] += 1
        assert self._parser_config is not None
        call = {"index": index, "id": self._parser_config.calls.new_id("chatcmpl-tool-")}
        if name in self._custom_tools:
            custom = {"name": name, "input": custom_input(arguments)}
            return call | {"type": "custom", "custom": custom}
        return call | {"type": "function", "function": {"name": name, "arguments": arguments}}

    def _choice(self, delta: Delta, /, **said: Json) -> Json:
        """`said` is its `message`, or in a stream its `delta`."""
        logprobs = None
        if delta.logprobs is not None and not self._hides_tokens:
            logprobs = {"content": [encoded(self._position(each)) for each in delta.logprobs]}
        calls_key = "tool_calls"
        if self._is_older:
            calls_key = "function_call"
            for message in said.values():
                for call in message.pop("tool_calls", ()):
                    message[calls_key] = call["function"]
        ends_in_calls = delta.finish_reason == "stop" and delta.has_called and not self._is_named
        return {
            "index": delta.index,
            **said,
            "logprobs": logprobs,
            "finish_reason": calls_key if ends_in_calls else delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self._shows_ids else None,
            **self.routing_fields(delta),
        }

    def _position(self, position: PositionLogprobs) -> Json:
        return token_logprobs(position, self.tokenizer, self._num_best, as_ids=self.tokens_as_ids)


ROUTES = [
    post("/v1/chat/completions", ChatBody, chat),
    post("/v1/chat/completions/batch", BatchBody, chat),
]

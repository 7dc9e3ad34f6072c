"""POST /v1/chat/completions"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.outputs import Logprob, PositionLogprobs
from stoker.server.api.dialogue import DialogueBody, verbosity_note
from stoker.server.api.offer import ClientTool, Offer, client_tool, custom_input
from stoker.server.api.openai import Json, Writer, floored, ranked
from stoker.server.api.transcript import file_parts
from stoker.server.conversation import Conversation, Toolbox, Turn
from stoker.server.endpoint import post
from stoker.server.http.replies import encoded
from stoker.server.running import Piece, Run
from stoker.server.service import Service
from stoker.text.chat.messages import normalise_messages


class ChatOptions(DialogueBody, kw_only=True):
    """How messages become a prompt."""

    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    verbosity: str | None = None

    def conversation(self, service: Service, messages: list[Json]) -> Conversation:
        notes = [verbosity_note(self.verbosity, "verbosity")]
        readable = [_with_files_read(each, index) for index, each in enumerate(messages)]
        return self.dialogue(service, readable, self._toolbox(), notes)

    def _toolbox(self) -> Toolbox:
        offer = Offer()
        offer.define(_tools(self.tools, "tools"))
        match self.tool_choice:
            case str(mode):
                return offer.toolbox(mode, None, self.parallel_tool_calls)
            case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
                return offer.toolbox("required", [name], parallel=False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
                only = [each.name for each in _tools(some, "tool_choice")]
                return offer.toolbox(mode, only, self.parallel_tool_calls)
        raise RequestError("tool_choice must name a function, or allowed_tools.", "tool_choice")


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
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    include_reasoning: bool = True


def chat(service: Service, body: ChatBody, headers: Headers) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    sampling: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
    field_names = {"prompt": "messages", "logprobs": "top_logprobs"}
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
        field_names["max_tokens"] = "max_completion_tokens"
    elif body.max_tokens is None:
        sampling["max_tokens"] = service.llm.core.default_sampling.get("max_tokens")
    conversation = body.conversation(service, body.messages)
    order = body.order(
        "chatcmpl",
        headers,
        [conversation.prompt(service.llm.core)],
        sampling | body.thinking_limit(conversation),
        add_special_tokens=body.add_special_tokens,
        field_names=field_names,
        form=conversation.reply_form(service.llm.core),
    )
    return _ChatWriter(Run(service, order), body).reply()


class _ChatWriter(Writer):
    object_name = "chat.completion"
    chunk_object_name = "chat.completion.chunk"

    def __init__(self, run: Run, body: ChatBody) -> None:
        super().__init__(run, body)
        self._num_best = None if body.top_logprobs == -1 else body.top_logprobs
        self._formats = run.service.llm.core.formats
        self._shows_reasoning = body.include_reasoning and not body.reasoning.exclude
        self._is_named = (
            isinstance(body.tool_choice, dict) and "allowed_tools" not in body.tool_choice
        )
        self._custom_tools = {x.name for x in _tools(body.tools, "tools") if x.kind == "custom"}
        self._held: dict[int, list[str]] = {}  # by choice: a custom call's name and arguments
        self._turns: dict[int, Turn] = {}  # by choice
        self._num_calls: Counter[int] = Counter()
        self._echo = ""
        if body.echo and body.messages[-1]["role"] == "assistant":
            self._echo = normalise_messages(body.messages[-1:], keep_parts=False)[0]["content"]
            # It is whole even where the prompt was truncated.
            run.service.place.take(size=len(self._echo) * body.num_samples, param="echo")

    def whole(self, choices: list[Piece]) -> Json:
        written = [self._choice(piece, "message", self._message(piece)) for piece in choices]
        return {"choices": written, **self.prompt_fields(choices[0].prompt)}

    def chunks(self, piece: Piece) -> bytes:
        opening, delta = b"", self._delta(piece)
        if not piece.start:
            empty = Piece(piece.index, piece.prompt, 0, "", [], None)
            role = self._choice(empty, "delta", {"role": "assistant", "content": ""})
            fields = {"choices": [role], **self.prompt_fields(piece.prompt)}
            opening = self.chunk(fields, piece.prompt, 0)
            if self._echo:
                delta["content"] = self._echo + delta.get("content", "")
        fields = {"choices": [self._choice(piece, "delta", delta or {"content": ""})]}
        return opening + self.chunk(fields, piece.prompt, piece.start + len(piece.token_ids))

    def _message(self, piece: Piece) -> Json:
        """A whole choice is one large delta."""
        delta = self._delta(piece)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        content = self._echo + delta.pop("content", "")
        message = {
            "role": "assistant",
            "content": content or (None if delta else ""),
            "reasoning": None,
        }
        if self._formats.reasoning is not None:
            message["reasoning_content"] = None
        return message | delta

    def _delta(self, piece: Piece) -> Json:
        if piece.prompt.job.form is None:
            return {"content": piece.text} if piece.text else {}
        if piece.index not in self._turns:
            self._turns[piece.index] = Turn(piece.prompt.job)
        turn = self._turns[piece.index]
        texts: dict[str | int, list[str]] = {}  # by field, or by the index of a call
        names = {}
        for kind, text in self._read(turn, piece):
            if kind == "call":
                names[self._num_calls[piece.index]] = text
                self._num_calls[piece.index] += 1
            else:
                key = self._num_calls[piece.index] - 1 if kind == "arguments" else kind
                texts.setdefault(key, []).append(text)
        if piece.finish_reason == "stop" and turn.has_called and not self._is_named:
            piece.finish_reason = "tool_calls"
        delta: Json = {}
        for field, parts in texts.items():
            text = "".join(parts)
            if isinstance(field, int):
                delta.setdefault("tool_calls", []).append(self._call(field, names.get(field), text))
            elif field == "content":
                delta[field] = text
            elif self._shows_reasoning:
                delta["reasoning"] = delta["reasoning_content"] = text
        return delta

    def _read(self, turn: Turn, piece: Piece) -> Iterator[tuple[str, str]]:
        """The input of a custom tool can be read only from whole arguments, so its call is held."""
        for kind, text in turn.read(piece.text, piece.finish_reason):
            if kind == "arguments" and piece.index in self._held:
                self._held[piece.index].append(text)
                continue
            yield from self._release(piece.index)
            if kind == "call" and text in self._custom_tools:
                self._held[piece.index] = [text]
            else:
                yield kind, text
        if not turn.in_call or piece.finish_reason:
            yield from self._release(piece.index)

    def _release(self, index: int) -> Iterator[tuple[str, str]]:
        if held := self._held.pop(index, None):
            yield "call", held[0]
            yield "arguments", "".join(held[1:])

    def _call(self, index: int, name: str | None, arguments: str) -> Json:
        """Only a call's first delta has its name."""
        if name is None:
            return {"index": index, "function": {"arguments": arguments}}
        call = {"index": index, "id": self._formats.calls.new_id("chatcmpl-tool-")}
        if name in self._custom_tools:
            custom = {"name": name, "input": custom_input(arguments)}
            return call | {"type": "custom", "custom": custom}
        return call | {"type": "function", "function": {"name": name, "arguments": arguments}}

    def _choice(self, piece: Piece, key: str, message: Json) -> Json:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": [encoded(self._position(each)) for each in piece.logprobs]}
        return {
            "index": piece.index,
            key: message,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "token_ids": piece.token_ids if self.body.return_token_ids else None,
        }

    def _position(self, position: PositionLogprobs) -> Json:
        top = [self._token(*each) for each in ranked(position)[: self._num_best]]
        return self._token(*next(iter(position.items()))) | {"top_logprobs": top}

    def _token(self, token_id: int, entry: Logprob) -> Json:
        text = f"token_id:{token_id}" if self.tokens_as_ids else self.tokenizer.token_text(token_id)
        spelling = list(self.tokenizer.token_bytes(token_id))
        return {"token": text, "logprob": floored(entry), "bytes": spelling}


ROUTES = [post("/v1/chat/completions", ChatBody, chat)]

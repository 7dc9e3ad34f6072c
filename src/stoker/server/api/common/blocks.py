"""What Responses, Messages and Cohere's chat share: one reply of blocks, in named events."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.deltas import Delta, ReplyBlock
from stoker.llm.request import ChatPrompt
from stoker.sampling_params import StructuredOutputsParams
from stoker.server.api.common import Json
from stoker.server.api.common.chat_body import ChatFields
from stoker.server.choices import Choices
from stoker.server.context import RequestContext
from stoker.server.http.replies import EventStream, LateJsonReply, event


class BlocksBody(ChatFields, kw_only=True):
    """The body of Responses or Messages: the chat fields, less those that they cannot answer."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatFields.unsupported,
        **dict.fromkeys(("echo", "return_token_ids", "logprobs"), (False,)),
        "n": (1,),
        "logprob_token_ids": ([],),
        "prompt_logprobs": (),
    }

    def prepare_chat(
        self,
        context: RequestContext,
        chat: ChatPrompt,
        id_prefix: str,
        sampling: Json,
        field_names: Mapping[str, str],
        structure: Json | None,  # keywords of `StructuredOutputsParams`
    ) -> Choices:
        if structure:
            if self.structure():
                name = field_names["structured_outputs"]
                raise RequestError(f"{name} cannot be combined with another structure.", name)
            sampling = sampling | {"structured_outputs": StructuredOutputsParams(**structure)}
        return self.prepare(
            context,
            f"{id_prefix}_{os.urandom(16).hex()}",  # the key to a stored reply, so not the client's
            [chat],
            sampling,
            field_names,
            add_special_tokens=False,
            clamp_max_tokens=True,  # agents ask for what their makers' models can give
        )


@dataclass
class OutputBlock:
    """A `ReplyBlock` of the reply, with its text so far."""

    kind: str
    index: int
    name: str = ""  # of the tool
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> object:
        try:
            return msgspec.json.decode(self.text)
        except (msgspec.MsgspecError, RecursionError):  # not yet begun, or cut short
            return {}


def named_event(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


class BlockWriter(ABC):
    """Writes a reply as events. The plain reply is `whole` after all of them, so cannot differ."""

    call_id_prefix: ClassVar[str]
    opens_late = False  # with the first token, and not at once
    stream_end = b""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.prepared = choices.prompts[0]
        self.model = choices.context.model_name
        self.blocks: list[OutputBlock] = []
        self.in_call = self.has_called = False
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    @abstractmethod
    def opening(self) -> list[Json]: ...
    @abstractmethod
    def begun(self, block: OutputBlock) -> list[Json]: ...
    @abstractmethod
    def grown(self, block: OutputBlock, text: str) -> list[Json]: ...
    @abstractmethod
    def ended(self, block: OutputBlock) -> list[Json]: ...
    @abstractmethod
    def closing(self) -> list[Json]: ...
    @abstractmethod
    def failed(self, error: Exception) -> list[Json]: ...
    @abstractmethod
    def whole(self) -> Json: ...

    def reply(self, stream: bool) -> Response:
        if not stream:
            return LateJsonReply(self._content)
        return EventStream(self.choices.id, self._stream(), self._failure, self.stream_end)

    def encode(self, data: Json) -> bytes:
        return named_event(data)

    async def _content(self) -> Json:
        async with aclosing(self.events()) as batches:
            async for _ in batches:
                pass
        return self.whole()

    async def _stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.events()) as batches:
            async for events in batches:
                if events:
                    yield b"".join(map(self.encode, events))

    def _failure(self, error: Exception) -> bytes:
        return b"".join(map(self.encode, self.failed(error)))

    async def events(self) -> AsyncGenerator[list[Json], None]:
        """Runs the request, and yields the events that are ready."""
        if is_open := not self.opens_late:
            yield self.opening()
        async with aclosing(self.choices.stream()) as ready:
            async for deltas in ready:
                if not is_open:
                    is_open = True
                    yield self.opening()
                yield [each for delta in deltas for each in self.read(delta)]
        # Clients expect a block.
        events = [] if self.blocks else list(self._begin(ReplyBlock("content", 0)))
        last = self.blocks[-1]
        last.is_cut = self.in_call if last.kind == "call" else self.finish_reason != "stop"
        yield events + self.ended(last) + self.closing()

    def read(self, delta: Delta) -> Iterator[Json]:
        self.in_call, self.has_called = delta.in_call, delta.has_called
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
        for block, text in delta.events:
            if block.number == len(self.blocks):
                yield from self._begin(block)
            self.blocks[-1].parts.append(text)
            yield from self.grown(self.blocks[-1], text)

    def _begin(self, block: ReplyBlock) -> Iterator[Json]:
        if self.blocks:
            yield from self.ended(self.blocks[-1])
        parsing = self.prepared.parser_config
        call_id = parsing.calls.new_id(self.call_id_prefix) if parsing and block.name else ""
        self.blocks.append(OutputBlock(block.kind, block.number, block.name, call_id))
        yield from self.begun(self.blocks[-1])

"""What Responses and Messages share: one reply, made of blocks, streamed as named events."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.sampling_params import StructuredOutputsParams
from stoker.server.api.dialogue import DialogueBody
from stoker.server.api.openai import Json
from stoker.server.conversation import Conversation, Turn
from stoker.server.http.replies import EventStream, LateJsonReply, event
from stoker.server.running import Piece, Run
from stoker.server.service import Service


class BlocksBody(DialogueBody, kw_only=True):
    """It has the chat route's sampling fields too, but for those that its reply has no room for."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **DialogueBody.unsupported,
        **dict.fromkeys(("echo", "return_token_ids", "logprobs"), (False,)),
        "n": (1,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
    }

    def start(
        self,
        service: Service,
        conversation: Conversation,
        id_prefix: str,
        sampling: Json,
        field_names: Mapping[str, str],
        structure: Json | None,  # keywords of `StructuredOutputsParams`
    ) -> Run:
        core = service.llm.core
        if structure:
            if self.structure():
                name = field_names["structured_outputs"]
                raise RequestError(f"{name} cannot be combined with another structure.", name)
            sampling = sampling | {"structured_outputs": StructuredOutputsParams(**structure)}
        order = self.order(
            id_prefix,
            Headers(),
            [conversation.prompt(core)],
            sampling | self.thinking_limit(conversation),
            field_names,
            add_special_tokens=False,
            form=conversation.reply_form(core),
            clamp_max_tokens=True,  # agents ask for what their makers' models can give
        )
        # The id is the key to a stored reply, so no client may choose it.
        return Run(service, replace(order, id=f"{id_prefix}_{os.urandom(16).hex()}"))


@dataclass
class Block:
    kind: str  # "reasoning", "content" or "call"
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
    """The plain reply is `whole` after all the events, so the two cannot differ."""

    call_id_prefix: ClassVar[str]

    def __init__(self, run: Run) -> None:
        self.run = run
        self.prompt = run.prompts[0]
        self.model = run.service.model_names[0]
        self.turn = Turn(self.prompt.job)
        self.blocks: list[Block] = []
        self.num_reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    @abstractmethod
    def opening(self) -> list[Json]: ...
    @abstractmethod
    def begun(self, block: Block) -> list[Json]: ...
    @abstractmethod
    def grown(self, block: Block, text: str) -> list[Json]: ...
    @abstractmethod
    def ended(self, block: Block) -> list[Json]: ...
    @abstractmethod
    def closing(self) -> list[Json]: ...
    @abstractmethod
    def failed(self, error: Exception) -> list[Json]: ...
    @abstractmethod
    def whole(self) -> Json: ...

    def reply(self, stream: bool) -> Response:
        if not stream:
            return LateJsonReply(self._content)
        return EventStream(self.run.id, self._stream(), self._failure, end=b"")

    def encode(self, data: Json) -> bytes:
        return named_event(data)

    async def _content(self) -> Json:
        async with aclosing(self._events()) as batches:
            async for _ in batches:
                pass
        return self.whole()

    async def _stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._events()) as batches:
            async for events in batches:
                if events:
                    yield b"".join(map(self.encode, events))

    def _failure(self, error: Exception) -> bytes:
        return b"".join(map(self.encode, self.failed(error)))

    async def _events(self) -> AsyncGenerator[list[Json], None]:
        yield self.opening()
        async with aclosing(self.run.stream()) as ready:
            async for pieces in ready:
                yield [each for piece in pieces for each in self._read(piece)]
        events = [] if self.blocks else list(self._begin("content"))  # clients expect a block
        last = self.blocks[-1]
        last.is_cut = self.turn.in_call if last.kind == "call" else self.finish_reason != "stop"
        yield events + self.ended(last) + self.closing()

    def _read(self, piece: Piece) -> Iterator[Json]:
        was_thinking = self.turn.is_thinking
        self.finish_reason, self.stop_reason = piece.finish_reason, piece.stop_reason
        for kind, text in self.turn.read(piece.text, piece.finish_reason):
            if kind == "call":
                yield from self._begin(kind, text)
            elif text:
                if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
                    yield from self._begin(kind)
                self.blocks[-1].parts.append(text)
                yield from self.grown(self.blocks[-1], text)
        if was_thinking or self.turn.is_thinking:
            self.num_reasoning_tokens += len(piece.token_ids)

    def _begin(self, kind: str, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.ended(self.blocks[-1])
        calls = self.run.service.llm.core.formats.calls
        block = Block(kind, len(self.blocks), name, name and calls.new_id(self.call_id_prefix))
        self.blocks.append(block)
        yield from self.begun(block)

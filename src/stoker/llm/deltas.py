"""What `Model.stream` yields: each sample's new tokens, with their text and its parsed events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState, SampleState
from stoker.outputs import PositionLogprobs
from stoker.text.parsers.parser import Phase, ReplyParser


class ReplyBlock(NamedTuple):
    """One of the parts that a reply is made of: a run of reasoning or of content, or a call."""

    kind: Literal["reasoning", "content", "call"]
    number: int  # its place among the reply's blocks
    name: str = ""  # of the tool
    call_number: int = 0  # its place among the reply's calls


class BlockText(NamedTuple):
    """More of a block's text, which is never empty. That of a call adds up to a JSON object."""

    block: ReplyBlock
    text: str


@dataclass(slots=True)
class Delta:
    """What is new in one sample of a request."""

    state: RequestState  # with the facts about the prompt, which are in before the first delta
    index: int  # of the sample
    start: int  # how many tokens the sample had before
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None
    events: list[BlockText] = field(default_factory=list)  # the text, parsed
    is_reasoning: bool = False  # the tokens count as reasoning
    in_call: bool = False  # the arguments of the last call are not complete
    has_called: bool = False  # there are calls, and all are complete
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    masks: list[list[int]] | None = None  # the tokens' sampling masks


class DeltaReader:
    """Turns the new tokens of one running request into deltas."""

    def __init__(self, prepared: PreparedRequest, by_token: bool) -> None:
        self._by_token = by_token
        self._folders = [_BlockFolder(prepared) for _ in prepared.requests]

    def take(self, state: RequestState) -> list[Delta]:
        deltas: list[Delta] = []
        for sample in state.take_changed():
            deltas += self._split(state, sample)
        for delta in deltas:
            self._folders[delta.index].fold(delta)
        return deltas

    def _split(self, state: RequestState, sample: SampleState) -> list[Delta]:
        texts, ids, logprobs = sample.take_tokens()
        index, start = sample.index, sample.num_tokens - len(ids)
        deltas = []
        if self._by_token and (last := len(ids) - 1) > 0:
            for at in range(last):
                scores = logprobs and [logprobs[at]]
                deltas.append(Delta(state, index, start + at, texts[at], [ids[at]], scores))
            start, texts, ids = start + last, texts[last:], ids[last:]
            logprobs = logprobs and logprobs[last:]
        delta = Delta(state, index, start, "".join(texts), ids, logprobs)
        delta.finish_reason, delta.stop_reason = sample.finish_reason, sample.stop_reason
        deltas.append(delta)
        if (masks := sample.take_masks()) is not None:
            first = deltas[0].start
            for each in deltas:
                each.masks = masks[each.start - first : each.start - first + len(each.token_ids)]
        return deltas


class _BlockFolder:
    """Folds the events of one sample's reply into blocks, once for all dialects."""

    def __init__(self, prepared: PreparedRequest) -> None:
        parsing, skip = prepared.parser_config, prepared.params.skip_special_tokens
        self._parser = ReplyParser(parsing, skip_special_tokens=skip) if parsing else None
        self._markers: tuple[str, ...] = ()  # around the reasoning, and no part of it
        if parsing and (reasoning := parsing.reasoning):
            self._markers = tuple(map(parsing.marks.mark, (reasoning.opener, reasoning.closer)))
        self._block: ReplyBlock | None = None
        self._num_calls = 0

    def fold(self, delta: Delta) -> None:
        """Fill in all that follows from the delta's text."""
        reader = self._parser
        if reader is None:
            self._add(delta, "content", delta.text)
            return
        was_thinking = reader.phase is Phase.THINKING
        events = reader.push(delta.text)
        if delta.finish_reason is not None:
            events += reader.finish(is_cut=delta.finish_reason != "stop")
        for kind, text in events:
            if kind == "call":
                self._block = ReplyBlock("call", self._num_blocks, text, self._num_calls)
                self._num_calls += 1
            else:
                self._add(delta, "call" if kind == "arguments" else kind, text)
        thinks = was_thinking or reader.phase is Phase.THINKING
        delta.is_reasoning = thinks and delta.text not in self._markers
        delta.in_call = reader.in_call
        delta.has_called = reader.num_calls > 0 and not reader.in_call

    @property
    def _num_blocks(self) -> int:
        return 0 if self._block is None else self._block.number + 1

    def _add(self, delta: Delta, kind: Literal["reasoning", "content", "call"], text: str) -> None:
        if text:
            if self._block is None or self._block.kind != kind:
                self._block = ReplyBlock(kind, self._num_blocks)
            delta.events.append(BlockText(self._block, text))

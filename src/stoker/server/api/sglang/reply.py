"""The reply of SGLang's /generate, whole or streamed."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response

from stoker.llm.deltas import Delta
from stoker.llm.request import PreparedRequest
from stoker.outputs import Logprob, PositionLogprobs
from stoker.server.api.common import Json
from stoker.server.api.common.logprobs import floored, ranked
from stoker.server.choices import Choices, Written, are_bulky, merge
from stoker.server.http.replies import EventStream, LateJsonReply, encoded, event


class GenerateWriter:
    """Writes the reply for all the prompts of one request."""

    def __init__(self, *, is_batch: bool, with_text: bool) -> None:
        self._is_list = is_batch
        self._with_text = with_text  # in logprobs
        self._sources: list[Choices] = []  # one for each prompt, as each may have its own sampling
        self._choices: dict[PreparedRequest, list[_Choice]] = {}
        self._num_choices = 0
        self._scores_prompts = False
        self._forgets = False  # what it has sent

    def add(self, source: Choices, logprob_start: int) -> None:
        prepared, first = source.prompts[0], self._num_choices
        self._num_choices += prepared.params.n
        self._is_list |= self._num_choices > 1
        self._scores_prompts |= logprob_start >= 0
        self._sources.append(source)
        self._choices[prepared] = [
            _Choice(source, index, logprob_start, self._with_text)
            for index in range(first, self._num_choices)
        ]

    def reply(self, stream: bool) -> Response:
        if not stream:
            return LateJsonReply(self._content)
        self._forgets = self._sources[0].context.args.incremental_streaming_output
        return EventStream(self._sources[0].id, self._changes(self._events))

    async def _content(self) -> Json | list[Json]:
        async with aclosing(self._changes(self._gather)) as changes:
            async for _ in changes:
                pass
        replies = [each.reply() for samples in self._choices.values() for each in samples]
        return replies if self._is_list else replies[0]

    async def _changes(
        self, write: Callable[[list[Delta]], Written]
    ) -> AsyncGenerator[Written, None]:
        first = self._sources[0]
        async with aclosing(
            merge([source.stream(by_token=False) for source in self._sources])
        ) as ready:
            async for deltas in ready:
                for delta in () if self._forgets else deltas:
                    first.keep(delta)
                is_bulky = are_bulky(deltas, self._scores_prompts)
                yield await first.write_aside(write, deltas) if is_bulky else write(deltas)

    def _gather(self, deltas: list[Delta]) -> list[_Choice]:
        """Add the deltas, and return each choice with news once: a chunk repeats all so far."""
        choices = [self._choices[delta.state.prepared][delta.index] for delta in deltas]
        for choice, delta in zip(choices, deltas, strict=True):
            choice.add(delta)
        return list(dict.fromkeys(choices))

    def _events(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self._event, self._gather(deltas)))

    def _event(self, choice: _Choice) -> bytes:
        data = event(choice.reply() | ({"index": choice.index} if self._is_list else {}))
        if self._forgets:
            choice.forget()
        return data


class _Choice:
    """Gathers one sample's deltas in the shape of the reply."""

    def __init__(self, source: Choices, index: int, logprob_start: int, with_text: bool) -> None:
        self.index = index
        self._source = source
        self._num_best = source.prompts[0].params.logprobs
        self._logprob_start = logprob_start
        self._with_text = with_text
        self._meta: Json = {"id": source.id, "finish_reason": None}
        self._logprobs: dict[str, list[Any]] = {}
        self._texts: list[str] = []
        self._token_ids: list[int] = []

    def add(self, delta: Delta) -> None:
        prepared, length = delta.state.prepared, delta.start + len(delta.token_ids)
        self._texts.append(delta.text)
        self._token_ids += delta.token_ids
        if self._num_best is not None:
            if not delta.start:
                start, scored = self._logprob_start, delta.state.prompt_logprobs
                ids = prepared.prompt_token_ids[start:] if scored else []
                # As in SGLang, the first of these has no logprob, wherever it stands.
                self._score("input", ids, [None, *(scored or ())[start + 1 :]][: len(ids)])
            self._score("output", delta.token_ids, [*(delta.logprobs or ())])
        self._meta["prompt_tokens"] = len(prepared.prompt_token_ids)
        self._meta["completion_tokens"] = length
        self._meta["weight_version"] = self._source.weight_version
        self._meta["cached_tokens"] = delta.state.num_cached_tokens
        if delta.finish_reason is not None:
            self._meta["finish_reason"] = _finish_reason(delta, length)
            self._meta["e2e_latency"] = time.monotonic() - prepared.arrival_time

    def reply(self) -> Json:
        self._texts = ["".join(self._texts)]
        meta = self._meta | self._logprobs
        return {"text": self._texts[0], "output_ids": self._token_ids, "meta_info": meta}

    def forget(self) -> None:
        self._texts, self._token_ids = [], []
        self._logprobs = {name: [] for name in self._logprobs}

    def _score(self, side: str, ids: list[int], positions: list[PositionLogprobs | None]) -> None:
        self._logprobs.setdefault(f"{side}_token_logprobs", []).extend(
            self._entry(key, each[key] if each else None)
            for key, each in zip(ids, positions, strict=True)
        )
        if self._num_best:
            tops = self._logprobs.setdefault(f"{side}_top_logprobs", [])
            tops += (each and encoded(self._top(each)) for each in positions)

    def _top(self, position: PositionLogprobs) -> list[Any]:
        return [self._entry(*each) for each in ranked(position)[: self._num_best]]

    def _entry(self, token_id: int, score: Logprob | None) -> tuple[float | None, int, str | None]:
        text = (
            self._source.context.model.tokenizer.token_text(token_id) if self._with_text else None
        )
        return None if score is None else floored(score), token_id, text


def _finish_reason(last: Delta, length: int) -> Json:
    if last.finish_reason == "length":
        return {"type": "length", "length": length}
    if last.finish_reason == "stop":
        by_eos = last.stop_reason is None and last.token_ids
        return {"type": "stop", "matched": last.token_ids[-1] if by_eos else last.stop_reason}
    return {"type": "abort", "message": "The request was aborted."}

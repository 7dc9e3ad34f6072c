"""Runs a draft head beside its model, on any backend. `graph/heads.py` says what a head is."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stoker.backends.base import Headed
from stoker.contracts.batch import (
    DRAFT_POSITIONS,
    DRAFT_STATE,
    NO_TOKEN,
    Batch,
    Sample,
    Sampling,
    Span,
)
from stoker.contracts.runner import Block, Tag
from stoker.weights.source import WeightValues

_GREEDY = Sampling()


class DraftingRunner:
    """The `Drafting` runner of a model with a head. A step runs within `submit`.

    The head's cache is one more layer in the model's pages, and every step fills it for the tokens
    that it keeps. So whatever shares, frees or computes again a page does the same for the head.

    The head's entry at a position is made from the token after it. A shared page's last entry is
    therefore that of the request which filled the page, and another's drafts may be a little worse.
    """

    def __init__(self, model: Headed, *, has_cache: bool, vocabulary: Sequence[int] | None) -> None:
        """`vocabulary` has the token of each of the head's logits, if it has only some."""
        assert model.head is not None
        self._model, self._head = model, model.head
        self._has_cache, self._vocabulary = has_cache, vocabulary
        self._samples: list[Sample] = []

    def submit(self, batch: Batch) -> None:
        self._model.submit(batch)
        samples, taps = self._model.collect(), self._model.taps()
        following, first_row, end_sample = [], 0, 0
        for span in batch:
            first_sample, end_sample = end_sample, end_sample + span.end - span.first_output
            end, next_token = _kept(span, samples[first_sample:end_sample])
            rows = taps[first_row : first_row + end - span.start]
            first_row += span.end - span.start
            if end > span.first_output:
                last = first_sample + end - 1 - span.first_output
                samples[last] = samples[last]._replace(outputs={DRAFT_STATE: rows[-1].copy()})
            if self._has_cache:
                following.append(_without_outputs(span, rows, next_token))
        if following:
            self._head.submit(following)
            self._head.collect()
        self._samples = samples

    def collect(self) -> list[Sample]:
        return self._samples

    def draft(self, batch: Batch) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in batch]
        going = [
            (self._first_draft(span), found, span.end - span.start)
            for span, found in zip(batch, drafts, strict=True)
        ]
        while going:
            self._head.submit([span for span, _, _ in going])
            stepped, going = zip(going, self._head.collect(), strict=True), []
            for (span, found, count), (index, _, outputs) in stepped:
                if index == NO_TOKEN or outputs is None:
                    continue
                found.append(index if self._vocabulary is None else self._vocabulary[index])
                if len(found) < count:
                    self._advance(span, found[-1], outputs[DRAFT_STATE])
                    going.append((span, found, count))
        return drafts

    def write(self, values: WeightValues) -> None:
        self._model.write(values)

    def forget_weights(self) -> None:
        self._model.forget_weights()

    def checksums(self) -> list[dict[str, str]]:
        return self._model.checksums()

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._model.read_cache(blocks)

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        self._model.write_cache(contents)

    def sleep(self, tags: Collection[Tag]) -> None:
        self._model.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self._model.wake(tags)

    def close(self) -> None:
        self._model.close()

    def _first_draft(self, span: Span) -> Span:
        """The head samples as the request does, unless its logits are not numbered by token."""
        start, sampling = span.start, span.sampling
        if self._vocabulary is not None:
            sampling = _GREEDY
        elif sampling.logprobs is not None:
            sampling = replace(sampling, logprobs=None)
        return Span(
            span.tokens[1:],
            span.num_prompt_tokens - 1,
            start,
            start + 1,
            start,
            span.page_tables,
            sampling,
            inputs={**span.inputs, DRAFT_POSITIONS: [(start, [start + 1])]},
            lead=1,
            rope_shift=span.rope_shift,
        )

    def _advance(self, span: Span, draft: int, state: NDArray[np.float32]) -> None:
        """Make a head's span the one after it. With no cache to fill, it stays in its place."""
        span.tokens.append(draft)
        if self._has_cache:
            span.start = span.first_output = span.end
            span.end += 1
        else:
            del span.tokens[0]
            span.num_prompt_tokens = max(0, span.num_prompt_tokens - 1)
            span.lead += 1
        span.inputs = {
            DRAFT_STATE: [(span.start, state[None])],
            DRAFT_POSITIONS: [(span.start, [span.end])],
        }


def _kept(span: Span, samples: Sequence[Sample]) -> tuple[int, int]:
    """Where a span ends without its wrong drafts, and the token that follows there."""
    end = span.end - span.num_drafts
    if end < len(span.tokens) - span.num_drafts:
        return end, span.tokens[end]
    token_id = NO_TOKEN
    for token_id, _, _ in samples[end - 1 - span.first_output :]:
        if end == span.end or token_id != span.tokens[end]:
            break
        end += 1
    return end, 0 if token_id == NO_TOKEN else token_id


def _without_outputs(span: Span, taps: NDArray[np.float32], next_token: int) -> Span:
    """The head's span that only fills its cache, for the positions that have these taps."""
    start, end = span.start, span.start + len(taps)
    tokens = span.tokens[1:end] + array("i", [next_token])
    own = Span(tokens, end, start, end, end, span.page_tables, _GREEDY, rope_shift=span.rope_shift)
    own.inputs = {**span.inputs, DRAFT_STATE: [(start, taps)]}  # a picture's positions among them
    return own

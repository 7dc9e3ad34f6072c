"""Batches on their way to the ranks, which keep a copy of every sequence and are sent changes."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from stoker.contracts.batch import Batch, Sampling, Span

FORGET_STEPS = 16  # a copy goes once this many steps, or twice as many, have done without it

_COPIED, _LOCAL = ("tokens", "page_tables", "sampling"), ("media", "adapter")
_PLAIN = [field.name for field in fields(Span) if field.name not in _COPIED + _LOCAL]
_plain_values = attrgetter(*_PLAIN)

# Which array (the tokens, then each page table), how many values stay, and the bytes after those.
Patch = tuple[int, int, bytes]


class Changes(NamedTuple):
    """One batch, as its differences from what the workers already have."""

    spans: list[tuple[int, Sampling | None, list[Patch], tuple[Any, ...]]]
    forgotten: list[int]
    num_tables: int


@dataclass(slots=True)
class _Sent:
    """What the workers have of one sequence."""

    tokens: array[int]  # kept, so that its id stays its own
    contents: list[bytes]
    sampling: Sampling | None = None
    step: int = 0


class BatchWriter:
    """The executor's side: turns each batch into `Changes`."""

    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}
        self._step = 0

    def write(self, batch: Batch) -> Changes:
        self._step += 1
        spans = []
        for span in batch:
            key, arrays = id(span.tokens), (span.tokens, *span.page_tables)
            if (sent := self._sent.get(key)) is None:
                sent = self._sent[key] = _Sent(span.tokens, [b""] * len(arrays))
            contents = [values.tobytes() for values in arrays]
            patches = [
                _patch(number, old, new)
                for number, (old, new) in enumerate(zip(sent.contents, contents, strict=True))
                if old != new
            ]
            sampling = None if span.sampling is sent.sampling else span.sampling
            sent.contents, sent.sampling, sent.step = contents, span.sampling, self._step
            spans.append((key, sampling, patches, _plain_values(span)))
        return Changes(spans, self._forget(), len(batch[0].page_tables))

    def _forget(self) -> list[int]:
        if self._step % FORGET_STEPS:
            return []
        keys = [key for key, sent in self._sent.items() if sent.step <= self._step - FORGET_STEPS]
        for key in keys:
            del self._sent[key]
        return keys


def _patch(number: int, old: bytes, new: bytes) -> Patch:
    kept = min(len(old), len(new)) // 4
    if not new.startswith(old) and not old.startswith(new):
        before, after = (np.frombuffer(each, np.int32, kept) for each in (old, new))
        kept = int((before != after).argmax())
    return number, kept, new[4 * kept :]


class BatchReader:
    """A worker's side: turns `Changes` back into a batch.

    A sequence's arrays and sampling keep their identity between steps, as at the source.
    """

    def __init__(self) -> None:
        self._arrays: dict[int, list[array[int]]] = {}
        self._samplings: dict[int, Sampling] = {}

    def read(self, changes: Changes) -> Batch:
        batch = []
        for key, sampling, patches, plain in changes.spans:
            if (arrays := self._arrays.get(key)) is None:
                arrays = self._arrays[key] = [array("i") for _ in range(1 + changes.num_tables)]
            for number, kept, tail in patches:
                del arrays[number][kept:]
                arrays[number].frombytes(tail)
            if sampling is not None:
                self._samplings[key] = sampling
            rest = dict(zip(_PLAIN, plain, strict=True))
            batch.append(
                Span(arrays[0], page_tables=arrays[1:], sampling=self._samplings[key], **rest)
            )
        for key in changes.forgotten:
            del self._arrays[key], self._samplings[key]
        return batch

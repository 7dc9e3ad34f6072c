"""The tokens that penalties count, kept on the device so that a step sends only the new ones."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stoker.backends.torch.hardware import Hardware
from stoker.contracts.batch import Span
from stoker.contracts.runner import StepLimits

USUAL_TOKENS = 1 << 23  # at most, until a step needs more


@dataclass(slots=True)
class _Place:
    """Where one sequence's tokens are."""

    tokens: array[int]  # kept, so that its id stays its own
    start: int
    room: int
    num_sure: int = 0  # of those that were sent: the others were drafts, or still being sampled


class Histories:
    """An arena of token runs. Nothing is given back: when it is full, it starts afresh.

    So it needs no word of a sequence's end, and is only a cache of what the spans hold.
    """

    def __init__(self, hardware: Hardware, limits: StepLimits) -> None:
        self._hardware = hardware
        self.tokens = self._allocate(self.num_bytes(limits) // 4)
        self._places: dict[tuple[int, int], _Place] = {}
        self._end = 0

    @staticmethod
    def num_bytes(limits: StepLimits) -> int:
        return 4 * min(USUAL_TOKENS, 2 * limits.max_sequences * _room(limits.max_context))

    def update(self, spans: Sequence[Span]) -> list[int]:
        """Brings these spans' tokens up to date, and gives where each one's begin."""
        places = [self._place(span) for span in spans]
        if self._end > len(self.tokens):
            needed = sum(_room(len(span.tokens)) for span in spans)
            if 2 * needed > len(self.tokens):  # or it would soon be full again
                self.tokens = self._allocate(4 * needed)
            self._places, self._end = {}, 0
            return self.update(spans)
        new, shifts, ends = array("i"), [], [0]
        for span, place in zip(spans, places, strict=True):
            first = place.num_sure if place.num_sure < span.start else span.start
            shifts.append(place.start + first - ends[-1])
            new += span.tokens[first:]
            ends.append(len(new))
            place.num_sure = len(span.tokens) - span.num_drafts - span.num_unsure - 1
        where = np.repeat(shifts, np.diff(ends)) + np.arange(len(new))
        known, self._places = self._places, {}  # which is what an error would leave true
        sent = self._hardware.upload(np.array([where, np.frombuffer(new, np.int32)], np.int32))
        indices, values = sent.view(torch.int32).chunk(2)
        self.tokens[indices], self._places = values, known
        return [place.start for place in places]

    def _place(self, span: Span) -> _Place:
        key, length = (id(span.tokens), span.lead), len(span.tokens)
        if (place := self._places.get(key)) is None or place.room < length:
            place = self._places[key] = _Place(span.tokens, self._end, _room(length))
            self._end += place.room
        return place

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.int32, device=self._hardware.device)


def _room(length: int) -> int:
    return length + length // 4 + 256

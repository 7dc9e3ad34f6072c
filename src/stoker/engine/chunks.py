"""Cuts prompts into chunks, by a step's tokens and time, and around their media.

While some sequences are decoding, prompts share a budget of time, which `pacing.py` sets, so that
those get their tokens at a steady pace.

A bidirectional range is never cut, and an encoder's work is paid from the step's budget. A sequence
waits before an item that costs more, and its share goes to the encoder, in a turn after the step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from stoker.contracts.batch import MultimodalItem
from stoker.engine.pacing import Pacer
from stoker.engine.sequence import SequenceState

# The pacer learns nothing from a tower, and knows nothing of moving its pixels and its rows.
_MEDIA_MARGIN = 2


@dataclass(slots=True)
class Budget:
    """What is left of a step."""

    tokens: int
    outputs: int
    seconds: float | None = None  # for prompts; reckoned when the first one asks


class EncoderTurn(NamedTuple):
    """Some of the work on an item that a sequence is waiting for."""

    sequence: SequenceState
    item: MultimodalItem
    tokens: int


class Chunker:
    """Gives each prompt its share of a step, and the encoder its turns."""

    def __init__(self, pacer: Pacer | None, running: Sequence[SequenceState]) -> None:
        self._pacer, self._running = pacer, running
        # The encoder's, before the next step. While there is one, the last step may be empty.
        self.turn: EncoderTurn | None = None

    def end_of_chunk(self, sequence: SequenceState, budget: Budget, reserved: int) -> int:
        """Where a prompt's span ends.

        `reserved` is a row for each later sequence, which only a bidirectional range may take.
        """
        start, first_output = sequence.num_computed, sequence.next_output + sequence.num_awaited
        row_seconds = self._row_seconds(sequence)
        share = max(1, int(min(budget.tokens - reserved, self._rows_in_time(budget, row_seconds))))
        end = min(
            sequence.num_tokens, start + share, first_output + max(1, budget.outputs - reserved)
        )
        encoding = 0
        if sequence.request.is_bidirectional or sequence.request.media:
            furthest = min(start + budget.tokens, first_output + budget.outputs)
            for_encoder = 0 if self.turn else share  # it works on one item at a time
            end, encoding = _fit_media(sequence, end, share=for_encoder, furthest=furthest)
            awaited = sequence.media_within(start, start + 1) if end == start else ()
            if for_encoder and awaited and awaited[0].cost:
                self.turn, encoding = EncoderTurn(sequence, awaited[0], share), share
            budget.tokens -= min(encoding, max(0, share - (end - start)))
        if budget.seconds is not None:
            budget.seconds -= (end - start + encoding) * row_seconds
        return end

    def take_turn(self) -> EncoderTurn:
        """The encoder's turn. It is shortened for streams that have begun in the last step."""
        assert self.turn is not None
        turn, self.turn = self.turn, None
        in_time = self._rows_in_time(Budget(0, 0), self._row_seconds(turn.sequence))
        return turn._replace(tokens=max(1, int(min(turn.tokens, in_time))))

    def _row_seconds(self, sequence: SequenceState) -> float:
        """What the next row of a prompt counts for in a step's time. 0 if that is not known."""
        start, media = sequence.num_computed, sequence.request.media
        margin = _MEDIA_MARGIN if media and start < media[-1].end else 1
        return margin * self._pacer.row_seconds(start) if self._pacer else 0.0

    def _rows_in_time(self, budget: Budget, row_seconds: float) -> float:
        """How many rows of this cost the step still has time for."""
        if not (self._pacer and row_seconds):
            return inf
        if budget.seconds is None:
            decodes = [each.num_tokens for each in self._running if each.is_decoding]
            budget.seconds = self._pacer.seconds_for_prompts(decodes) if decodes else inf
        return budget.seconds / row_seconds


def _fit_media(sequence: SequenceState, end: int, *, share: int, furthest: int) -> tuple[int, int]:
    """The end of a span that was offered `end`, and the cost of the media that it must encode.

    The end moves back for media that its `share` of the budget cannot pay for, and on to the end
    of a bidirectional range, up to `furthest`. It is the span's start if the sequence must sit this
    step out.
    """
    start, encoding = sequence.num_computed, 0
    if sequence.request.is_bidirectional:
        return sequence.num_tokens if sequence.num_tokens <= furthest else start, 0
    for item in sequence.media_within(start, end):
        entry, cost = max(item.start, start), item.cost
        if entry >= end:
            break
        least = item.end if item.is_bidirectional else entry + 1
        if least > furthest or (cost and least - start + encoding + cost > share):
            return entry, encoding
        if cost:
            encoding += cost
            end = min(end, start + share - encoding)
        end = max(least, end)
    return end, encoding

"""Drafts by a head that reads the model's hidden rows, and so runs inside the model's runner."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from stoker.contracts.batch import DRAFT_STATE, Span
from stoker.contracts.runner import Drafting, Guessing, Tag
from stoker.engine.sequence import SequenceState
from stoker.engine.spec_decode.acceptance import Acceptance


class _Head:
    """How each sequence's drafts have fared."""

    def __init__(self, step_cost: float) -> None:
        self.step_cost = step_cost
        self._records: dict[SequenceState, tuple[Acceptance, int]] = {}  # with the tokens it saw

    def forget(self, sequence: SequenceState) -> None:
        self._records.pop(sequence, None)
        # It may resume on pages that its first step is yet to fill, and drafts come before that.
        sequence.last_outputs = None

    def sleep(self, tags: Collection[Tag]) -> None:
        """The head's memory is the model's."""

    wake = sleep

    def close(self) -> None:
        self._records.clear()

    def _acceptance(self, sequence: SequenceState) -> Acceptance:
        num_known = sequence.num_tokens
        acceptance, num_seen = self._records.get(sequence) or (Acceptance(), num_known)
        acceptance.follow(sequence.tokens[num_seen:num_known])
        self._records[sequence] = acceptance, num_known
        return acceptance


class HeadDrafter(_Head):
    """The `Drafter` of a `Drafting` runner.

    The runner keeps nothing of a sequence: the row that its drafts start from comes with a sample,
    and is handed back unread.
    """

    def __init__(self, runner: Drafting, step_cost: float) -> None:
        super().__init__(step_cost)
        self._runner = runner

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        return self._acceptance(sequence).chances(limit, floor) if sequence.last_outputs else []

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        found = self._runner.draft([_span(sequence, count) for sequence, count in counts.items()])
        drafts = dict(zip(counts, found, strict=True))
        for sequence, own in drafts.items():
            self._acceptance(sequence).drafts = own
        return drafts


class HeadGuesser(_Head):
    """The `Guesser` of a runner with a head, which has the rows of the step in flight."""

    def __init__(self, runner: Guessing, step_cost: float) -> None:
        super().__init__(step_cost)
        self._runner = runner
        self._awaited: list[SequenceState] = []

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        return self._acceptance(sequence).chances(limit, floor) if sequence.pending else []

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        spans = [each.span_to_guess(each.pending) for each in counts if each.pending]
        self._runner.guess(spans, list(counts.values()))
        self._awaited = list(counts)
        return {sequence: [0] * count for sequence, count in counts.items()}

    def collect(self) -> Mapping[SequenceState, Sequence[int]]:
        awaited, self._awaited = self._awaited, []
        drafts = dict(zip(awaited, self._runner.guesses(), strict=True)) if awaited else {}
        for sequence, own in drafts.items():
            if sequence.is_live:
                self._acceptance(sequence).drafts = own
        return drafts


def _span(sequence: SequenceState, count: int) -> Span:
    assert sequence.last_outputs is not None
    start = len(sequence.tokens) - 2
    return Span(
        sequence.tokens,
        sequence.num_prompt_tokens,
        start,
        start + count,
        start,
        sequence.page_tables,
        sequence.request.sampling,
        inputs={DRAFT_STATE: [(start, [sequence.last_outputs[DRAFT_STATE]])]},
        rope_shift=sequence.rope_shift,
    )

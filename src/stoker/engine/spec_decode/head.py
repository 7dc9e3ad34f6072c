"""Drafts by a head that reads the model's hidden rows, and so runs inside the model's runner."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from stoker.contracts.batch import DRAFT_STATE, Span
from stoker.contracts.runner import Drafting, Tag
from stoker.engine.sequence import SequenceState
from stoker.engine.spec_decode.acceptance import Acceptance
from stoker.engine.spec_decode.speculator import Overlap


class HeadDrafter:
    """The `Drafter` of a `Drafting` runner.

    The runner keeps nothing of a sequence: the row that its drafts start from comes with a sample,
    and is handed back unread.
    """

    overlap: Overlap = "never"  # its runner's `submit` waits for the step

    def __init__(self, runner: Drafting, step_cost: float) -> None:
        self.step_cost = step_cost
        self._runner = runner
        self._records: dict[SequenceState, tuple[Acceptance, int]] = {}  # with the tokens it saw

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        if sequence.last_outputs is None:
            return []
        tokens = sequence.tokens
        acceptance, num_seen = self._records.get(sequence) or (Acceptance(), len(tokens))
        acceptance.follow(tokens[num_seen:])
        self._records[sequence] = acceptance, len(tokens)
        return acceptance.chances(limit, floor)

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        found = self._runner.draft([_span(sequence, count) for sequence, count in counts.items()])
        drafts = dict(zip(counts, found, strict=True))
        for sequence, own in drafts.items():
            self._records[sequence][0].drafts = own
        return drafts

    def forget(self, sequence: SequenceState) -> None:
        self._records.pop(sequence, None)
        # It may resume on pages that its first step is yet to fill, and drafts come before that.
        sequence.last_outputs = None

    def sleep(self, tags: Collection[Tag]) -> None:
        """The head's memory is the model's."""

    wake = sleep

    def close(self) -> None:
        self._records.clear()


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
    )

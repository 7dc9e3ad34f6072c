"""Fits draft tokens into steps: they get only the rows, the pages and the slots that are left over.

`spec_decode/` makes the drafts, and says how many are worth checking.
"""

from __future__ import annotations

from collections.abc import Sequence

from stoker.contracts.batch import Span
from stoker.contracts.cache import SLOTS_TO_RUN
from stoker.contracts.runner import StepLimits
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.messages import EngineStats
from stoker.engine.queues import Queues
from stoker.engine.sequence import ScheduledBatch, SequenceState
from stoker.engine.spec_decode.speculator import Speculator


class Drafts:
    """The scheduler's part in speculation."""

    def __init__(
        self,
        speculator: Speculator,
        cache: CacheCoordinator,
        limits: StepLimits,
        totals: EngineStats,
        queues: Queues,
        in_flight: Sequence[ScheduledBatch],
    ) -> None:
        self._speculator, self._cache, self._limits = speculator, cache, limits
        self._totals, self._queues, self._in_flight = totals, queues, in_flight

    def hold_needed_slots(self) -> bool:
        """Whether to wait for the step in flight, as more have come than it left slots for."""
        if not self._cache.snapshots:
            return False
        held = sum(len(each.state_writes) for each, span in self._in_flight[-1] if span.num_drafts)
        return held > self._slots_beyond(len(self._queues.live))

    def add(self, rows_left: int) -> None:
        """Lengthen the spans of the newest step, as the last thing before it is submitted."""
        step = self._in_flight[-1]
        decodes = {each: span for each, span in step if each.is_decoding and each.may_draft}
        num_rows = sum(span.end - span.start for _, span in step)
        cache = self._cache

        def make_room(sequence: SequenceState, count: int) -> int:
            """Pages come before the drafts do, as a draft head writes to them."""
            end = decodes[sequence].end
            count = min(count, cache.room_after(sequence, end))
            cache.allocate_pages(sequence, end + count)
            return count

        rows_left = min(rows_left, self._spare_slots())
        proposed = self._speculator.propose(list(decodes), num_rows, rows_left, make_room)
        for sequence, drafts in proposed.items():
            span = decodes[sequence]
            (sequence.add_drafts if span.pending is None else sequence.guess)(span, drafts)
            cache.allocate(sequence, span.end)

    def step_done(self, step: ScheduledBatch) -> None:
        is_decode = all(span.start == span.first_output for _, span in step)
        num_rows = sum(span.end - span.start for _, span in step)
        num_decodes = len(step) if is_decode else 0
        self._speculator.step_done(num_decodes, num_rows, queues=self._limits.async_scheduling)

    def collect(self) -> None:
        """Give the sequences the drafts that the newest step has only placeholders for."""
        for sequence, drafts in self._speculator.collect().items():
            sequence.guesses = drafts

    def commit(self, sequence: SequenceState, span: Span) -> None:
        """Keep the state of the drafts that the sequence has accepted, and give back the rest."""
        # The last token is a sample, which has not been computed; those before it were drafts.
        num_accepted = max(0, len(sequence.tokens) - span.start - 2)
        if sequence.num_computed:  # or it has been preempted meanwhile
            end = span.start + 1 + num_accepted
            self._cache.publish(sequence, end)
            # The slots that the next step writes are kept, and move back with it.
            writes, ahead = sequence.state_writes, []
            if sequence.reach and writes:
                sequence.state_writes = writes[: span.end - span.start]
                ahead = [
                    (at - span.end + end, slot) for at, slot in writes[span.end - span.start :]
                ]
            self._cache.commit(sequence, end)
            sequence.state_writes += ahead
        self._totals.num_drafts += 1
        self._totals.num_draft_tokens += span.num_drafts
        self._totals.num_accepted_tokens += num_accepted

    def _spare_slots(self) -> int:
        """Drafts in flight hold their slots while the next step needs its own."""
        spare = self._cache.num_spare_slots
        if self._cache.snapshots and self._limits.async_scheduling:
            # Each may keep a second slot waiting: the one that its span reads.
            return min(spare, self._slots_beyond(len(self._queues.live)) // 2)
        if self._cache.snapshots and self._limits.stages > 1:
            taken = sum(span.num_drafts for step in self._in_flight for _, span in step)
            return min(spare, self._slots_beyond(self._queues.max_running) - taken)
        return spare

    def _slots_beyond(self, num_sequences: int) -> int:
        """Those that so many sequences do not need to run."""
        assert self._cache.snapshots is not None
        running = min(num_sequences, self._queues.max_running)
        return self._cache.snapshots.pool.num_pages - SLOTS_TO_RUN * running

"""Decides what each step computes.

A sequence has tokens known and tokens computed, and a step spends one budget on closing the gaps.
It goes through the sequences once, from the most urgent (by priority, then arrival) to the least:

- Every running sequence is sure of one token, so a long prompt never holds up a decode. The rest
  of the budget goes to whoever comes first, in chunks that `chunks.py` cuts.
- A sequence that lacks pages or a place preempts those after it, last first, and pauses if there
  are none. So the most urgent one always advances, and no span makes way for another.
- Once a sequence is left with a gap, no later one starts. So a prefix that several share is
  computed by the first of them, and the others find it in the cache. A recurrent state is there
  only in the next step, so whoever needs it waits for that, and lets later ones go by.
- Drafts get only what is left over (`drafts.py`).

Several steps may be in flight. A runner takes them in order, so what has been submitted counts as
computed. A sequence that awaits its next token sits out, unless scheduling is async: then its span
holds that token's place. Where the token decides more, such as a grammar's mask or how many drafts
were right, the span is settled once it is known, between the two halves of an `Overlapping` step.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby, islice, starmap
from operator import attrgetter
from typing import TYPE_CHECKING

from stoker.contracts.batch import Batch, Sample
from stoker.contracts.cache import FULL, PAGE_TOKENS, CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.chunks import Budget, Chunker
from stoker.engine.drafts import Drafts
from stoker.engine.messages import EngineStats, FinishReason, Report, Request, Update
from stoker.engine.pacing import Pacer
from stoker.engine.queues import Queues
from stoker.engine.searches import Searches
from stoker.engine.sequence import ScheduledBatch, SequenceState
from stoker.engine.spec_decode.speculator import Speculator

if TYPE_CHECKING:
    from stoker.engine.cache.disk import BlockStore


class Scheduler:
    """Turns the live requests into batches, and the batches' samples into updates.

    Submit what `schedule` gives before any other call, and `complete` the steps in that order.
    """

    def __init__(
        self,
        cache: CacheLayout,
        limits: StepLimits,
        *,
        prefix_caching: bool,
        by_priority: bool,
        speculator: Speculator | None = None,
        pacer: Pacer | None = None,
        store: BlockStore | None = None,
    ) -> None:
        self._cache = CacheCoordinator(
            cache, limits.max_tokens, prefix_caching=prefix_caching, store=store
        )
        self.disk = self._cache.disk
        self._limits = limits
        self._by_priority = by_priority
        self._pacer = pacer
        self._arrivals = count()
        self._totals = EngineStats()
        drafter = speculator.drafter if speculator else None
        self._queues = Queues(self._cache, limits, self._totals, drafter)
        # Then a commit would have nothing to give back.
        self._only_grows = not (speculator or cache.num_slots) and {*cache.groups} == {FULL}
        self._unsettled: ScheduledBatch = []  # of the newest step
        self._in_flight: deque[ScheduledBatch] = deque()
        self._step: ScheduledBatch = []  # the newest, until its tokens count as computed
        self._updates: list[Update] = []
        self.chunker = Chunker(pacer, self._queues.running)
        self._searches = Searches(self._queues, self._cache)
        self._drafts = speculator and Drafts(
            speculator, self._cache, limits, self._totals, self._queues, self._in_flight
        )

    @property
    def has_work(self) -> bool:
        return bool(self._queues.live or self._in_flight)

    @property
    def num_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_room(self) -> bool:
        """Whether another step may be scheduled before one is completed."""
        return len(self._in_flight) < self._limits.stages + self._limits.async_scheduling

    @property
    def is_unsettled(self) -> bool:
        """Whether the newest step cannot be sampled until the one before has been completed."""
        return bool(self._unsettled)

    @property
    def has_updates(self) -> bool:
        return bool(self._updates)

    def add(self, requests: Iterable[Request]) -> None:
        for (_, beams), group in groupby(requests, attrgetter("parent_id", "beams")):
            keyed = [(x, (x.priority * self._by_priority, next(self._arrivals))) for x in group]
            if beams:
                self._updates += self._searches.add(keyed, beams)
            else:
                self._updates += filter(None, starmap(self._queues.add, keyed))

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if sequence := self._queues.live.get(request_id):
                self._updates.append(sequence.cut_short("abort"))
                self._queues.retire(sequence)

    def fail(self, sequence: SequenceState, error: str) -> None:
        self._updates.append(sequence.cut_short("error", error))
        self._queues.retire(sequence)

    def abort_all(self) -> None:
        self.abort(list(self._queues.live))

    def reset_prefix_cache(self) -> None:
        self._cache.reset_prefix_cache()

    def drop_cache(self) -> None:
        """Rely on no page's or slot's contents. Nothing may be in flight."""
        while self._queues.running:
            self._queues.preempt()
        self.reset_prefix_cache()

    def schedule(self) -> Batch:
        """The next step. It is empty only if all work waits, for a step in flight or the disk."""
        is_behind = self._limits.async_scheduling and bool(self._in_flight)
        if is_behind and self._drafts and self._drafts.hold_needed_slots():
            return ()
        pending = self._samples_in_flight() if is_behind else {}
        self._count_as_computed()
        rows_left = self._close_gaps(pending)
        self._queues.recall()
        self._cache.allocate_snapshots()
        batch = [span for _, span in self._step]
        if self._step:
            self._in_flight.append(self._step)
            if self._drafts:
                self._drafts.add(rows_left)
            if self._pacer:
                self._pacer.step_began(batch)
        for sequence, span in self._step:
            sequence.num_awaited += span.end - span.first_output
            is_guess = sequence.needs_each_token or span.num_drafts or span.num_unsure
            if is_guess and span.pending is not None:
                sequence.reach = span.end
                if span.num_unsure and span.state_writes:
                    sequence.part_slots(span)
                self._unsettled.append((sequence, span))
        return batch

    def has_ended(self, number: int) -> bool:
        """Whether the sequence of this span, in the newest step, has ended since."""
        return not self._in_flight[-1][number][0].is_live

    def withdraw(self, errors: Mapping[int, str | None]) -> None:
        """Take some spans, by their numbers, out of the only step in flight: they were not run.

        A sequence with an error ends with it, and one with none is computed again.
        """
        [step] = self._in_flight
        for number in sorted(errors, reverse=True):
            sequence, span = step.pop(number)
            self._cache.unpublish(sequence, span.start)
            if not sequence.is_live:
                continue
            sequence.take_back(span)
            if error := errors[number]:
                self.fail(sequence, error)
            else:
                self._queues.preempt(sequence)

    def complete(self, samples: Sequence[Sample]) -> None:
        """Take in the results of the oldest step in flight."""
        step = self._in_flight.popleft()
        if self._pacer:
            self._pacer.step_done()
        if self._drafts:
            self._drafts.step_done(step)
        wanted = sum([span.end - span.first_output for _, span in step])
        if len(samples) != wanted:
            raise RuntimeError(f"The runner gave {len(samples)} samples for {wanted} outputs.")
        if step is self._step:
            self._count_as_computed()
        taken = num_tokens = 0
        for sequence, span in step:
            first, taken = taken, taken + span.end - span.first_output
            if not sequence.is_live:  # it ended while this step was in flight
                continue
            if taken - first == 1 and (update := sequence.accept_plain(samples[first])):
                self._updates.append(update)
                num_tokens += 1
                continue
            num_tokens += max(0, min(span.end, sequence.num_prompt_tokens) - span.start)
            update = sequence.accept(samples[first:taken])
            if span.num_drafts and self._drafts:
                self._drafts.commit(sequence, span)
            if update:
                self._updates.append(update)
                num_tokens += len(update.token_ids)
                if update.finish_reason:
                    if sequence.is_poisoned:  # there is no telling in which page that began
                        self._cache.unpublish(sequence)
                    self._queues.retire(sequence)
        self._totals.count_step(num_tokens)
        if self._unsettled:
            self._settle()
        self._searches.follow(self._updates)

    def report(self) -> Report:
        """The updates since the last report."""
        self._searches.follow(self._updates)
        updates, self._updates = self._updates, []
        pages = self._cache.pages
        stats = replace(
            self._totals,
            num_running=len(self._queues.running),
            num_waiting=len(self._queues.waiting.members),
            kv_cache_usage=(pages.num_pages - pages.num_free) / max(1, pages.num_pages),
        )
        if snapshots := self._cache.snapshots:
            stats.num_snapshots = snapshots.pool.num_snapshots
            stats.snapshot_misses = snapshots.num_missed_tokens
        if self.disk:
            stats.num_restored_tokens = self.disk.num_restored_tokens
        return Report(updates, stats)

    def last_report(self, reason: FinishReason, error: str | None) -> Report:
        """End every request. This relies on no other state, as a step may have failed half way."""
        ends = [sequence.cut_short(reason, error) for sequence in self._queues.live.values()]
        return Report(self._searches.cut_short(self._updates + ends, reason, error), self._totals)

    def _settle(self) -> None:
        """The other pending spans stay as they are, unless their sequences have ended."""
        unsettled, self._unsettled = self._unsettled, []
        if self._drafts:
            self._drafts.collect()
        for sequence, span in unsettled:
            if sequence.is_live:
                sequence.settle(span)
        for sequence, span in self._step:
            if not sequence.is_live:
                span.first_output = span.end

    def _count_as_computed(self) -> None:
        step, self._step = self._step, []
        for sequence, span in step:
            if sequence.is_live and not span.num_drafts:
                if span.pending is not None and not span.end % PAGE_TOKENS:  # its token is known
                    self._cache.publish(sequence, span.end)
                if self._only_grows:
                    sequence.num_computed = span.end
                else:
                    self._cache.commit(sequence, span.end)

    def _samples_in_flight(self) -> dict[SequenceState, int]:
        """The sequences that may go on after their awaited sample, with its number."""
        pending, taken = {}, 0
        for sequence, span in self._in_flight[-1]:
            taken += span.end - span.first_output
            if span.end == len(sequence.tokens) < sequence.max_length - 1 and sequence.is_live:
                pending[sequence] = taken - 1
        return pending

    def _go_on(self, pending: Mapping[SequenceState, int]) -> int:
        """A shortcut, for the first running sequences that only decode on. Returns how many."""
        running, first = self._queues.running, self._queues.waiting.first
        step, allocate, count = self._step, self._cache.allocate, len(running)
        if first:
            count = bisect_left(running, first.priority_key, key=attrgetter("priority_key"))
        for sequence in running[: min(count, self._limits.max_outputs)]:
            sample = pending.get(sequence)
            if sample is None or not allocate(sequence, len(sequence.tokens) + 1):
                break
            step.append((sequence, sequence.pending_span(sample)))
        return len(step)

    def _close_gaps(self, pending: dict[SequenceState, int]) -> int:
        """Give the step its spans. Returns how many rows with an output it still has room for."""
        running, waiting = self._queues.running, self._queues.waiting
        cache, limits = self._cache, self._limits
        index = self._go_on(pending)
        budget = Budget(limits.max_tokens - index, limits.max_outputs - index)
        decodes_left = -(-len(running) // limits.stages)  # so that every stage has work
        may_start = True
        while rows_left := budget.tokens if budget.tokens < budget.outputs else budget.outputs:
            next_up = waiting.first if may_start else None
            if next_up and (
                index == len(running) or next_up.priority_key < running[index].priority_key
            ):
                if cache.awaits_snapshot(next_up) or cache.awaits_disk(next_up):
                    may_start = self._queues.set_aside(next_up)
                    continue
                may_start = self._queues.start(next_up, index, rows_left)
            if index == len(running):
                break

            sequence = running[index]
            index += 1
            if (sample := pending.get(sequence)) is not None:
                end = len(sequence.tokens) + 1
            elif sequence.is_blocked:
                continue
            elif sequence.is_decoding:
                if limits.stages > 1 and (decodes_left := decodes_left - 1) < 0:
                    continue
                end = sequence.num_tokens
            else:
                if sequence.num_computed < sequence.next_output:
                    cache.skip_cached(sequence)
                end = self.chunker.end_of_chunk(sequence, budget, reserved=len(running) - index)
                may_start = may_start and end >= sequence.num_tokens
                if end == sequence.num_computed:
                    continue
                if cache.snapshots:
                    soon = islice(waiting.members.values(), self._queues.max_running)
                    cache.plan_snapshots(sequence, end, soon)
            while not cache.allocate(sequence, end):
                if index == len(running):
                    return 0
                self._queues.preempt()

            if sample is not None:
                span = sequence.pending_span(sample)
            else:
                cache.publish(sequence, end)
                span = sequence.span(end)
            self._step.append((sequence, span))
            budget.tokens -= end - span.start
            budget.outputs -= end - span.first_output
        return rows_left

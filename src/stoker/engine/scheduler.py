"""Decides what each step computes.

A sequence has tokens known and tokens computed, and a step spends one budget on closing the gaps.
It goes through the sequences once, from the most urgent (by priority, then arrival) to the least:

- Every running sequence is sure of one token, so a long prompt never holds up a decode. The rest
  of the budget goes to whoever comes first. While some are decoding, prompts also share a budget of
  time, which `pacing.py` sets, so that those get their tokens at a steady pace.
- A sequence that lacks pages or a place preempts those after it, last first, and pauses if there
  are none. So the most urgent one always advances, and no span makes way for another.
- Once a sequence is left with a gap, no later one starts. So a prefix that several share is
  computed by the first of them, and the others find it in the cache. A recurrent state is there
  only in the next step, so whoever needs it waits for that, and lets later ones go by.
- A bidirectional range is never cut, and an encoder's work is paid from the same budget. A sequence
  waits before an item that costs more, and its share goes to the encoder, in a turn after the step.
- Drafts get only the rows, the pages and the slots that are left over.

Several steps may be in flight. A runner takes them in order, so what has been submitted counts as
computed. A sequence that awaits its next token sits out, unless scheduling is async: then its span
holds that token's place. Where the token decides more, such as a grammar's mask or how many drafts
were right, the span is settled once it is known, between the two halves of an `Overlapping` step.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, islice
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from stoker.contracts.batch import Batch, MultimodalItem, Sample, Span
from stoker.contracts.cache import FULL, PAGE_TOKENS, SLOTS_TO_RUN, CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.engine.beams import BeamSearch
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.messages import EngineStats, FinishReason, Report, Request, Update, request_error
from stoker.engine.pacing import Pacer
from stoker.engine.queues import Queues
from stoker.engine.sequence import PriorityKey, SequenceState
from stoker.engine.spec_decode.speculator import Speculator

if TYPE_CHECKING:
    from stoker.engine.cache.disk import BlockStore

ScheduledBatch = list[tuple[SequenceState, Span]]

# The pacer learns nothing from a tower, and knows nothing of moving its pixels and its rows.
_MEDIA_MARGIN = 2


@dataclass(slots=True)
class _Budget:
    """What is left of a step."""

    tokens: int
    outputs: int
    seconds: float | None = None  # for prompts; reckoned when the first one asks


class EncoderTurn(NamedTuple):
    """Some of the work on an item that a sequence is waiting for."""

    sequence: SequenceState
    item: MultimodalItem
    tokens: int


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
        self._speculator, self._pacer = speculator, pacer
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
        self._turn: EncoderTurn | None = None
        # By request id. Each round of a search keeps the place in the queue that it first had.
        self._searches: dict[int, tuple[BeamSearch, PriorityKey]] = {}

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
    def is_encoding(self) -> bool:
        """Whether the encoder has a turn before the next step. The last may then be empty."""
        return self._turn is not None

    @property
    def has_updates(self) -> bool:
        return bool(self._updates)

    def add(self, requests: Iterable[Request]) -> None:
        for (_, beams), group in groupby(requests, attrgetter("parent_id", "beams")):
            samples = list(group)
            search = beams and BeamSearch(samples, beams)
            for request in samples:
                key = (request.priority if self._by_priority else 0, next(self._arrivals))
                if search:
                    self._searches[request.id] = search, key
                else:
                    self._queue(request, key)
            if search:
                self._queue_round(search)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if sequence := self._queues.live.get(request_id):
                self._updates.append(sequence.cut_short("abort"))
                self._queues.retire(sequence)

    def fail(self, sequence: SequenceState, error: str) -> None:
        self._updates.append(sequence.cut_short("error", error))
        self._queues.retire(sequence)

    def take_encoding(self) -> EncoderTurn:
        """The encoder's turn. It is shortened for streams that have begun in the last step."""
        assert self._turn is not None
        turn, self._turn = self._turn, None
        in_time = self._rows_in_time(_Budget(0, 0), self._row_seconds(turn.sequence))
        return turn._replace(tokens=max(1, int(min(turn.tokens, in_time))))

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
        if is_behind and self._drafts_hold_needed_slots():
            return ()
        pending = self._samples_in_flight() if is_behind else {}
        self._count_as_computed()
        rows_left = self._close_gaps(pending)
        self._queues.recall()
        self._cache.allocate_snapshots()
        batch = [span for _, span in self._step]
        if self._step:
            if self._speculator:
                self._add_drafts(self._speculator, rows_left)
            self._in_flight.append(self._step)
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
        if self._speculator:
            is_decode = all(span.start == span.first_output for _, span in step)
            num_rows = sum(span.end - span.start for _, span in step)
            num_decodes = len(step) if is_decode else 0
            self._speculator.step_done(num_decodes, num_rows, queues=self._limits.async_scheduling)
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
            if span.num_drafts:
                self._settle_drafts(sequence, span)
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
        self._follow_searches()

    def report(self) -> Report:
        """The updates since the last report."""
        self._follow_searches()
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
        updates = [each for each in self._updates + ends if each.id not in self._searches]
        updates += [Update(each, [], finish_reason=reason, error=error) for each in self._searches]
        return Report(updates, self._totals)

    def _queue(self, request: Request, key: PriorityKey, began: float | None = None) -> None:
        try:
            sequence = SequenceState(request, key, self._cache.num_groups)
        except BaseException as fault:
            error = request_error("its start", fault)
            self._updates.append(Update(request.id, [], finish_reason="error", error=error))
            return
        sequence.scheduled_at = began
        if update := sequence.accept(()):  # there is nothing to score and nothing to sample
            self._updates.append(update)
        else:
            self._queues.add(sequence)

    def _queue_round(self, search: BeamSearch) -> None:
        """After the first, probes count as resumed, and so not as hits of the prefix cache."""
        began = search.opening.scheduled_at if search.opening else None
        for probe in search.probes():
            self._queue(probe, self._searches[probe.id][1], began)
            if not (sequence := self._queues.live.get(probe.id)):
                continue
            if search.opening:
                sequence.page_digests = search.prompt_digests[: search.num_prompt_pages]
                sequence.num_trunk_pages = len(sequence.page_digests)
            else:
                search.prompt_digests = sequence.page_digests

    def _follow_searches(self) -> None:
        """Give the probes' updates to their searches, which go on or end."""
        if not (searches := self._searches):
            return
        probed = [each for each in self._updates if each.id in searches]
        self._updates = [each for each in self._updates if each.id not in searches]
        for update in probed:
            search, _ = searches[update.id]
            if (results := search.take(update)) == []:
                self._queue_round(search)
            for result in results or ():
                del searches[result.id]
                self._updates.append(result)
            if results:
                self._cache.drop_idle_trunks()

    def _settle(self) -> None:
        """The other pending spans stay as they are, unless their sequences have ended."""
        unsettled, self._unsettled = self._unsettled, []
        for sequence, drafts in self._speculator.collect().items() if self._speculator else ():
            sequence.guesses = drafts
        for sequence, span in unsettled:
            if sequence.is_live:
                sequence.settle(span)
        for sequence, span in self._step:
            if not sequence.is_live:
                span.first_output = span.end

    def _drafts_hold_needed_slots(self) -> bool:
        """Whether to wait for the step in flight, as more have come than it left slots for."""
        if not (self._speculator and self._cache.snapshots):
            return False
        held = sum(len(each.state_writes) for each, span in self._in_flight[-1] if span.num_drafts)
        return held > self._slots_beyond(len(self._queues.live))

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
        budget = _Budget(limits.max_tokens - index, limits.max_outputs - index)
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
                end = self._end_of_chunk(sequence, budget, reserved=len(running) - index)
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

    def _end_of_chunk(self, sequence: SequenceState, budget: _Budget, reserved: int) -> int:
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
            for_encoder = 0 if self._turn else share  # it works on one item at a time
            end, encoding = _fit_media(sequence, end, share=for_encoder, furthest=furthest)
            awaited = sequence.media_within(start, start + 1) if end == start else ()
            if for_encoder and awaited and awaited[0].cost:
                self._turn, encoding = EncoderTurn(sequence, awaited[0], share), share
            budget.tokens -= min(encoding, max(0, share - (end - start)))
        if budget.seconds is not None:
            budget.seconds -= (end - start + encoding) * row_seconds
        return end

    def _row_seconds(self, sequence: SequenceState) -> float:
        """What the next row of a prompt counts for in a step's time. 0 if that is not known."""
        start, media = sequence.num_computed, sequence.request.media
        margin = _MEDIA_MARGIN if media and start < media[-1].end else 1
        return margin * self._pacer.row_seconds(start) if self._pacer else 0.0

    def _rows_in_time(self, budget: _Budget, row_seconds: float) -> float:
        """How many rows of this cost the step still has time for."""
        if not (self._pacer and row_seconds):
            return inf
        if budget.seconds is None:
            decodes = [each.num_tokens for each in self._queues.running if each.is_decoding]
            budget.seconds = self._pacer.seconds_for_prompts(decodes) if decodes else inf
        return budget.seconds / row_seconds

    def _add_drafts(self, speculator: Speculator, rows_left: int) -> None:
        decodes = {each: span for each, span in self._step if each.is_decoding and each.may_draft}
        num_rows = sum(span.end - span.start for _, span in self._step)
        cache = self._cache

        def make_room(sequence: SequenceState, count: int) -> int:
            """Pages come before the drafts do, as a draft head writes to them."""
            end = decodes[sequence].end
            count = min(count, cache.room_after(sequence, end))
            cache.allocate_pages(sequence, end + count)
            return count

        rows_left = min(rows_left, self._slots_for_drafts())
        proposed = speculator.propose(list(decodes), num_rows, rows_left, make_room)
        for sequence, drafts in proposed.items():
            span = decodes[sequence]
            (sequence.add_drafts if span.pending is None else sequence.guess)(span, drafts)
            cache.allocate(sequence, span.end)

    def _slots_for_drafts(self) -> int:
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

    def _settle_drafts(self, sequence: SequenceState, span: Span) -> None:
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

"""The running and waiting queues: admission, preemption and leaving."""

from __future__ import annotations

import time
from bisect import bisect_left
from heapq import heapify, heappop, heappush
from operator import attrgetter

from stoker.contracts.runner import StepLimits
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.messages import EngineStats, Request, Update, request_error
from stoker.engine.sequence import PriorityKey, SequenceState
from stoker.engine.spec_decode.speculator import Drafter

_priority_key = attrgetter("priority_key")


class WaitingQueue:
    """Sequences by priority key. Joining and leaving take logarithmic time, however long it is."""

    def __init__(self) -> None:
        self.members: dict[PriorityKey, SequenceState] = {}
        self.first: SequenceState | None = None
        self._heap: list[PriorityKey] = []  # may still have those that left from behind the first

    def add(self, sequence: SequenceState) -> None:
        self.members[sequence.priority_key] = sequence
        heappush(self._heap, sequence.priority_key)
        self.first = self.members[self._heap[0]]

    def remove(self, sequence: SequenceState) -> None:
        del self.members[sequence.priority_key]
        if len(self._heap) > 2 * len(self.members):
            self._heap = list(self.members)
            heapify(self._heap)
        while self._heap and self._heap[0] not in self.members:
            heappop(self._heap)
        self.first = self.members[self._heap[0]] if self._heap else None


class Queues:
    """The live sequences. Each either runs or waits, and only those that run hold cache."""

    def __init__(
        self,
        cache: CacheCoordinator,
        limits: StepLimits,
        totals: EngineStats,
        drafter: Drafter | None,
    ) -> None:
        self.live: dict[int, SequenceState] = {}  # by request id
        self.running: list[SequenceState] = []  # in order of priority key
        self.waiting = WaitingQueue()
        self._cache, self._totals, self._drafter = cache, totals, drafter
        self.max_running = min(limits.max_sequences, limits.max_tokens, cache.max_sequences)
        self._aside: list[SequenceState] = []  # waiting too, but not for the step being scheduled
        self._max_adapters = limits.max_adapters
        # Who was last refused for want of pages, and how many were free. Asking again costs time
        # in proportion to its prompt, so that waits until something has changed in its favour.
        self._refused: tuple[SequenceState, int] | None = None

    def add(self, request: Request, key: PriorityKey) -> Update | None:
        """Let a request wait its turn. One that ends at once has its last update instead."""
        try:
            sequence = SequenceState(request, key, self._cache.num_groups)
        except BaseException as fault:
            error = request_error("its start", fault)
            return Update(request.id, [], finish_reason="error", error=error)
        if update := sequence.accept(()):  # there is nothing to score and nothing to sample
            return update
        self.live[request.id] = sequence
        self.waiting.add(sequence)
        return None

    def start(self, sequence: SequenceState, index: int, rows_left: int) -> bool:
        """Make the first waiting sequence `running[index]`, if room can be found for it."""
        running = self.running
        if sequence.num_awaited:  # preempted, with its last span still in flight
            return False
        if len(running) == self.max_running:
            if index == len(running):
                return False
        elif rows_left <= len(running) - index or not self._has_place:
            return False
        if not (self._has_adapter_slot(sequence) and self._free_pages_for(sequence, index)):
            return False

        self.waiting.remove(sequence)
        if len(running) == self.max_running:
            self.preempt()
        running.insert(index, sequence)
        if sequence.scheduled_at is None:
            sequence.scheduled_at = time.monotonic()
            if (tiles := sequence.request.media) and not sequence.request.inputs:
                self._totals.mm_cache_queries += len(tiles)
                self._totals.mm_cache_hits += sum(not each.cost for each in tiles)
            if self._cache.prefix_caching:
                self._cache.skip_cached(sequence)
                sequence.num_cached_tokens = sequence.num_computed
                self._totals.prefix_cache_queries += sequence.num_prompt_tokens
                self._totals.prefix_cache_hits += sequence.num_cached_tokens
        return True

    def set_aside(self, sequence: SequenceState) -> bool:
        """Keep a place for the first waiting sequence, if there is one, and let others go by."""
        if not self._has_place:
            return False
        self.waiting.remove(sequence)
        self._aside.append(sequence)
        return True

    def recall(self) -> None:
        """Those that were set aside wait in their turn again."""
        self._totals.num_deferred = len(self._aside)
        while self._aside:
            self.waiting.add(self._aside.pop())

    def preempt(self, sequence: SequenceState | None = None) -> None:
        """Send a running sequence back to wait: by default, the least urgent."""
        sequence = sequence or self.running[-1]
        self._stop_running(sequence)
        self.waiting.add(sequence)
        sequence.num_preemptions += 1
        self._totals.num_preemptions += 1

    def retire(self, sequence: SequenceState) -> None:
        del self.live[sequence.request.id]
        sequence.is_live = False
        if sequence.priority_key in self.waiting.members:
            self.waiting.remove(sequence)
            self._refused = None
            if self._cache.disk:
                self._cache.disk.leave(sequence)
        else:
            self._stop_running(sequence)

    @property
    def _has_place(self) -> bool:
        return len(self.running) + len(self._aside) < self.max_running

    def _stop_running(self, sequence: SequenceState) -> None:
        del self.running[bisect_left(self.running, sequence.priority_key, key=_priority_key)]
        self._cache.free(sequence)
        if self._drafter:
            self._drafter.forget(sequence)
        self._refused = None

    def _has_adapter_slot(self, sequence: SequenceState) -> bool:
        if (adapter := sequence.request.adapter) is None:
            return True
        in_use = {each.request.adapter.key for each in self.running if each.request.adapter}
        return adapter.key in in_use or len(in_use) < self._max_adapters

    def _free_pages_for(self, sequence: SequenceState, index: int) -> bool:
        """See to it that a waiting sequence fits, at the cost of `running[index:]` if need be.

        It fits if all its known tokens do, with a page to spare in each group for each running
        sequence. To start on less would only have it preempted again a few steps later.
        """
        running, cache, refused = self.running, self._cache, self._refused
        if refused and refused[0] is sequence and cache.pages.num_free <= refused[1]:
            return False

        def shortfall() -> int:
            spare = cache.num_groups * len(running)
            while True:
                lacking = cache.needed_to_start(sequence) + spare - cache.pages.num_free
                if lacking <= 0 or not cache.drop_idle_trunks():
                    return lacking

        lacking = shortfall()
        # No work is thrown away if even all of it would not be enough.
        obtainable = (cache.num_held(other) + cache.num_groups for other in running[index:])
        if 0 < lacking <= sum(obtainable):
            while lacking > 0 and index < len(running):
                self.preempt()
                lacking = shortfall()
        self._refused = (sequence, cache.pages.num_free) if lacking > 0 else None
        return lacking <= 0

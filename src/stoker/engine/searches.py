"""Runs beam searches in the scheduler's queues, a round of probes at a time."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.engine.beams import BeamSearch
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.messages import Beams, FinishReason, Request, Update
from stoker.engine.queues import Queues
from stoker.engine.sequence import PriorityKey


class Searches:
    """The searches under way. A probe has a request's id, but its update is for the search."""

    def __init__(self, queues: Queues, cache: CacheCoordinator) -> None:
        self._queues, self._cache = queues, cache
        # By request id. Each round of a search keeps the place in the queue that it first had.
        self._live: dict[int, tuple[BeamSearch, PriorityKey]] = {}

    def add(self, keyed: Sequence[tuple[Request, PriorityKey]], beams: Beams) -> list[Update]:
        """Begin the search of one prompt's requests. Returns what `Queues.add` has to report."""
        search = BeamSearch([request for request, _ in keyed], beams)
        self._live |= {request.id: (search, key) for request, key in keyed}
        return self._queue_round(search)

    def follow(self, updates: list[Update]) -> None:
        """Take the probes' updates out of the list, and add the results of searches that end."""
        if not (live := self._live):
            return
        probed = [each for each in updates if each.id in live]
        updates[:] = [each for each in updates if each.id not in live]
        for update in probed:
            search, _ = live[update.id]
            if results := search.take(update):
                updates += results
                for result in results:
                    del live[result.id]
                self._cache.drop_idle_trunks()
            elif results is not None:
                updates += self._queue_round(search)

    def cut_short(
        self, updates: list[Update], reason: FinishReason, error: str | None
    ) -> list[Update]:
        """The updates without those of probes, and with an end for every search."""
        others = [each for each in updates if each.id not in self._live]
        return others + [Update(each, [], finish_reason=reason, error=error) for each in self._live]

    def _queue_round(self, search: BeamSearch) -> list[Update]:
        ended = []
        for probe in search.probes():
            if update := self._queues.add(probe, self._live[probe.id][1]):
                ended.append(update)
                continue
            sequence = self._queues.live[probe.id]
            if search.opening:  # so it counts as resumed, and not as a hit of the prefix cache
                sequence.scheduled_at = search.opening.scheduled_at
                sequence.page_digests = search.prompt_digests[: search.num_prompt_pages]
                sequence.num_trunk_pages = len(sequence.page_digests)
            else:
                search.prompt_digests = sequence.page_digests
        return ended

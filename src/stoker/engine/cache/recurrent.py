"""The manager of recurrent state."""

from __future__ import annotations

from stoker.contracts.cache import NO_SLOT, PAGE_TOKENS
from stoker.engine.cache.pool import PagePool
from stoker.engine.sequence import SequenceState

_GROUP = 0  # a slot holds all the recurrent layers


class RecurrentManager:
    """The state slots, in a pool of their own. They take no pages.

    A span reads one slot and writes another, so a step that fails can be run again, and a written
    slot never changes. That makes any slot a snapshot: if its span ends where a page does, it is
    published under that page's digest. Only later steps can read it, so that waits for `commit`.
    """

    def __init__(self, num_slots: int) -> None:
        self.pool, self.groups = PagePool(num_slots), [_GROUP]

    def needed(self, sequence: SequenceState, end: int) -> int:
        return 0

    def needed_to_start(self, sequence: SequenceState, num_hit: int) -> int:
        return 0

    def allocate(self, sequence: SequenceState, end: int) -> None:
        read, written = sequence.state_slots
        if written == NO_SLOT:
            sequence.state_slots = read, self.pool.allocate()

    def publish(self, sequence: SequenceState, pages: range) -> None:
        """Too early for a state."""

    def commit(self, sequence: SequenceState, end: int) -> None:
        read, written = sequence.state_slots
        self._release(read)
        sequence.state_slots = written, NO_SLOT
        num_pages, rest = divmod(end, PAGE_TOKENS)
        if not rest and num_pages <= len(sequence.page_digests):  # none if it shares nothing
            self.pool.publish(written, (_GROUP, sequence.page_digests[num_pages - 1]))

    def longest_hit(self, sequence: SequenceState, num_own: int, limit: int) -> int:
        while limit > num_own and not self.pool.has((_GROUP, sequence.page_digests[limit - 1])):
            limit -= 1
        return limit

    def resume(self, sequence: SequenceState, num_own: int, num_hit: int) -> None:
        self.free(sequence)
        snapshot = self.pool.share((_GROUP, sequence.page_digests[num_hit - 1]))
        sequence.state_slots = snapshot, NO_SLOT

    def free(self, sequence: SequenceState) -> None:
        for slot in sequence.state_slots:
            self._release(slot)
        sequence.state_slots = NO_SLOT, NO_SLOT

    def _release(self, slot: int) -> None:
        if slot != NO_SLOT:
            self.pool.release(slot)

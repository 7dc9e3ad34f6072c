"""The manager of recurrent state."""

from __future__ import annotations

from stoker.contracts.cache import NO_SLOT, PAGE_TOKENS
from stoker.engine.cache.pool import PagePool
from stoker.engine.cache.snapshots import GROUP, Snapshots, key_at
from stoker.engine.sequence import SequenceState


class RecurrentManager:
    """The state slots, in a pool of their own. They take no pages.

    A span reads one slot and writes others: for its end, for each draft token and for snapshots.
    So a step that fails can be run again, and a slot never changes while anyone holds it. Only
    later steps can read what a span writes, so snapshots are published on `commit`.
    """

    def __init__(self, snapshots: Snapshots) -> None:
        self.pool: PagePool = snapshots.pool
        self.groups = [GROUP]
        self._snapshots = snapshots

    def needed(self, sequence: SequenceState, end: int) -> int:
        return 0

    def needed_to_start(self, sequence: SequenceState, num_hit: int) -> int:
        return 0

    def allocate(self, sequence: SequenceState, end: int) -> None:
        """A later `end` is for drafts, any of which may be the last that is accepted."""
        writes = sequence.state_writes
        for position in range(writes[-1][0] + 1 if writes else end, end + 1):
            self._snapshots.pool.make_free(1)
            writes.append((position, self.pool.allocate()))

    def publish(self, sequence: SequenceState, pages: range) -> None:
        """Too early for a state."""

    def commit(self, sequence: SequenceState, end: int) -> None:
        state = NO_SLOT
        for position, slot in sequence.state_writes:
            if position <= end and not position % PAGE_TOKENS:
                self._snapshots.publish(sequence, position // PAGE_TOKENS, slot)
            if position == end:
                state = slot
        self._move(sequence, state)

    def longest_hit(self, sequence: SequenceState, num_own: int, limit: int) -> int:
        while limit > num_own and not self.pool.has(key_at(sequence, limit)):
            limit -= 1
        return limit

    def resume(self, sequence: SequenceState, num_own: int, num_hit: int) -> None:
        self._move(sequence, self.pool.share(key_at(sequence, num_hit)))

    def free(self, sequence: SequenceState) -> None:
        self._move(sequence, NO_SLOT)
        self._snapshots.end(sequence)

    def _move(self, sequence: SequenceState, state: int) -> None:
        """Give back its slots, but the one that it goes on from. A span keeps the old list."""
        if sequence.state_slot != NO_SLOT:
            self.pool.release(sequence.state_slot)
        for _, slot in sequence.state_writes:
            if slot != state:
                self.pool.release(slot)
        sequence.state_slot, sequence.state_writes = state, []

"""What the coordinator asks of the manager of one kind of state."""

from __future__ import annotations

from typing import Protocol

from stoker.engine.cache.pool import PagePool
from stoker.engine.sequence import SequenceState


class Manager(Protocol):
    """Keeps one kind of state for all sequences.

    A span goes through `needed` and `allocate` before it runs, and `commit` after. `end` is a
    position. Hits are counted in whole pages of tokens, and found by `sequence.page_digests`.
    """

    pool: PagePool
    groups: list[int]  # the first halves of its keys in the pool

    def needed(self, sequence: SequenceState, end: int) -> int:
        """How many free pages `allocate` would take."""

    def needed_to_start(self, sequence: SequenceState, num_hit: int) -> int:
        """The most free pages that it takes, from holding nothing, to compute all known tokens."""

    def allocate(self, sequence: SequenceState, end: int) -> None:
        """Make room to compute up to `end`. It may be called again for a later `end`."""

    def publish(self, sequence: SequenceState, pages: range) -> None:
        """Let others find what the sequence's newest span makes of these pages of tokens."""

    def commit(self, sequence: SequenceState, end: int) -> None:
        """The span has been run, and counts up to `end`. Give back what is not read again."""

    def longest_hit(self, sequence: SequenceState, num_own: int, limit: int) -> int:
        """`limit` if it could resume there. Otherwise a lower count to try, down to `num_own`."""

    def resume(self, sequence: SequenceState, num_own: int, num_hit: int) -> None:
        """Take what others have computed, in place of its own `num_own` pages and a part."""

    def free(self, sequence: SequenceState) -> None:
        """Give back all that it holds."""

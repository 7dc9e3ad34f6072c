"""The pages of a beam search's prompt, which are held once for all its beams and rounds.

Otherwise each beam would look up, hold and give back every page of the prompt in every round.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from stoker.contracts.cache import CacheSpec
from stoker.engine.cache.paged import FullManager
from stoker.engine.cache.pool import PagePool
from stoker.engine.sequence import SequenceState


@dataclass(eq=False)
class _Trunk:
    """The first pages of some sequences. The pool counts it as one holder, and them as none."""

    digest: bytes | None  # of its last page; None once no other may take it
    tables: list[array[int]]  # one for each group
    num_users: int = 0


class TrunkManager(FullManager):
    """Full attention, in which a sequence's first `num_trunk_pages` may be a trunk's.

    A trunk with no users awaits the next round, until `drop_idle`.
    """

    def __init__(
        self, spec: CacheSpec, groups: list[int], pool: PagePool, max_step_tokens: int
    ) -> None:
        super().__init__(spec, groups, pool, max_step_tokens)
        self._trunks: list[_Trunk] = []
        self._used: dict[SequenceState, _Trunk] = {}

    def longest_hit(self, sequence: SequenceState, num_own: int, limit: int) -> int:
        if not num_own and self._find(sequence, limit):
            num_own = sequence.num_trunk_pages
        return super().longest_hit(sequence, num_own, limit)

    def resume(self, sequence: SequenceState, num_own: int, num_hit: int) -> None:
        if not num_own and 0 < sequence.num_trunk_pages <= num_hit:
            self.free(sequence)
            trunk = self._used[sequence] = self._find(sequence, num_hit) or self._make(sequence)
            trunk.num_users += 1
            for group, table in zip(self.groups, trunk.tables, strict=True):
                sequence.page_tables[group].extend(table)
            num_own = sequence.num_trunk_pages
        super().resume(sequence, num_own, num_hit)

    def free(self, sequence: SequenceState) -> None:
        if trunk := self._used.pop(sequence, None):
            self._truncate(sequence, sequence.num_trunk_pages)
            for group in self.groups:
                del sequence.page_tables[group][:]
            trunk.num_users -= 1
        super().free(sequence)

    def drop_idle(self) -> bool:
        """Give back the pages of the trunks that have no users. Says whether there were any."""
        idle = [each for each in self._trunks if not each.num_users]
        for trunk in idle:
            self._trunks.remove(trunk)
            for pages in zip(*map(reversed, trunk.tables), strict=True):
                for page in pages:
                    self.pool.release(page)
        return bool(idle)

    def forget_trunks(self) -> None:
        """Let no trunk be found, as its pages may be out of date. Its users keep it."""
        for trunk in self._trunks:
            trunk.digest = None
        self.drop_idle()

    def _num_held(self, sequence: SequenceState, first: int, num_hit: int) -> int:
        if not self._find(sequence, num_hit):
            return super()._num_held(sequence, first, num_hit)
        count = sequence.num_trunk_pages
        return len(self.groups) * count + super()._num_held(sequence, count, num_hit)

    def _find(self, sequence: SequenceState, num_pages: int) -> _Trunk | None:
        """The sequence's trunk, if there is one and it lies within so many pages."""
        if not 0 < sequence.num_trunk_pages <= num_pages:
            return None
        digest = sequence.page_digests[sequence.num_trunk_pages - 1]
        return next((each for each in self._trunks if each.digest == digest), None)

    def _make(self, sequence: SequenceState) -> _Trunk:
        digests, share = sequence.page_digests[: sequence.num_trunk_pages], self.pool.share
        tables = [array("i", (share((group, each)) for each in digests)) for group in self.groups]
        self._trunks.append(trunk := _Trunk(digests[-1], tables))
        return trunk

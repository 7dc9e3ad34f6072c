"""The managers of paged KV: for full attention, and for sliding windows."""

from __future__ import annotations

from array import array

from stoker.contracts.cache import NO_PAGE, PAGE_TOKENS, CacheSpec, pages_for
from stoker.engine.cache.pool import PagePool
from stoker.engine.sequence import SequenceState


class FullManager:
    """The page tables of all the groups with one spec, which grow in step.

    In each, a sequence holds one unbroken run of pages, from the first that its next token reads
    to the end of the table. Entries before that run are `NO_PAGE`.

    A page is published as soon as the span that fills it is scheduled. The runner writes a layer's
    KV for the whole step before it reads any, so later spans of the same step may share the page.
    """

    def __init__(
        self, spec: CacheSpec, groups: list[int], pool: PagePool, max_step_tokens: int
    ) -> None:
        self.pool, self.groups = pool, groups
        self._spec, self._max_step_tokens = spec, max_step_tokens

    def needed(self, sequence: SequenceState, end: int) -> int:
        return len(self.groups) * (pages_for(end) - len(sequence.page_tables[self.groups[0]]))

    def needed_to_start(self, sequence: SequenceState, num_hit: int) -> int:
        first = self._spec.first_page_read(num_hit * PAGE_TOKENS)
        peak = min(
            pages_for(sequence.num_tokens) - first,
            self._spec.max_pages(sequence.num_tokens, self._max_step_tokens),
        )
        return len(self.groups) * peak - self._num_held(sequence, first, num_hit)

    def allocate(self, sequence: SequenceState, end: int) -> None:
        tables = sequence.page_tables
        if missing := pages_for(end) - len(tables[self.groups[0]]):
            for group in self.groups:
                tables[group].extend(self.pool.allocate() for _ in range(missing))

    def publish(self, sequence: SequenceState, pages: range) -> None:
        for group in self.groups:
            table = sequence.page_tables[group]
            for index in pages:
                self.pool.publish(table[index], (group, sequence.page_digests[index]))

    def commit(self, sequence: SequenceState, end: int) -> None:
        if (len(sequence.page_tables[self.groups[0]]) - 1) * PAGE_TOKENS >= end:
            # The pages of rejected drafts.
            self._truncate(sequence, pages_for(max(end, sequence.reach)))

    def longest_hit(self, sequence: SequenceState, num_own: int, limit: int) -> int:
        digests, has = sequence.page_digests, self.pool.has
        for index in range(max(num_own, self._spec.first_page_read(limit * PAGE_TOKENS)), limit):
            if not all(has((group, digests[index])) for group in self.groups):
                return index
        return limit

    def resume(self, sequence: SequenceState, num_own: int, num_hit: int) -> None:
        self._truncate(sequence, num_own)
        first = self._spec.first_page_read(num_hit * PAGE_TOKENS)
        for group in self.groups:
            table = sequence.page_tables[group]
            self._release_before(table, min(first, num_own))
            table.extend(array("i", [NO_PAGE]) * (first - num_own))
            digests = sequence.page_digests[len(table) : num_hit]
            table.extend(self.pool.share((group, digest)) for digest in digests)

    def free(self, sequence: SequenceState) -> None:
        self._truncate(sequence, 0)

    def _num_held(self, sequence: SequenceState, first: int, num_hit: int) -> int:
        """How many pages of a hit, from `first` on, someone holds already."""
        hits = sequence.page_digests[first:num_hit]
        return sum(self.pool.is_held((group, digest)) for group in self.groups for digest in hits)

    def _truncate(self, sequence: SequenceState, num_pages: int) -> None:
        """Last page first, to be evicted first: a cached page is of no use without those before."""
        tables = sequence.page_tables
        while len(table := tables[self.groups[0]]) > num_pages and table[-1] != NO_PAGE:
            for group in self.groups:
                self.pool.release(tables[group].pop())
        for group in self.groups:
            del tables[group][num_pages:]

    def _release_before(self, table: array[int], index: int) -> None:
        while index > 0 and table[index - 1] != NO_PAGE:
            index -= 1
            self.pool.release(table[index])
            table[index] = NO_PAGE


class WindowManager(FullManager):
    """The page tables of sliding windows. It frees the pages that have left the window."""

    def commit(self, sequence: SequenceState, end: int) -> None:
        super().commit(sequence, end)
        first = self._spec.first_page_read(end)
        for group in self.groups:
            self._release_before(sequence.page_tables[group], first)

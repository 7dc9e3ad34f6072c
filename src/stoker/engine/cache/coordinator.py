"""The cache as the scheduler sees it: all kinds of state as one, and the prefix cache over them."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING

from stoker.contracts.cache import FULL, NO_PAGE, PAGE_TOKENS, SLOTS_TO_RUN, CacheLayout
from stoker.engine.cache.manager import Manager
from stoker.engine.cache.paged import WindowManager
from stoker.engine.cache.pool import PagePool
from stoker.engine.cache.recurrent import RecurrentManager
from stoker.engine.cache.snapshots import Snapshots, key_at
from stoker.engine.cache.trunks import TrunkManager
from stoker.engine.messages import Request
from stoker.engine.sequence import SequenceState

if TYPE_CHECKING:
    from stoker.engine.cache.disk import BlockStore, DiskCache

_PAGED_MANAGERS = {"full": TrunkManager, "window": WindowManager}


class CacheCoordinator:
    """Asks a manager for each kind of state, so that a span gets room in all of them or in none.

    A span goes through `allocate`, `publish` and `commit`. If its tokens are known, it is published
    before it runs, and must then be run or else unpublished. One with drafts, or with a token that
    is still being sampled, is published only once its tokens are certain.

    With recurrent layers, a prompt's span also goes through `plan_snapshots`, and each step through
    `allocate_snapshots` once it has all its spans, and before it gets any drafts.
    """

    def __init__(
        self,
        layout: CacheLayout,
        max_step_tokens: int,
        *,
        prefix_caching: bool,
        store: BlockStore | None = None,
    ) -> None:
        self._layout, self._max_step_tokens = layout, max_step_tokens
        self.pages = PagePool(layout.num_pages)
        self.prefix_caching = prefix_caching
        self.num_groups = len(layout.groups)
        self.managers: list[Manager] = []
        for spec in sorted(set(layout.groups), key=lambda spec: spec.window):
            groups = [group for group, each in enumerate(layout.groups) if each == spec]
            manager = _PAGED_MANAGERS[spec.kind](spec, groups, self.pages, max_step_tokens)
            self.managers.append(manager)
        self._paged = self.managers.copy()
        self.max_sequences = layout.num_slots // SLOTS_TO_RUN or sys.maxsize  # that may hold cache
        self.snapshots: Snapshots | None = None
        if layout.num_slots:
            self.snapshots = Snapshots(layout.num_slots, prefix_caching=prefix_caching)
            self.managers.append(RecurrentManager(self.snapshots))
        self._has_only_pages = bool(self._paged) and not layout.num_slots
        self._full = next((x for x in self.managers if isinstance(x, TrunkManager)), None)
        # Full attention comes first. It can resume anywhere within a hit, and the others cannot.
        self._choosy = self.managers[FULL in layout.groups :]
        self.disk: DiskCache | None = None
        if store:
            from stoker.engine.cache import disk

            slots = self.snapshots.pool if self.snapshots else None
            self.disk = disk.DiskCache(store, layout, self.pages, slots)

    def needed_to_start(self, sequence: SequenceState) -> int:
        """The free pages that a sequence which holds none needs to compute all its known tokens."""
        num_hit = self._longest_hit(sequence)
        return sum(manager.needed_to_start(sequence, num_hit) for manager in self.managers)

    def num_held(self, sequence: SequenceState) -> int:
        return sum(len(table) - table.count(NO_PAGE) for table in sequence.page_tables)

    def room_after(self, sequence: SequenceState, end: int) -> int:
        """How many more tokens fit in a sequence's last page and the free ones."""
        if not self.num_groups:
            return sys.maxsize
        num_pages = len(sequence.page_tables[0]) + self.pages.num_free // self.num_groups
        return num_pages * PAGE_TOKENS - end

    def skip_cached(self, sequence: SequenceState) -> None:
        """Move a sequence past the whole pages of tokens that others have computed for it."""
        num_own, num_hit = sequence.num_computed // PAGE_TOKENS, self._longest_hit(sequence)
        if num_hit > num_own:
            sequence.num_computed = num_hit * PAGE_TOKENS
            for manager in self.managers:
                manager.resume(sequence, num_own, num_hit)

    def allocate(self, sequence: SequenceState, end: int) -> bool:
        """Give a sequence room to compute up to `end`, or nothing if too few pages are free."""
        if self._has_only_pages and end <= PAGE_TOKENS * len(sequence.page_tables[0]):
            return True  # as for fifteen tokens of sixteen
        needed = 0
        for manager in self.managers:
            needed += manager.needed(sequence, end)
        if needed and needed > self.pages.num_free:
            return self.drop_idle_trunks() and self.allocate(sequence, end)
        for manager in self.managers:
            manager.allocate(sequence, end)
        return True

    def allocate_pages(self, sequence: SequenceState, end: int) -> bool:
        """As `allocate`, but with no slots. `commit` gives back what was not used."""
        if sum(manager.needed(sequence, end) for manager in self._paged) > self.pages.num_free:
            return False
        for manager in self._paged:
            manager.allocate(sequence, end)
        return True

    def plan_snapshots(
        self, sequence: SequenceState, end: int, waiting: Iterable[SequenceState] = ()
    ) -> None:
        """Choose the snapshots of a prompt's span, with one where any of `waiting` parts."""
        if not (snapshots := self.snapshots) or not self._shares(sequence):
            return
        first, last = sequence.num_computed // PAGE_TOKENS, end // PAGE_TOKENS
        known = min(last + 1, len(sequence.tokens) // PAGE_TOKENS)  # to see a fork at the very end
        self._extend_digests(sequence, known)
        if not snapshots.has_begun(sequence):
            limit = sequence.next_output // PAGE_TOKENS if self._reads(sequence) else first
            self._extend_digests(sequence, limit)
            num_paged = self._full.longest_hit(sequence, first, limit) if self._full else first
            snapshots.begin(sequence, num_paged)
        if first < last:
            for other in waiting:
                if first < (fork := self._num_common(sequence, other, first, known)) <= last:
                    snapshots.mark_fork(sequence, fork)
        snapshots.plan(sequence, end)

    def allocate_snapshots(self) -> None:
        if self.snapshots:
            self.snapshots.allocate()

    def awaits_snapshot(self, sequence: SequenceState) -> bool:
        """Whether a waiting sequence had better start after the step that is being scheduled.

        Pages can be shared in the step that fills them, but a state only in the next.
        """
        if not (self.snapshots and self.snapshots.promised and self._reads(sequence)):
            return False
        limit = sequence.next_output // PAGE_TOKENS
        self._extend_digests(sequence, limit)
        promised = self.snapshots.promised.items()
        pages = [page for key, page in promised if page <= limit and key == key_at(sequence, page)]
        return bool(pages) and max(pages) > self._longest_hit(sequence) + 1

    def awaits_disk(self, sequence: SequenceState) -> bool:
        """Whether a waiting sequence's prefix is being read. That begins once there is room."""
        if not (self.disk and self._reads(sequence)):
            return False
        needed = self._layout.pages_needed(sequence.num_tokens, self._max_step_tokens)
        if needed > self.pages.num_free:
            return False
        return self.disk.awaits(sequence, lambda: self._longest_hit(sequence))

    @property
    def num_spare_slots(self) -> int:
        """How many drafts can have a slot, at no cost to the snapshots that are worth most."""
        return self.snapshots.pool.num_free if self.snapshots else sys.maxsize

    @contextmanager
    def scratch_slots(self, count: int) -> Iterator[list[int]]:
        """Up to so many spare slots, for states that are thrown away."""
        if not self.snapshots:
            yield []
            return
        pool = self.snapshots.pool
        slots = [pool.allocate() for _ in range(min(count, pool.num_free))]
        try:
            yield slots
        finally:
            for slot in slots:
                pool.release(slot)

    def publish(self, sequence: SequenceState, end: int) -> None:
        """Let others find the pages of tokens that its newest span completes, up to `end`."""
        first, last = sequence.num_computed // PAGE_TOKENS, end // PAGE_TOKENS
        if first < last and self._shares(sequence):
            self._extend_digests(sequence, last)
            for manager in self.managers:
                manager.publish(sequence, range(first, last))
            if self.disk:
                self.disk.save_pages(sequence.page_digests[first:last])

    def commit(self, sequence: SequenceState, end: int) -> None:
        """Count its newest span as computed up to `end`. What lies beyond were rejected drafts."""
        sequence.num_computed = end
        for manager in self.managers:
            manager.commit(sequence, end)

    def free(self, sequence: SequenceState) -> None:
        """Give back all that it holds. Full attention goes last, and so stays cached longest."""
        sequence.num_computed = 0
        if self.disk:
            self.disk.leave(sequence)
            if self.snapshots:
                self.disk.save_snapshots(sequence, self.snapshots.lasting(sequence))
        for manager in reversed(self.managers):
            manager.free(sequence)

    def drop_idle_trunks(self) -> bool:
        """Give back the pages that only await a beam search's next round, if there are any."""
        return self._full is not None and self._full.drop_idle()

    def unpublish(self, sequence: SequenceState, start: int = 0) -> None:
        """Let nobody else find the state of its tokens from `start` on."""
        digests = sequence.page_digests[start // PAGE_TOKENS :]
        if self._full:
            self._full.forget_trunks()
        if self.disk:
            self.disk.forget(digests)
        for digest in digests:
            for manager in self.managers:
                for group in manager.groups:
                    manager.pool.forget((group, digest))

    def reset_prefix_cache(self) -> None:
        if self.disk:
            self.disk.clear()
        if self._full:
            self._full.forget_trunks()
        for manager in self.managers:
            manager.pool.forget_keys()

    def _longest_hit(self, sequence: SequenceState) -> int:
        """The most whole pages after which the sequence could resume, its own included."""
        num_own = sequence.num_computed // PAGE_TOKENS
        if not self._reads(sequence):
            return num_own
        num_hit = sequence.next_output // PAGE_TOKENS
        self._extend_digests(sequence, num_hit)
        # A shorter hit moves every window back, over pages that have not been checked yet.
        managers = self.managers
        while True:
            limit = num_hit
            for manager in managers:
                num_hit = manager.longest_hit(sequence, num_own, num_hit)
            if num_hit == limit:
                return num_hit
            managers = self._choosy

    def _num_common(
        self, sequence: SequenceState, other: SequenceState, first: int, limit: int
    ) -> int:
        """How many pages, from `first` up to `limit`, a waiting sequence could take from it."""
        limit = min(limit, other.next_output // PAGE_TOKENS)
        page = slice(first * PAGE_TOKENS, (first + 1) * PAGE_TOKENS)  # to hash only what is related
        if limit <= first or sequence.tokens[page] != other.tokens[page] or not self._reads(other):
            return first
        self._extend_digests(other, limit)
        ours, theirs = sequence.page_digests, other.page_digests
        return bisect_left(range(limit), True, first, key=lambda at: ours[at] != theirs[at])

    def _shares(self, sequence: SequenceState) -> bool:
        request = sequence.request
        may_share = self.prefix_caching or request.parent_id is not None
        return may_share and not request.is_bidirectional

    def _reads(self, sequence: SequenceState) -> bool:
        return sequence.request.reads_cache and self._shares(sequence)

    def _extend_digests(self, sequence: SequenceState, num_pages: int) -> None:
        """A page's digest is of all that decides the state up to its end."""
        digests = sequence.page_digests
        for index in range(len(digests), num_pages):
            parent = digests[-1] if digests else self._root_digest(sequence.request)
            start, end = index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS
            digest = blake2b(parent + sequence.tokens[start:end].tobytes(), digest_size=32)
            if sequence.request.media:
                for item in sequence.media_within(start, end):
                    digest.update(ascii((item.start, item.end, item.key)).encode())
            digests.append(digest.digest())

    def _root_digest(self, request: Request) -> bytes:
        parent_id = None if self.prefix_caching else request.parent_id
        scope = request.cache_salt, parent_id, request.adapter and request.adapter.key
        # `person` makes this a different hash function, so that no salt can pose as a page.
        return blake2b(ascii(scope).encode(), digest_size=32, person=b"root").digest()

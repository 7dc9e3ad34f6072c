"""The sequences' page tables over one pool: growth, sliding windows and prefix hits."""

from __future__ import annotations

from array import array
from hashlib import blake2b

from stoker.engine.messages import Request
from stoker.engine.pool import PagePool
from stoker.engine.sequence import SequenceState
from stoker.graph.runner import NO_PAGE, PAGE_TOKENS, CacheLayout


class KVCache:
    """In each group a sequence holds one unbroken run of pages, from the first that its next token
    reads to the end of the table. Entries before that run are `NO_PAGE`.

    A page is published as soon as the span that fills it is scheduled. The runner writes a layer's
    KV for the whole step before it reads any, so later spans of the same step may share the page.
    In return, a span that has been given its pages must be run, or else unpublished. A page that
    drafts fill is published only once they have been accepted.
    """

    def __init__(self, layout: CacheLayout, max_step_tokens: int, *, prefix_caching: bool) -> None:
        self.pool = PagePool(layout.num_pages)
        self.prefix_caching = prefix_caching
        self.num_groups = len(layout.windows)
        self._layout = layout
        self._max_step_tokens = max_step_tokens
        self._full_groups = [group for group, size in enumerate(layout.windows) if size is None]
        self._window_groups = [group for group, size in enumerate(layout.windows) if size]

    def cost_to_start(self, sequence: SequenceState) -> int:
        """The free pages that a sequence which holds none needs to reach its goal."""
        num_hit = self._longest_hit(sequence)
        hit_keys = [
            (group, digest)
            for group in range(self.num_groups)
            for digest in sequence.page_digests[self._first_read(group, num_hit) : num_hit]
        ]
        peak = min(
            len(hit_keys) + self.num_groups * (_pages_for(sequence.goal) - num_hit),
            self._layout.pages_needed(sequence.goal, self._max_step_tokens),
        )
        return peak - sum(map(self.pool.is_held, hit_keys))

    def num_held(self, sequence: SequenceState) -> int:
        return sum(len(table) - table.count(NO_PAGE) for table in sequence.page_tables)

    def room_after(self, sequence: SequenceState, end: int) -> int:
        """How many more tokens fit in a sequence's last page and the free ones."""
        num_pages = len(sequence.page_tables[0]) + self.pool.num_free // self.num_groups
        return num_pages * PAGE_TOKENS - end

    def skip_cached(self, sequence: SequenceState) -> None:
        """Move a sequence past the whole pages that others have computed for it."""
        num_own = sequence.num_computed // PAGE_TOKENS
        num_hit = self._longest_hit(sequence)
        if num_hit == num_own:
            return
        sequence.num_computed = num_hit * PAGE_TOKENS
        for group, table in enumerate(sequence.page_tables):
            if len(table) > num_own:
                self.pool.release(table.pop())  # part full
            first = self._first_read(group, num_hit)
            self._release_before(table, min(first, num_own))
            table.extend([NO_PAGE] * (first - num_own))
            digests = sequence.page_digests[len(table) : num_hit]
            table.extend(self.pool.share((group, digest)) for digest in digests)

    def extend(self, sequence: SequenceState, end: int) -> bool:
        """Give a sequence the pages to compute up to `end`, or none if there are too few."""
        if not self.reserve(sequence, end):
            return False
        self._publish(sequence, end)
        return True

    def reserve(self, sequence: SequenceState, end: int) -> bool:
        """As `extend`, for tokens that may be taken back. Follow the step with `settle`."""
        tables = sequence.page_tables
        if missing := _pages_for(end) - len(tables[0]):
            if missing * self.num_groups > self.pool.num_free:
                return False
            for table in tables:
                table.extend(self.pool.allocate() for _ in range(missing))
        return True

    def settle(self, sequence: SequenceState, end: int) -> None:
        """As `advance`, where what was computed from `end` on is not the sequence's."""
        for table in sequence.page_tables:
            while len(table) > _pages_for(end):
                self.pool.release(table.pop())
        self._publish(sequence, end)
        self.advance(sequence, end)

    def advance(self, sequence: SequenceState, end: int) -> None:
        """Note that a span has been run, and give back the pages that have left their window."""
        sequence.num_computed = end
        for group in self._window_groups:
            first = _first_in_window(self._layout.windows[group], end)
            self._release_before(sequence.page_tables[group], first)

    def release(self, sequence: SequenceState) -> None:
        """Give back all pages, last first: a cached page is of no use without those before it."""
        sequence.num_computed = 0
        tables = sequence.page_tables
        while tables[0]:
            for table in tables:
                if (page := table.pop()) != NO_PAGE:
                    self.pool.release(page)

    def unpublish(self, sequence: SequenceState, start: int = 0) -> None:
        """Let nobody else find the pages of its tokens from `start` on."""
        for digest in sequence.page_digests[start // PAGE_TOKENS :]:
            for group in range(self.num_groups):
                self.pool.forget((group, digest))

    def _publish(self, sequence: SequenceState, end: int) -> None:
        first, last = sequence.num_computed // PAGE_TOKENS, end // PAGE_TOKENS
        if first < last and self._shares(sequence):
            digests = self._digests(sequence, last)
            for group, table in enumerate(sequence.page_tables):
                for index in range(first, last):
                    self.pool.publish(table[index], (group, digests[index]))

    def _release_before(self, table: array[int], index: int) -> None:
        while index > 0 and table[index - 1] != NO_PAGE:
            index -= 1
            self.pool.release(table[index])
            table[index] = NO_PAGE

    def _first_read(self, group: int, num_pages: int) -> int:
        """The first page that is read by the token which follows `num_pages` whole pages."""
        return _first_in_window(self._layout.windows[group], num_pages * PAGE_TOKENS)

    def _longest_hit(self, sequence: SequenceState) -> int:
        """The most whole pages after which the sequence could resume, its own included."""
        num_own = sequence.num_computed // PAGE_TOKENS
        if not self._shares(sequence):
            return num_own
        end = sequence.next_output // PAGE_TOKENS
        digests = self._digests(sequence, end)

        def first_miss(group: int, end: int) -> int:
            needed = range(max(num_own, self._first_read(group, end)), end)
            return next((i for i in needed if not self.pool.has((group, digests[i]))), end)

        for group in self._full_groups:
            end = first_miss(group, end)
        # A shorter hit moves every window back, over pages that have not been checked yet.
        while True:
            shorter = min((first_miss(group, end) for group in self._window_groups), default=end)
            if shorter == end:
                return end
            end = shorter

    def _shares(self, sequence: SequenceState) -> bool:
        request = sequence.request
        return (self.prefix_caching or request.family is not None) and not request.is_block

    def _digests(self, sequence: SequenceState, num_pages: int) -> list[bytes]:
        """At least `num_pages` digests, each of all that decides the KV up to its page's end."""
        digests = sequence.page_digests
        for index in range(len(digests), num_pages):
            parent = digests[-1] if digests else self._root_digest(sequence.request)
            start, end = index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS
            digest = blake2b(parent + sequence.tokens[start:end].tobytes(), digest_size=32)
            if sequence.request.media:
                for medium in sequence.media_within(start, end):
                    digest.update(ascii((medium.start, medium.end, medium.key)).encode())
            digests.append(digest.digest())
        return digests

    def _root_digest(self, request: Request) -> bytes:
        family = None if self.prefix_caching else request.family
        circle = request.cache_salt, family, request.adapter and request.adapter.key
        # `person` makes this a different hash function, so that no salt can pose as a page.
        return blake2b(ascii(circle).encode(), digest_size=32, person=b"root").digest()


def _pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


def _first_in_window(window: int | None, position: int) -> int:
    """The first page that the token at `position` reads."""
    return 0 if window is None else max(0, position - window + 1) // PAGE_TOKENS

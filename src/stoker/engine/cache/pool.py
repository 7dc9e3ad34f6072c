"""A pool of pages or state slots: who holds each, and what the idle ones still cache."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

# The page group, and a digest of all the tokens up to the page's end.
PageKey = tuple[int, bytes]


class PagePool:
    """Reference counts and an LRU cache over numbered pages. Each is in one of four states.

    held    in one page table or more
    blank   given back, and caches nothing
    unused  never handed out, so its memory has never been touched
    idle    given back, but can still be found by its key

    Pages are handed out blank first, then unused, then idle: memory grows only to keep what is
    cached, and nothing is evicted while memory can grow.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._first_unused = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self._holders)

    def allocate(self) -> int:
        """Hold a page to write to. One must be free."""
        if self._blank:
            page = self._blank.pop()
        elif self._first_unused < self.num_pages:
            page = self._first_unused
            self._first_unused += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def release(self, page: int) -> None:
        holders = self._holders.pop(page) - 1
        if holders:
            self._holders[page] = holders
        elif page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: PageKey) -> None:
        """Let a held page be found by its key, in place of any older copy."""
        self.forget(key)
        self._page_of[key] = page
        self._key_of[page] = key

    def has(self, key: PageKey) -> bool:
        return key in self._page_of

    def find(self, key: PageKey) -> int:
        return self._page_of[key]

    def is_held(self, key: PageKey) -> bool:
        """Whether sharing this published page would cost no free page."""
        return self._page_of[key] in self._holders

    def share(self, key: PageKey) -> int:
        """Hold a published page, to read only."""
        page = self._page_of[key]
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def forget(self, key: PageKey) -> None:
        """Let no page be found by this key. Whoever holds the page keeps it."""
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def forget_keys(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    def check(self, held: Iterable[int]) -> None:
        """Audit the pool, given each page as often as sequences hold it."""
        assert self._holders == Counter(held)
        assert sorted([*self._holders, *self._blank, *self._idle]) == [*range(self._first_unused)]
        assert self._first_unused <= self.num_pages
        assert self._page_of == {key: page for page, key in self._key_of.items()}
        assert self._idle.keys() == self._key_of.keys() - self._holders.keys()

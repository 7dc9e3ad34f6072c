"""Responses, kept so that later requests can refer to them."""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stoker.server.jobs import Job

_OVERHEAD_BYTES = 400  # of an entry's key, its three objects and its place in the map
_EVENT_BYTES = 48  # of a `bytes` and a pointer to it


class Stored(NamedTuple):
    """A response and the whole input that led to it, both as JSON."""

    input: bytes
    response: bytes
    is_background: bool = False
    events: Sequence[bytes] = ()  # of one that was streamed in the background

    @property
    def size(self) -> int:
        events = sum(map(len, self.events)) + _EVENT_BYTES * len(self.events)
        return len(self.input) + len(self.response) + events + _OVERHEAD_BYTES


class _Shelf:
    """One tenant's entries, the least recently used first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, Stored] = OrderedDict()
        self.size = 0
        self.jobs: dict[str, Job] = {}

    def drop(self, key: str) -> None:
        if entry := self.entries.pop(key, None):
            self.size -= entry.size


class Store:
    """One tenant's responses by id, within a number of bytes for all tenants. Safe on any thread.

    Room is made at the cost of whoever holds the most, so no tenant can push out an entry of one
    who stays within an equal share.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._shelves: defaultdict[int | None, _Shelf] = defaultdict(_Shelf)
        self._own = self._shelves[None]
        self._lock = threading.Lock()

    def of(self, tenant: int | None) -> Store:
        """The same store, as that tenant sees it."""
        view = copy.copy(self)
        with self._lock:
            view._own = self._shelves[tenant]
        return view

    @property
    def jobs(self) -> dict[str, Job]:
        """The background responses that still run. Their admission slots count their memory."""
        return self._own.jobs

    def could_hold(self, entry: Stored) -> bool:
        size = entry.size
        with self._lock:
            return self._could_hold(size)

    def _could_hold(self, size: int) -> bool:
        others = (each for each in self._shelves.values() if each is not self._own)
        return sum(min(each.size, size) for each in others) + size <= self._max_bytes

    def put(self, key: str, entry: Stored) -> bool:
        """Store an entry under a new key. Returns whether it fits at all."""
        size = entry.size
        with self._lock:
            if not self._could_hold(size):
                return False
            shelves = self._shelves.values()
            self._own.entries[key] = entry
            self._own.size += size
            while sum(each.size for each in shelves) > self._max_bytes:
                fullest = max(shelves, key=lambda each: each.size)
                fullest.drop(next(iter(fullest.entries)))
        return True

    def get(self, key: str) -> Stored | None:
        with self._lock:
            if entry := self._own.entries.get(key):
                self._own.entries.move_to_end(key)
            return entry

    def delete(self, key: str) -> None:
        with self._lock:
            self._own.drop(key)

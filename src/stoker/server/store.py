"""Finished responses, kept so that later requests can refer to them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

_OVERHEAD_BYTES = 400  # of an entry's key, its three objects and its place in the map


class Stored(NamedTuple):
    """Both are JSON."""

    input: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.input) + len(self.response) + _OVERHEAD_BYTES


class Store:
    """By id, within a number of bytes: the least recently used goes. Safe on any thread."""

    def __init__(self, max_bytes: int) -> None:
        self._bytes_left = self._max_bytes = max_bytes
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, key: str, entry: Stored) -> bool:
        """The key must be new. Returns whether the entry fits at all."""
        if entry.size > self._max_bytes:
            return False
        with self._lock:
            self._entries[key] = entry
            self._bytes_left -= entry.size
            while self._bytes_left < 0:
                self._bytes_left += self._entries.popitem(last=False)[1].size
        return True

    def get(self, key: str) -> Stored | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
            return entry

    def delete(self, key: str) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._bytes_left += entry.size

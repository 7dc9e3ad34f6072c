"""Finished responses, kept so that later requests can refer to them."""

from __future__ import annotations

import threading
from typing import Any

import msgspec

_OVERHEAD_BYTES = 256  # of an entry's key and its place in the map


class Store:
    """JSON by id, within a number of bytes: the least recently used goes. Safe on any thread."""

    def __init__(self, max_bytes: int) -> None:
        self._bytes_left = self._max_bytes = max_bytes
        self._entries: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def put(self, key: str, value: object) -> bool:
        """Returns whether it fits at all."""
        data = msgspec.json.encode(value)
        if len(data) + _OVERHEAD_BYTES > self._max_bytes:
            return False
        with self._lock:
            self._drop(key)
            self._entries[key] = data
            self._bytes_left -= len(data) + _OVERHEAD_BYTES
            while self._bytes_left < 0:
                self._drop(next(iter(self._entries)))
        return True

    def get(self, key: str) -> Any:
        """A copy, or None."""
        with self._lock:
            if (data := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = data
        return msgspec.json.decode(data)

    def delete(self, key: str) -> bool:
        with self._lock:
            return self._drop(key)

    def _drop(self, key: str) -> bool:
        if (data := self._entries.pop(key, None)) is not None:
            self._bytes_left += len(data) + _OVERHEAD_BYTES
        return data is not None

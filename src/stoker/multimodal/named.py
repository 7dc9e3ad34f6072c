"""Keeps the pictures and videos that came with a `uuid`, so that later prompts may leave them out.

A uuid only finds pixels. The other caches go by those, so it can never bring a stale answer.
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from stoker.multimodal.parts import Name
from stoker.multimodal.processors.base import Segment
from stoker.multimodal.tiles import Tile

_SEGMENT_BYTES = 1000  # beside any pixels: its objects, and its share of the entry's


class _Entry(NamedTuple):
    segments: list[Segment]
    options: bytes  # a digest of the request's `mm_processor_kwargs`, which shaped them
    size: int


class NamedMedia:
    """The segments of items by their names, within a number of bytes. Safe on any thread.

    Room is made at the cost of the tenant that holds the most, the least recently used first.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: defaultdict[int | None, OrderedDict[bytes, _Entry]]
        self._entries = defaultdict(OrderedDict)
        self._sizes: Counter[int | None] = Counter()
        self._lock = threading.Lock()

    def get(self, name: Name, options: Mapping[str, Any]) -> list[Segment] | None:
        key, wanted = _digest(name), _digest(sorted(options.items()))
        with self._lock:
            entries = self._entries[name.tenant]
            if key not in entries or entries[key].options != wanted:
                return None
            entries.move_to_end(key)
            return entries[key].segments

    def put(self, name: Name, options: Mapping[str, Any], segments: list[Segment]) -> None:
        """What had the name before is dropped, even if this does not fit."""
        pixels = sum(each.pixels.nbytes for each in segments if isinstance(each, Tile))
        key, size = _digest(name), pixels + _SEGMENT_BYTES * len(segments)
        entry = _Entry(segments, _digest(sorted(options.items())), size)
        with self._lock:
            self._drop(name.tenant, key)
            others = (held for tenant, held in self._sizes.items() if tenant != name.tenant)
            if size + sum(min(held, size) for held in others) > self._max_bytes:
                return  # no tenant makes room for an item that is larger than all it holds
            self._entries[name.tenant][key] = entry
            self._sizes[name.tenant] += size
            while self._sizes.total() > self._max_bytes:
                [(fullest, _)] = self._sizes.most_common(1)
                self._drop(fullest, next(iter(self._entries[fullest])))

    def drop(self, name: Name) -> None:
        key = _digest(name)
        with self._lock:
            self._drop(name.tenant, key)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._sizes.clear()

    def _drop(self, tenant: int | None, key: bytes) -> None:
        if entry := self._entries[tenant].pop(key, None):
            self._sizes[tenant] -= entry.size


def _digest(value: object) -> bytes:
    """A client's strings may be of any length, so they are not kept."""
    return sha256(repr(value).encode()).digest()

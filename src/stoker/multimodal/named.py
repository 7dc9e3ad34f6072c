"""Keeps the pictures and videos that came with a `uuid`, so that later prompts may leave them out.

A uuid only finds pixels, and the other caches go by those. One that has come with two different
items finds neither, as the later may be another client's, or from a replayed conversation.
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
    options: bytes  # a digest of the request's `mm_processor_kwargs`, which shaped the segments
    content: bytes | None  # a digest of the segments; None once the name has had other ones too
    segments: list[Segment] | None = None
    size: int = _SEGMENT_BYTES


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
        """What had the name before is found no more, even if this does not fit."""
        key, shaping = _digest(name), _digest(sorted(options.items()))
        content = _digest([each.digest if isinstance(each, Tile) else each for each in segments])
        pixels = sum(each.pixels.nbytes for each in segments if isinstance(each, Tile))
        size = pixels + _SEGMENT_BYTES * len(segments)
        with self._lock:
            old = self._drop(name.tenant, key)
            others = (held for tenant, held in self._sizes.items() if tenant != name.tenant)
            if old and (old.content is None or (old.options == shaping and old.content != content)):
                entry = _Entry(shaping, None)
            elif size + sum(min(held, size) for held in others) > self._max_bytes:
                # No tenant makes room for an item that is larger than all it holds.
                entry = _Entry(shaping, content)
            else:
                entry = _Entry(shaping, content, segments, size)
            self._keep(name.tenant, key, entry)

    def drop(self, name: Name) -> None:
        """Its pixels go. Their digest stays, so that other ones are still noticed."""
        key = _digest(name)
        with self._lock:
            if old := self._drop(name.tenant, key):
                self._keep(name.tenant, key, _Entry(old.options, old.content))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._sizes.clear()

    def _keep(self, tenant: int | None, key: bytes, entry: _Entry) -> None:
        self._entries[tenant][key] = entry
        self._sizes[tenant] += entry.size
        while self._sizes.total() > self._max_bytes:
            [(fullest, _)] = self._sizes.most_common(1)
            self._drop(fullest, next(iter(self._entries[fullest])))

    def _drop(self, tenant: int | None, key: bytes) -> _Entry | None:
        if entry := self._entries[tenant].pop(key, None):
            self._sizes[tenant] -= entry.size
        return entry


def _digest(value: object) -> bytes:
    """A client's strings may be of any length, so they are not kept."""
    return sha256(repr(value).encode()).digest()

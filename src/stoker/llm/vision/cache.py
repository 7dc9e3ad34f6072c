"""The tower's outputs, kept by the content of their tiles."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoker.multimodal.tiles import Tile

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Rows = NDArray[np.float32]


class EncoderCache:
    """Drops the least recently used. The replicas of a model share one."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._rows: OrderedDict[bytes, Rows] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def get(self, key: bytes) -> Rows | None:
        with self._lock:
            if key in self._rows:
                self._rows.move_to_end(key)
            return self._rows.get(key)

    def clear(self) -> None:
        with self._lock:
            self._rows.clear()
            self._bytes = 0

    def put(self, key: bytes, rows: Rows) -> None:
        with self._lock:
            if key in self._rows or rows.nbytes > self.max_bytes:
                return
            self._rows[key] = rows
            self._bytes += rows.nbytes
            while self._bytes > self.max_bytes:
                self._bytes -= self._rows.popitem(last=False)[1].nbytes


@dataclass(eq=False)
class PlacedTile:
    """A tile at its place in a prompt: the engine's `MultimodalItem`."""

    tile: Tile
    start: int
    end: int
    key: bytes
    is_bidirectional: bool
    full_cost: int
    cache: EncoderCache
    # From the step that begins the tile to the one that ends it, whatever the cache drops.
    rows: Rows | None = None

    @property
    def cost(self) -> int:
        return 0 if self.rows is not None or self.key in self.cache else self.full_cost

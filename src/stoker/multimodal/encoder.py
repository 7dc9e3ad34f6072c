"""Runs the vision tower on the tiles of a step, and keeps its outputs by their content."""

from __future__ import annotations

import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stoker.contracts.batch import Batch, Sampling, Span
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner
from stoker.models.multimodal import INPUTS_EMBEDS
from stoker.multimodal.tiles import Tile

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Rows = NDArray[np.float32]


class EncoderCache:
    """The tower's outputs by their tiles' digests, with LRU eviction. Replicas share one."""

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


class Encoder:
    """A loaded vision tower, which gives the decoder the embeddings of a step's tiles.

    It takes one tile at a time, so a tile's embeddings depend on nothing but its pixels.
    """

    def __init__(self, runner: Runner, pages: CacheLayout, cache: EncoderCache) -> None:
        self.runner, self.cache = runner, cache
        self._page_tables = [array("i", range(pages.num_pages))]

    def embed(self, batch: Batch) -> None:
        """Give each span the embeddings of its media, and encode the tiles that are not cached."""
        for span in batch:
            if span.media:
                runs, first = [self._rows_within(span, item) for item in span.media], span.media[0]
                assert isinstance(first, PlacedTile)
                span.inputs = first.tile.tower.decoder_inputs(runs)

    def _rows_within(self, span: Span, placed: object) -> tuple[int, Rows]:
        """The position and embeddings of the part of a tile that the span computes."""
        assert isinstance(placed, PlacedTile)
        rows = placed.cache.get(placed.key) if placed.rows is None else placed.rows
        if rows is None:
            rows = self._encode(placed.tile)
            placed.cache.put(placed.key, rows)
        placed.rows = rows if span.end < placed.end else None
        first = max(span.start, placed.start)
        return first, rows[first - placed.start : span.end - placed.start]

    def _encode(self, tile: Tile) -> Rows:
        end = tile.num_patches
        tokens = array("i", [0]) * end  # the tower reads only its named inputs
        span = Span(
            tokens,
            num_prompt_tokens=end,
            start=0,
            end=end,
            first_output=end - tile.num_tokens,
            page_tables=self._page_tables,
            sampling=Sampling(),
            bidirectional_ranges=[(0, end)],
            inputs={name: [(0, values)] for name, values in tile.patches().items()},
        )
        self.runner.submit([span])
        return np.array(
            [each.outputs[INPUTS_EMBEDS] for each in self.runner.collect() if each.outputs],
            np.float32,
        )

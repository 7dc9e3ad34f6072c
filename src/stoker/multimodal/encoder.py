"""Runs the vision tower on the tiles of a step, and keeps its outputs by their content."""

from __future__ import annotations

import math
import threading
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet

import numpy as np

from stoker.contracts.batch import Batch, MultimodalItem, Sampling, Span
from stoker.contracts.cache import CacheLayout, pages_for
from stoker.models.mrope import ROPE_POSITIONS, ROPE_ROWS, MRope
from stoker.models.multimodal import TEXT_IDS
from stoker.multimodal.pacing import Progress, TowerCosts
from stoker.multimodal.tiles import Tile

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from stoker.backends.base import Headed
    from stoker.contracts.batch import Runs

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
    origin: int  # the rotary position from which its own count
    shift_before: int  # the `rope_shift` of the text before it
    rope_shift: int
    item: tuple[str, int] = ("", 0)  # the kind and number of the picture or video that it is of
    segments: Sequence[Any] = ()  # all of that item's
    # From its encoding to the step that ends it, whatever the cache drops.
    rows: Rows | None = None

    @property
    def cost(self) -> int:
        return 0 if self.rows is not None or self.key in self.cache else self.full_cost


class Encoder:
    """A loaded vision tower, which gives the decoder the embeddings of a step's tiles.

    It takes one tile at a time, so a tile's embeddings depend on nothing but its pixels.
    """

    def __init__(
        self,
        runner: Headed,
        pages: CacheLayout,
        cache: EncoderCache,
        costs: TowerCosts,
        mrope: MRope | None,
    ) -> None:
        self.runner, self.cache, self._costs, self._mrope = runner, cache, costs, mrope
        self._page_tables = [array("i", range(pages.num_pages))]
        self._begun: tuple[bytes, Progress] | None = None  # with its tile's key
        self._holders: WeakSet[PlacedTile] = WeakSet()

    def embed(self, batch: Batch) -> None:
        """Give each span the embeddings of its media, and encode the tiles that are not cached."""
        for span in batch:
            if media := cast("Sequence[PlacedTile]", span.media):
                rows = [self._rows_within(span, placed) for placed in media]
                span.inputs = self._inputs(span, media, rows)

    def advance(self, item: MultimodalItem, tokens: float) -> None:
        """Work on a tile for as long as so many of the decoder's tokens take."""
        placed = cast(PlacedTile, item)
        if placed.rows is None:
            placed.rows = placed.cache.get(placed.key)
        self._holders.add(placed)
        if placed.rows is not None:
            return
        begun, self._begun = self._begun, None  # nothing is kept of a piece that fails
        progress = begun[1] if begun and begun[0] == placed.key else None
        del begun  # another tile's memory goes before this one's is taken
        progress = progress or self._begin(placed.tile)
        progress.spend(tokens)
        if progress.is_done:
            rows = np.concatenate([*progress.slices.outputs().values()], axis=1)
            placed.rows = placed.tile.in_reading_order(rows)
            placed.cache.put(placed.key, placed.rows)
        else:
            self._begun = placed.key, progress

    def forget(self) -> None:
        """Drop all that the tower has computed, as its weights or its memory are about to go."""
        self.cache.clear()
        self._begun = None
        for placed in self._holders:
            placed.rows = None

    def _rows_within(self, span: Span, placed: PlacedTile) -> Rows:
        """The tower's output for the part of a tile that the span computes."""
        while (rows := placed.rows) is None:  # another replica's sample may have let go of them
            self.advance(placed, math.inf)
        if span.end >= placed.end:
            placed.rows = None
        return rows[max(0, span.start - placed.start) : span.end - placed.start]

    def _inputs(
        self, span: Span, media: Sequence[PlacedTile], outputs: Sequence[Rows]
    ) -> Mapping[str, Runs]:
        """A span's `inputs`, from the tower's output for its part of each of its tiles."""
        inputs: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        tower, text_start = media[0].tile.tower, span.start
        names = tower.graph.outputs
        for placed, rows in zip(media, outputs, strict=True):
            first = max(span.start, placed.start)
            own: dict[str, Any] = dict(zip(names, np.hsplit(rows, len(names)), strict=True))
            if tower.stand_in is not None:
                own[TEXT_IDS] = [tower.stand_in] * len(rows)
            if self._mrope:
                y, x = np.divmod(np.arange(len(rows)) + first - placed.start, placed.tile.grid[1])
                time = np.full_like(y, placed.tile.time or 0)
                own[ROPE_ROWS] = self._mrope.rows(placed.origin + np.stack([time, y, x], axis=1))
                if text_start < first:  # the span's own shift is that after its last tile
                    positions = np.arange(text_start, first) + placed.shift_before
                    inputs[ROPE_POSITIONS].append((text_start, positions))
            for name, values in own.items():
                inputs[name].append((first, values))
            text_start = placed.end
        return dict(inputs)

    def _begin(self, tile: Tile) -> Progress:
        end = tile.num_patches
        assert pages_for(end) <= len(self._page_tables[0]), "the plan has no room for this tile"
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
        return Progress(self.runner.slices(span), self._costs.of(end), end, tile.tower.cell)

"""Runs the tower on a step's tiles, and then the decoder on the tower's rows."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np

from stoker.contracts.batch import Batch, Sample, Sampling, Span
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, Tag, Watched
from stoker.errors import EngineError
from stoker.llm.vision.cache import EncoderCache, PlacedTile
from stoker.multimodal.tiles import Tile
from stoker.weights.source import WeightValues

if TYPE_CHECKING:
    from stoker.llm.vision.cache import Rows


class VisionRunner:
    """The tower takes one tile at a time, so a tile's rows depend on nothing but its pixels."""

    def __init__(
        self, decoder: Runner, tower: Runner, tower_cache: CacheLayout, encoded: EncoderCache
    ) -> None:
        self.decoder, self.tower, self._encoded = decoder, tower, encoded
        self._page_tables = [array("i", range(tower_cache.num_pages))]

    def submit(self, batch: Batch) -> None:
        for span in batch:
            if span.media:
                span.rows = [self._rows_within(span, medium) for medium in span.media]
        self.decoder.submit(batch)

    def collect(self) -> list[Sample]:
        return self.decoder.collect()

    def write(self, values: WeightValues) -> None:
        self.decoder.write(values)
        self.tower.write(values)

    def forget_weights(self) -> None:
        self._encoded.clear()
        self.decoder.forget_weights()
        self.tower.forget_weights()

    def sleep(self, tags: Collection[Tag]) -> None:
        self._encoded.clear()
        self.decoder.sleep(tags)
        self.tower.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self.decoder.wake(tags)
        self.tower.wake(tags)

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        if isinstance(self.decoder, Watched):
            self.decoder.watch(on_failure)

    def close(self) -> None:
        try:
            self.decoder.close()
        finally:
            self.tower.close()

    def _rows_within(self, span: Span, placed: object) -> tuple[int, Rows]:
        assert isinstance(placed, PlacedTile)
        rows = placed.cache.get(placed.key) if placed.rows is None else placed.rows
        if rows is None:
            rows = self._encode(placed.tile)
            placed.cache.put(placed.key, rows)
        placed.rows = rows if span.end < placed.end else None
        first = max(span.start, placed.start)
        return first, rows[first - placed.start : span.end - placed.start]

    def _encode(self, tile: Tile) -> Rows:
        tokens, patches = tile.patches()
        end = len(tokens)
        span = Span(
            tokens,
            num_prompt_tokens=end,
            start=0,
            end=end,
            first_output=end - tile.num_tokens,
            page_tables=self._page_tables,
            sampling=Sampling(),
            bidirectional_ranges=[(0, end)],
            rows=[(0, patches)],
        )
        self.tower.submit([span])
        return np.array([sample.vector for sample in self.tower.collect()], np.float32)

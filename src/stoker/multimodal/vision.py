"""What a start settles about a model's pictures and video, for the plan and for requests."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from stoker.contracts.batch import Span
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, StepLimits
from stoker.models.layers.rope import ROPE_POSITIONS, ROPE_ROWS, MRope
from stoker.models.multimodal import TEXT_IDS, Tower
from stoker.multimodal.encoder import Encoder, EncoderCache, PlacedTile
from stoker.multimodal.limits import MediaLimits
from stoker.multimodal.pacing import TowerCosts
from stoker.multimodal.processors.base import Processor
from stoker.multimodal.processors.registry import ProcessorMaker
from stoker.multimodal.tiles import Tile

if TYPE_CHECKING:
    from stoker.backends.base import Headed
    from stoker.contracts.batch import Runs
    from stoker.multimodal.encoder import Rows

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Vision:
    """A vision tower with its processor, its limits on media and the cache of its outputs."""

    tower: Tower
    maker: ProcessorMaker
    processor: Processor  # with the options of the start
    limits: MediaLimits
    cache: EncoderCache
    token_flops: int  # of the decoder
    mrope: MRope | None  # the same

    @property
    def tile_tokens(self) -> int:
        """The most that one tile takes of a prompt."""
        return self.processor.max_patches // self.tower.cell**2

    @cached_property
    def costs(self) -> TowerCosts:
        return TowerCosts(self.tower)

    def encoder_limits(self, tile_tokens: int) -> StepLimits:
        """The tower's steps, each of which is one tile."""
        patches = tile_tokens * self.tower.cell**2
        return StepLimits(patches, 1, tile_tokens, patches + 1)

    def with_room(self, limits: StepLimits, *, is_chosen: bool) -> StepLimits:
        """The decoder's limits, raised so that a bidirectional tile fits in one step."""
        least = self.tile_tokens if self.tower.bidirectional else 0
        if limits.max_tokens < least and is_chosen:
            log.warning(
                f"--max-num-batched-tokens is raised to {least}, since this model reads that many "
                "tokens of an image at once; --language-model-only leaves it as it is."
            )
        return replace(
            limits,
            max_tokens=max(limits.max_tokens, least),
            max_outputs=max(limits.max_outputs, least),
        )

    def encoder(self, runner: Runner, pages: CacheLayout) -> Encoder:
        """One replica's encoder, around its loaded tower."""
        return Encoder(cast("Headed", runner), pages, self)

    def place(self, tiles: Iterable[tuple[int, Tile]]) -> list[PlacedTile]:
        """The items of a prompt, from its tiles in order, each with its first token's position.

        With M-RoPE, the text after a tile goes on from the largest of its positions.
        """
        placed, origin, shift = [], 0, 0
        for start, tile in tiles:
            end, before = start + tile.num_tokens, shift
            origin = start + shift if tile.time is None else origin
            if self.mrope:
                shift = origin + max(*tile.grid, 1 + (tile.time or 0)) - end
            flops = tile.num_patches * sum(self.costs.of(tile.num_patches))
            cost = max(1, int(flops / self.token_flops))
            facts = tile.digest(), self.tower.bidirectional is not None, cost, self.cache
            placed.append(PlacedTile(tile, start, end, *facts, origin, before, shift))
        return placed

    def decoder_inputs(
        self, span: Span, media: Sequence[PlacedTile], outputs: Sequence[Rows]
    ) -> Mapping[str, Runs]:
        """A span's `inputs`, from the tower's output for its part of each of its tiles."""
        inputs: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        names, text_start = self.tower.graph.outputs, span.start
        for placed, rows in zip(media, outputs, strict=True):
            first = max(span.start, placed.start)
            own: dict[str, Any] = dict(zip(names, np.hsplit(rows, len(names)), strict=True))
            if self.tower.stand_in is not None:
                own[TEXT_IDS] = [self.tower.stand_in] * len(rows)
            if self.mrope:
                y, x = np.divmod(np.arange(len(rows)) + first - placed.start, placed.tile.grid[1])
                time = np.full_like(y, placed.tile.time or 0)
                own[ROPE_ROWS] = self.mrope.rows(placed.origin + np.stack([time, y, x], axis=1))
                if text_start < first:  # the span's own shift is that after its last tile
                    positions = np.arange(text_start, first) + placed.shift_before
                    inputs[ROPE_POSITIONS].append((text_start, positions))
            for name, values in own.items():
                inputs[name].append((first, values))
            text_start = placed.end
        return dict(inputs)

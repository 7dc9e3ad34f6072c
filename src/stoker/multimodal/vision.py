"""What a start settles about a model's pictures and video, for the plan and for requests."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, StepLimits
from stoker.errors import RequestError
from stoker.models.mrope import MRope
from stoker.models.multimodal import Tower
from stoker.multimodal.encoder import Encoder, EncoderCache, PlacedTile
from stoker.multimodal.limits import MediaLimits
from stoker.multimodal.named import NamedMedia
from stoker.multimodal.pacing import TowerCosts
from stoker.multimodal.processors.base import Processor
from stoker.multimodal.processors.registry import ProcessorMaker
from stoker.multimodal.tiles import Tile

if TYPE_CHECKING:
    from stoker.backends.base import Headed

log = logging.getLogger("stoker")

_MOST_SHIFT = 2**30  # so that a shifted position has 32 bits


@dataclass(frozen=True)
class Vision:
    """A vision tower with its processor, its limits on media and its caches."""

    tower: Tower
    maker: ProcessorMaker
    processor: Processor  # with the options of the start
    limits: MediaLimits
    cache: EncoderCache
    named: NamedMedia
    token_flops: int  # of the decoder
    mrope: MRope | None  # the same

    @property
    def tile_tokens(self) -> int:
        """The most that one tile takes of a prompt."""
        return self.processor.max_patches // self.tower.cell**2

    @cached_property
    def costs(self) -> TowerCosts:
        return TowerCosts(self.tower, self.token_flops)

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
        return Encoder(cast("Headed", runner), pages, self.cache, self.costs, self.mrope)

    def place(self, tiles: Iterable[tuple[int, Tile]]) -> list[PlacedTile]:
        """The items of a prompt, from its tiles in order, each with its first token's position.

        With M-RoPE, the text after a tile goes on from the largest of its positions.
        Raises `RequestError`.
        """
        placed, origin, shift = [], 0, 0
        for start, tile in tiles:
            end, before = start + tile.num_tokens, shift
            origin = start + shift if tile.time is None else origin
            if self.mrope:
                shift = origin + max(*tile.grid, 1 + (tile.time or 0)) - end
            if shift > _MOST_SHIFT:
                message = "The videos last too long for this model's positions: check their fps."
                raise RequestError(message, "prompt")
            cost = math.ceil(tile.num_patches * sum(self.costs.of(tile.num_patches)))
            facts = tile.digest, self.tower.bidirectional is not None, cost, self.cache
            placed.append(PlacedTile(tile, start, end, *facts, origin, before, shift))
        return placed

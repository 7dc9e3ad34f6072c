"""What a start settles about a model's pictures and video, for the plan and for requests."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, StepLimits
from stoker.graph import costs
from stoker.graph.ops import Attention
from stoker.models.multimodal import Tower
from stoker.multimodal.encoder import Encoder, EncoderCache, PlacedTile
from stoker.multimodal.limits import MediaLimits
from stoker.multimodal.processors.base import Processor
from stoker.multimodal.processors.registry import ProcessorMaker
from stoker.multimodal.tiles import Tile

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

    @property
    def tile_tokens(self) -> int:
        """The most that one tile takes of a prompt."""
        return self.processor.max_patches // self.tower.cell**2

    @property
    def encoder_limits(self) -> StepLimits:
        """The tower's steps, each of which is one tile."""
        patches = self.processor.max_patches
        return StepLimits(patches, 1, self.tile_tokens, patches + 1)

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
        return Encoder(runner, pages, self.cache)

    def place(self, tile: Tile, start: int) -> PlacedTile:
        """The tile as an item of a prompt, whose tokens begin at `start`."""
        end, is_bidirectional = start + tile.num_tokens, self.tower.bidirectional is not None
        cost = self._cost(tile.num_patches)
        return PlacedTile(tile, start, end, tile.digest(), is_bidirectional, cost, self.cache)

    def _cost(self, num_patches: int) -> int:
        """The number of the decoder's tokens that take as much arithmetic as one tile."""
        patch_flops, attention_width = self._tower_sizes
        flops = num_patches * (patch_flops + 4 * num_patches * attention_width)
        return max(1, flops // max(1, self.token_flops))

    @cached_property
    def _tower_sizes(self) -> tuple[int, int]:
        graph = self.tower.graph
        return costs.flops_per_token(graph), sum(layer.width for layer in graph.of_type(Attention))

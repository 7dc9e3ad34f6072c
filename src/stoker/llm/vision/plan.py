"""Kernels and memory for the tower, which stays whole, in the engine's own process."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import replace

from stoker.backends.base import Backend
from stoker.contracts.cache import PAGE_TOKENS, CacheLayout
from stoker.contracts.runner import Runner, StepLimits
from stoker.graph import costs
from stoker.graph.cache_layout import PageLayout
from stoker.graph.ops import Attention
from stoker.graph.spec import ModelSpec
from stoker.llm.vision.cache import EncoderCache
from stoker.llm.vision.check import CheckedVision
from stoker.llm.vision.runner import VisionRunner
from stoker.loader.check import CheckedModel
from stoker.loader.load import load_weights, loading_progress
from stoker.machine import describe_bytes

log = logging.getLogger("stoker")


class PlannedTower:
    """Also a `Footprint`, with no share of the decoder's pages."""

    def __init__(self, model: CheckedModel, vision: CheckedVision, backend: Backend) -> None:
        self.vision = vision
        graph, patches = vision.tower.graph, vision.processor.max_patches
        limits = StepLimits(patches, 1, vision.tile_tokens, patches + 1)
        job = ModelSpec(graph, model.dtype, limits, quantizations=vision.binding.quantizations)
        self._model = replace(model, graph=graph, binding=vision.binding, vision=None)
        self._executable = executable = backend.compile(job)
        self._layout = CacheLayout(-(-patches // PAGE_TOKENS), executable.pages.groups)
        self._token_flops = costs.flops_per_token(model.graph)
        self._patch_flops = costs.flops_per_token(graph)
        self._attention_width = sum(layer.width for layer in graph.of_type(Attention))
        self.cache = EncoderCache(int(model.args.mm_processor_cache_gb * 2**30))

        self.weight_bytes, self.plain_bits = executable.weight_bytes, executable.plain_bits
        self.workspace_bytes = (
            executable.workspace_bytes
            + self._layout.num_pages * executable.pages.page_bytes
            + (0 if backend.cards else self.cache.max_bytes)
        )
        self.pages = PageLayout(0, (), {})

    @property
    def summary(self) -> str:
        counts = self._model.args.limit_mm_per_prompt
        kinds = [f"{kind}s" for kind in self.vision.processor.placeholders if counts[kind]]
        return (
            f"{' and '.join(kinds)}, by a tower with {describe_bytes(self.weight_bytes)} of weights"
        )

    def with_room(self, limits: StepLimits) -> StepLimits:
        """For the decoder. A tile whose tokens see each other cannot be split over steps."""
        least = self.vision.tile_tokens if self.vision.tower.bidirectional else 0
        if limits.max_tokens < least and self._model.args.max_num_batched_tokens:
            log.warning(
                f"--max-num-batched-tokens is raised to {least}, since this model reads that many "
                "tokens of an image at once; --language-model-only leaves it as it is."
            )
        return replace(
            limits,
            max_tokens=max(limits.max_tokens, least),
            max_outputs=max(limits.max_outputs, least),
        )

    def cost(self, num_patches: int) -> int:
        """Of one tile, in the decoder's tokens that take as much arithmetic."""
        flops = num_patches * (self._patch_flops + 4 * num_patches * self._attention_width)
        return max(1, flops // max(1, self._token_flops))

    def load(self, decoder: Runner, on_failure: ExitStack) -> Runner:
        with loading_progress(costs.count_parameters(self._model.graph)) as progress:
            tower = load_weights(self._model, self._executable, self._layout.num_pages, progress)
        on_failure.callback(tower.close)
        return VisionRunner(decoder, tower, self._layout, self.cache)

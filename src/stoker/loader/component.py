"""The unit of a plan: one model with its kernels, its place and its KV cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import inf

from stoker.backends.base import Backend, Executable, Footprint
from stoker.config.engine import EngineArgs
from stoker.contracts.cache import PAGE_TOKENS, CacheLayout, pages_for
from stoker.contracts.runner import StepLimits
from stoker.errors import StartError
from stoker.graph import costs
from stoker.graph.lora import adaptable, with_adapters
from stoker.graph.ops import AllGather, Attention
from stoker.graph.routing import with_routed_experts
from stoker.graph.select import select_queries
from stoker.graph.shard import ParallelLayout, check_layout, shard
from stoker.graph.spec import CACHE_BYTES, ModelSpec
from stoker.loader.devices import CACHE_DTYPES
from stoker.loader.model import CheckedModel
from stoker.loader.offload import Offload
from stoker.loader.placement import Placement, largest
from stoker.machine import describe_bytes, describe_count
from stoker.records import Record

log = logging.getLogger("stoker")


class Component(Record):
    """A model that is compiled and sized, and has taken no memory yet."""

    model: CheckedModel
    spec: ModelSpec  # of the whole model
    backend: Backend
    placement: Placement  # the default one is in the engine's process, once for each replica
    executables: Sequence[Executable]  # of each rank
    limits: StepLimits  # the spec's, with the context and sequences that the cache has room for
    cache: CacheLayout
    output_cache_bytes: int = 0  # of the host's memory, in which its results are kept
    offload: Offload | None = None  # if its experts do not all fit in memory

    @property
    def keeps_cache(self) -> bool:
        """Whether its pages outlast a step. An encoder needs only those of one input."""
        return self.model.role != "encoder"

    @property
    def ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.placement.layout.ranks

    @cached_property
    def footprint(self) -> Footprint:
        """The most that any rank needs."""
        return largest(self.executables)

    def with_cache(self, cache: CacheLayout, context: int, sequences: int) -> Component:
        """With its share of the memory, which runs so many sequences of up to `context` tokens."""
        limits = self.limits
        if self.keeps_cache:
            context = min(context, limits.max_context)
            limits = replace(limits, max_context=context, max_sequences=sequences)
        return replace(self, cache=cache, limits=limits)

    @cached_property
    def parameters(self) -> int:
        return costs.count_parameters(self.model.graph)

    @property
    def weight_bytes_per_token(self) -> int:
        return costs.weight_bytes_per_token(self.spec, self.footprint.plain_bits)

    @property
    def flops_per_token(self) -> int:
        return costs.flops_per_token(self.spec.graph)

    def prompt_flops(self, tokens: int) -> int:
        """The arithmetic of a whole prompt, with its attention and recurrences."""
        return tokens * self.flops_per_token + costs.mixer_flops(self.spec.graph, tokens)

    @property
    def cache_bytes(self) -> int:
        """The size of the KV cache on the largest rank."""
        return self.cache.num_pages * self.footprint.pages.page_bytes

    @property
    def state_bytes(self) -> int:
        """The size of the slots of recurrent state on the largest rank."""
        return self.cache.num_slots * self.footprint.pages.slot_bytes

    @property
    def cache_tokens(self) -> int:
        """How many tokens the cache holds, in requests of the full context.

        Short requests gain less from layers with a window.
        """
        if not self.cache.groups:
            return 0
        pages = pages_for(self.limits.max_context)
        return self.cache.num_pages * pages // self._pages_per_context * PAGE_TOKENS

    @property
    def requests_at_full_context(self) -> float:
        by_pages = self.cache.num_pages / self._pages_per_context if self.cache.groups else inf
        return min(by_pages, self.limits.max_sequences) if self.cache.num_slots else by_pages

    @property
    def _pages_per_context(self) -> int:
        return self.cache.pages_needed(self.limits.max_context, self.limits.max_tokens)

    @property
    def description(self) -> str:
        model, size = self.model, describe_count(self.parameters)
        return f"{model.source.name} ({model.model_type}, {size} parameters, {model.format})"

    @property
    def concurrency(self) -> str:
        count = self.limits.max_sequences
        return f"{count} request{'s' * (count > 1)} at once"

    @property
    def kernels(self) -> str:
        each = f" for each of {self.placement.layout}" if self.ranks > 1 else ""
        return self.backend.description + each + self.placement.copies

    @property
    def memory_description(self) -> str:
        cache_type = "" if self.spec.cache_dtype == self.spec.dtype else f"{self.spec.cache_dtype} "
        return (
            f"{describe_bytes(self.footprint.weight_bytes)} of weights, and up to "
            f"{describe_bytes(self.cache_bytes)} of {cache_type}KV cache "
            f"({self.cache_tokens:,} tokens){' on each rank' * (self.ranks > 1)}"
        )

    @property
    def offload_description(self) -> str:
        """Empty if all the weights are in memory."""
        if self.offload is None:
            return ""
        _, woken_share = costs.expert_traffic(self.spec, self.footprint.plain_bits)
        return self.offload.description(woken_share)

    @property
    def state_description(self) -> str:
        """Empty for a model with no recurrent layers."""
        if not self.cache.num_slots:
            return ""
        return (
            f"up to {describe_bytes(self.state_bytes)} of recurrent state, in "
            f"{self.cache.num_slots:,} slots of {describe_bytes(self.footprint.pages.slot_bytes)}"
            f"{' on each rank' * (self.ranks > 1)}"
        )


def compile_component(
    args: EngineArgs,
    model: CheckedModel,
    limits: StepLimits,
    backend: Backend,
    placement: Placement = Placement(),  # noqa: B008 (it is frozen)
) -> Component:
    """Give each rank's share of the model its kernels. The cache has no pages yet."""
    spec = make_spec(args, model, limits, backend)
    executables = [backend.compile(share) for share in _shares(spec, placement.layout)]
    cache = CacheLayout(0, executables[0].pages.groups)
    return Component(model, spec, backend, placement, executables, limits, cache)


def make_spec(
    args: EngineArgs, model: CheckedModel, limits: StepLimits, backend: Backend
) -> ModelSpec:
    """What a backend is to build: the graph, with LoRA slots if the limits ask for them."""
    graph, formats = model.running_graph, model.quantizations
    if model.role == "encoder":  # it samples nothing, and a narrow cache would save nothing
        return ModelSpec(graph, model.dtype, limits, quantizations=formats)
    if backend.selects_queries:
        graph = select_queries(graph)
    if model.role == "decoder" and args.aux_output.enable_return_routed_experts:
        graph = with_routed_experts(graph)
    if limits.max_adapters:
        matrices = adaptable(model.graph, limits.adapter_targets)
        sizes = limits.max_adapters, limits.max_adapter_rank
        graph = with_adapters(graph, matrices, *sizes, dora=limits.has_dora)
    cache_dtype = CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype)
    spec = ModelSpec(graph, model.dtype, limits, args.logprobs_mode, formats, cache_dtype)
    if CACHE_BYTES[spec.cache_dtype] == 1 and any(x.entries for x in graph.of_type(Attention)):
        raise StartError(
            f"--kv-cache-dtype {args.kv_cache_dtype} is not supported for this model, whose "
            "attention reads compressed entries: leave it at auto."
        )
    return spec


def _shares(spec: ModelSpec, layout: ParallelLayout) -> list[ModelSpec]:
    """The spec of each rank. Warns where the layout does not pay."""
    check_layout(spec, layout)
    shares = shard(spec, layout, range(layout.ranks))
    if layout.by_expert and (layout.tensor == 1 or not any(w.experts for w in spec.graph.weights)):
        reason = "there is one tensor rank" if layout.tensor == 1 else "this model has no experts"
        log.warning(f"--enable-expert-parallel has no effect: {reason}.")
    last = shares[-1].graph
    if any(node not in last.outputs.values() for node in last.of_type(AllGather)):
        log.warning(
            f"Some layers' inputs cannot be split {layout.tensor} ways between their groups, "
            "so ranks meet twice as often there: --pipeline-parallel-size has no such cost."
        )
    return shares

"""The third step of a start: sizes the caches and the context from the memory that is left."""

from __future__ import annotations

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stoker import machine
from stoker.backends.base import Backend
from stoker.config.engine import EngineArgs
from stoker.contracts.cache import SLOTS_TO_RUN, CacheLayout, pages_for
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems
from stoker.graph.cache_layout import PageLayout
from stoker.loader.budget import HOST, Needs
from stoker.loader.component import Component
from stoker.loader.devices import nth_gpu
from stoker.loader.offload import Offload, lack_of_disk, plan_offload
from stoker.loader.placement import Placement, together
from stoker.loader.states import SlotDemand
from stoker.machine import Memory, describe_bytes
from stoker.records import Record

log = logging.getLogger("stoker")

# Cached prefixes fill the pool in the end, and other programs need memory too. So the cache takes
# half of what is left, and more only where a single full context needs it.
USUAL_SHARE = 0.5
LARGEST_SHARE = 0.9
# A GPU is usually there for the model alone. The driver takes more as kernels and graphs load.
USUAL_GPU_SHARE = 0.9
GPU_RESERVE_BYTES = 512 << 20
OWN_CONTEXT_BYTES = 1 << 30  # so much may be in use on a GPU that nobody else is using
# Address space for what a start maps after its plan: libraries, heaps, and each thread's stack.
LATER_BYTES, STACK_BYTES = 256 << 20, 8 << 20
LEAST_CONTEXT = 4096  # where less would fit beside all the experts, some of them stay on disk


class Demand(NamedTuple):
    """What one component of a plan needs of a device."""

    weight_bytes: int
    workspace_bytes: int
    pages: PageLayout
    fixed_pages: int | None = None  # all that it can use; None for a share of the KV cache
    offloadable_bytes: int = 0  # of the weights
    gap_bytes: int = 0  # which their file has beyond them

    @property
    def fixed_bytes(self) -> int:
        """All that it takes besides a share of the KV cache."""
        pages = (self.fixed_pages or 0) * self.pages.page_bytes
        return self.weight_bytes + self.workspace_bytes + pages


class CacheConfig(Record):
    """The flags that size the cache. Each size is None unless it was given."""

    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    memory_utilization: float | None = None  # of all memory, for weights, workspace and cache
    static_fraction: float | None = None  # of all memory, for weights and cache alone
    max_mamba_cache_size: int | None = None
    mamba_full_memory_ratio: float | None = None
    prefix_caching: bool = True
    max_drafts: int = 0


class CachePlan(Record):
    """The sizes of the caches. With problems, they are what was asked for, and not what fits."""

    caches: list[CacheLayout]  # of each component
    context: int  # `limits.max_context`, or less if that is all that fits and none was asked for
    sequences: int  # `limits.max_sequences`, or as many as have slots of recurrent state
    problems: list[str]


def device_memory(args: EngineArgs, placement: Placement, backend: Backend) -> Memory:
    """The memory that the components have to share."""
    memory = placement.memory(backend)
    if (limit := args.max_memory_bytes) and limit < memory.available:
        memory = memory._replace(total=limit, available=limit)
    if backend.num_gpus or placement.hosts:
        return memory
    return _within_limits(memory, placement.processes, placement.threads(args))


def size_caches(
    args: EngineArgs, components: list[Component], memory: Memory, problems: Problems
) -> list[Component]:
    """The components, each with its share of the memory."""
    config = _cache_config(args)
    demands = [demand_of(each, args.data_parallel_size) for each in components]
    decoder = components[0]
    if offload := _offload(demands, decoder, memory, config):
        whole = demands[0].weight_bytes
        demands[0] = demands[0]._replace(weight_bytes=whole - offload.disk_bytes)
        components = [decoder := replace(decoder, offload=offload), *components[1:]]
        log.warning(
            f"Memory is short, which is slow. Of the experts, {decoder.offload_description}."
        )
        if problem := lack_of_disk(whole + demands[0].gap_bytes):
            problems.append(problem)
    found = plan_cache(demands, decoder.limits, memory, config)
    problems += found.problems
    pairs = zip(components, found.caches, strict=True)
    return [each.with_cache(cache, found.context, found.sequences) for each, cache in pairs]


def needs_of(args: EngineArgs, components: Sequence[Component], memory: Memory) -> Needs:
    """What sized components take, and the least that they could do with."""
    config, decoder = _cache_config(args), components[0]
    demands = [demand_of(each, args.data_parallel_size) for each in components]
    sharing = [each for each in demands if each.fixed_pages is None]
    cache_bytes = args.kv_cache_memory_bytes or sum(
        part.cache.num_pages * each.pages.page_bytes + part.cache.num_slots * each.pages.slot_bytes
        for part, each in zip(components, demands, strict=True)
        if each.fixed_pages is None
    )
    whole = _bytes_for(sharing, decoder.limits.max_context, decoder.limits)
    least = whole + _slot_demand(sharing, decoder.limits, whole, config).usual_bytes
    is_given = config.kv_cache_memory_bytes or config.memory_utilization or config.static_fraction
    least = cache_bytes if is_given or decoder.offload else min(least, cache_bytes)
    fixed = sum(each.fixed_bytes for each in demands)
    devices: tuple[str, ...] = (HOST,)
    if memory.dedicated:
        count = decoder.placement.processes
        devices = tuple(nth_gpu(str(decoder.backend.device), number) for number in range(count))
        fixed += GPU_RESERVE_BYTES
    if decoder.offload:  # its experts fill whatever is left
        fixed = memory.available - cache_bytes
    return Needs(devices, memory.available, fixed, least, cache_bytes)


def _cache_config(args: EngineArgs) -> CacheConfig:
    return CacheConfig(
        args.max_model_len,
        args.kv_cache_memory_bytes,
        args.gpu_memory_utilization,
        args.mem_fraction_static,
        args.max_mamba_cache_size,
        args.mamba_full_memory_ratio,
        args.enable_prefix_caching,
        args.speculation.num_speculative_tokens if args.speculation else 0,
    )


def demand_of(component: Component, replicas: int) -> Demand:
    """What a component's copies put on the fullest device."""
    if component.placement.processes > 1:
        sizes = component.placement.load_on_device(component.executables, component.backend)
    else:
        sizes = together([*component.executables] * replicas)
    outputs = 0 if component.backend.num_gpus else component.output_cache_bytes * replicas
    fixed_pages = None if component.keeps_cache else pages_for(component.limits.max_tokens)
    workspace = sizes.workspace_bytes + outputs
    if machine.address_space_limits():  # which count gaps, and a file's mapping too
        return Demand(sizes.weight_bytes + sizes.gap_bytes, workspace, sizes.pages, fixed_pages)
    on_disk = sizes.offloadable_bytes, sizes.gap_bytes
    return Demand(sizes.weight_bytes, workspace, sizes.pages, fixed_pages, *on_disk)


def _offload(
    demands: Sequence[Demand], decoder: Component, memory: Memory, config: CacheConfig
) -> Offload | None:
    """How many of the decoder's experts fit, if not all do beside a small cache and some can."""
    experts, limits = demands[0].offloadable_bytes, decoder.limits
    if not experts or decoder.placement.hosts:  # Ray gives out only memory
        return None
    sharing = [each for each in demands if each.fixed_pages is None]

    def cache_bytes(context: int) -> int:
        states = SLOTS_TO_RUN * sum(each.pages.slot_bytes for each in sharing)
        needed = _bytes_for(sharing, context, limits) + states
        return config.kv_cache_memory_bytes or math.ceil(needed / LARGEST_SHARE)

    least_context = min(LEAST_CONTEXT, limits.max_context)
    others = sum(each.fixed_bytes for each in demands) - experts
    if others + experts + cache_bytes(least_context) <= memory.available:
        return None
    fraction = min(config.memory_utilization or 1, config.static_fraction or 1)
    room = min(memory.available, int(fraction * memory.total)) - others
    return plan_offload(experts, room, cache_bytes(config.max_model_len or least_context))


def _bytes_for(sharing: Sequence[Demand], num_tokens: int, limits: StepLimits) -> int:
    """The pages of one sequence, in every component that keeps a cache."""
    return sum(_pages_needed(each, num_tokens, limits) * each.pages.page_bytes for each in sharing)


def _pages_needed(demand: Demand, num_tokens: int, limits: StepLimits) -> int:
    return CacheLayout(0, demand.pages.groups).pages_needed(num_tokens, limits.max_tokens)


def plan_cache(
    demands: Sequence[Demand], limits: StepLimits, memory: Memory, config: CacheConfig
) -> CachePlan:
    """Share the memory among components, so that each cache holds the same number of contexts.

    Those with recurrent layers get the same number of slots, from the same budget.
    """
    weight_bytes = sum(each.weight_bytes for each in demands)
    model_bytes = sum(each.fixed_bytes for each in demands)
    sharing = [each for each in demands if each.fixed_pages is None]
    left = memory.available - model_bytes
    problems = []

    def bytes_for(num_tokens: int) -> int:
        return _bytes_for(sharing, num_tokens, limits)

    def longest_in(num_bytes: int) -> int:
        return bisect_right(range(1, limits.max_context + 1), num_bytes, key=bytes_for)

    whole = bytes_for(limits.max_context)
    states = _slot_demand(sharing, limits, whole, config)
    _warn_of_idle_flags(states)
    usual = whole + states.usual_bytes
    if left <= 0:
        other_fix = "use a smaller or quantised model"
        if weight_bytes < memory.available:
            other_fix = "lower --max-num-seqs and --max-num-batched-tokens, which size the rest"
        problems.append(
            f"The model needs {describe_bytes(model_bytes)} of memory, "
            f"{describe_bytes(weight_bytes)} of it for weights, but only "
            f"{describe_bytes(memory.available)} is available{_others(memory)}: free some, or "
            f"{other_fix}."
        )
    if config.kv_cache_memory_bytes is not None:
        budget, fix = config.kv_cache_memory_bytes, "raise --kv-cache-memory-bytes"
        if budget > left > 0:
            problems.append(
                f"--kv-cache-memory-bytes asks for {describe_bytes(budget)}, but only "
                f"{describe_bytes(left)} is available beside the model: lower it."
            )
    elif left <= 0:
        budget, fix = usual, "free some memory"
    else:
        shares = _shares(config, weight_bytes, model_bytes)
        most = whole * limits.max_sequences + states.most_bytes
        budget, fix = _budget(memory, model_bytes, shares, usual, most)

    num_slots = states.num_slots(budget, may_shorten_context=config.max_model_len is None)
    state_bytes = num_slots * states.slot_bytes
    # What a start with no --max-model-len serves. The longest that fits would leave no snapshots.
    usual_slots = states.num_slots(budget, may_shorten_context=True)
    usual_context = longest_in(budget - usual_slots * states.slot_bytes)
    budget -= state_bytes
    context = longest_in(budget)
    if states.ratio and num_slots and not states.fixed:
        fix += ", or change --mamba-full-memory-ratio"
    if num_slots and budget < 0:
        other_fix = ", or lower --max-mamba-cache-size" if num_slots > SLOTS_TO_RUN else ""
        problems.append(
            f"{num_slots:,} slots of recurrent state need {describe_bytes(state_bytes)}, and there "
            f"is room for {describe_bytes(max(0, budget + state_bytes))}: {fix}{other_fix}."
        )
        budget, context = whole, limits.max_context
    elif context < limits.max_context:
        beside = f" beside {describe_bytes(state_bytes)} of recurrent state" if num_slots else ""
        shortfall = (
            f"A context of {limits.max_context:,} tokens needs {describe_bytes(whole)} of KV "
            f"cache, and there is room for {describe_bytes(max(0, budget))}{beside}"
        )
        if context >= 2 and config.max_model_len is None:
            log.warning(f"{shortfall}: serving {context:,} tokens of context. For more, {fix}.")
        else:
            other_fix = f", or lower --max-model-len to {usual_context}" * (usual_context >= 2)
            problems.append(f"{shortfall}: {fix}{other_fix}.")
            budget, context = budget if config.kv_cache_memory_bytes else whole, limits.max_context

    sequences = states.sequences_with(num_slots)
    if not problems:
        _warn_of_few_slots(states, num_slots, fix, usual_context if usual_slots > num_slots else 0)

    def cache_of(each: Demand) -> CacheLayout:
        pages = budget * _pages_needed(each, context, limits) // max(1, bytes_for(context))
        slots = num_slots if each.pages.slot_bytes else 0
        return CacheLayout(each.fixed_pages or pages, each.pages.groups, slots)

    return CachePlan([cache_of(each) for each in demands], context, sequences, problems)


def _warn_of_few_slots(states: SlotDemand, num_slots: int, fix: str, usual_context: int) -> None:
    """`usual_context` is a shorter one that would leave more slots, or 0."""
    effects = []
    if (sequences := states.sequences_with(num_slots)) < states.sequences:
        effects.append(
            f"running up to {sequences} sequence{'s' * (sequences > 1)} at once, not the "
            f"{states.sequences} of --max-num-seqs"
        )
    if num_slots < states.fewest_to_cache:
        effects.append(
            f"the prefix cache needs {states.fewest_to_cache}, so a conversation's turns may "
            "compute all of its history again"
        )
    if not effects:
        return
    fixes = [] if states.fixed else [fix]
    if usual_context >= 2:
        fixes.append(f"lower --max-model-len to {usual_context}")
    log.warning(
        f"There are {num_slots:,} slots of recurrent state, of {describe_bytes(states.slot_bytes)} "
        f"each: {'; '.join(effects)}. For more, "
        f"{', or '.join([*fixes, 'raise --max-mamba-cache-size'])}."
    )


def _slot_demand(
    sharing: Sequence[Demand], limits: StepLimits, context_bytes: int, config: CacheConfig
) -> SlotDemand:
    """What all the recurrent layers ask for."""
    return SlotDemand(
        sum(each.pages.slot_bytes for each in sharing),
        limits.max_sequences,
        limits.max_context,
        context_bytes,
        config.prefix_caching,
        config.max_drafts * (1 + limits.async_scheduling),  # of each step in flight
        config.max_mamba_cache_size,
        config.mamba_full_memory_ratio,
    )


def _warn_of_idle_flags(states: SlotDemand) -> None:
    reason = "this model has no recurrent layers"
    if states.fixed and not states.slot_bytes:
        log.warning(f"--max-mamba-cache-size has no effect: {reason}.")
    if states.ratio and (states.fixed or not states.slot_bytes or not states.context_bytes):
        if states.slot_bytes:
            is_fixed = "--max-mamba-cache-size is given"
            reason = is_fixed if states.fixed else "this model has no KV pages"
        log.warning(f"--mamba-full-memory-ratio has no effect: {reason}.")


def _within_limits(memory: Memory, processes: int, threads: int) -> Memory:
    """The host's memory, cut to what the limits on this process and its workers allow."""
    for total, available, source, is_shared in machine.address_space_limits():
        copies = 1 if is_shared else processes
        later = (LATER_BYTES + threads * STACK_BYTES) * processes
        room = max(available * copies - later, available * copies // 2)
        machine.share_heaps()
        if room < memory.available:
            log.warning(f"{source} leaves {describe_bytes(room)} for the model and cache.")
            memory = memory._replace(total=min(memory.total, total * copies), available=room)
    return memory


class _Share(NamedTuple):
    """A fraction of all the memory, as a flag gives it."""

    flag: str
    fraction: float
    spent: int  # the bytes of it that are not for the cache


def _shares(config: CacheConfig, weight_bytes: int, model_bytes: int) -> list[_Share]:
    given = [
        ("--gpu-memory-utilization", config.memory_utilization, model_bytes),
        ("--mem-fraction-static", config.static_fraction, weight_bytes),
    ]
    return [_Share(flag, fraction, spent) for flag, fraction, spent in given if fraction]


def _budget(
    memory: Memory, model_bytes: int, shares: list[_Share], least: int, most: int
) -> tuple[int, str]:
    """The bytes for a cache whose size the user left open, and how to get more.

    It needs `least` for one full context, and has no use for more than `most`.
    """
    left = memory.available - model_bytes
    largest = max(0, left - GPU_RESERVE_BYTES) if memory.dedicated else int(LARGEST_SHARE * left)
    free_some = f"free some memory{_others(memory)}"

    def asked(share: _Share) -> int:
        return int(share.fraction * memory.total) - share.spent

    if not shares:
        usual = int(USUAL_SHARE * left)
        if memory.dedicated:
            usual = int(USUAL_GPU_SHARE * memory.total) - model_bytes
        usual = min(usual, most)
        if usual > largest and _others(memory):
            log.warning(
                f"The KV cache gets only {describe_bytes(largest)}{_others(memory)}, as with "
                f"--gpu-memory-utilization {_fraction(largest + model_bytes, memory)}."
            )
        return min(max(usual, least), largest), free_some
    share = min(shares, key=asked)
    if asked(share) <= largest:
        return asked(share), f"raise {share.flag}"
    log.warning(
        f"{share.flag} {share.fraction} is more than is safely available{_others(memory)}, and "
        f"{_fraction(largest + share.spent, memory)} would fit: the KV cache gets "
        f"{describe_bytes(largest)}."
    )
    return largest, free_some


def _fraction(num_bytes: int, memory: Memory) -> float:
    return 100 * num_bytes // memory.total / 100


def _others(memory: Memory) -> str:
    """A remark for messages, if other programs are using the GPU."""
    used = memory.total - memory.available
    if not memory.dedicated or used <= OWN_CONTEXT_BYTES:
        return ""
    return f" ({describe_bytes(used)} of the GPU's {describe_bytes(memory.total)} is in use)"

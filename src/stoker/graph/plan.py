"""Sizes the KV cache and the context from the memory that is left beside the model."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.graph.backend import Executable
from stoker.graph.runner import CacheLayout, StepLimits
from stoker.machine import Memory, describe_bytes

log = logging.getLogger("stoker")

# Cached prefixes fill the pool in the end, and other programs need memory too. So the cache takes
# half of what is left, and more only where a single full context needs it.
USUAL_SHARE = 0.5
LARGEST_SHARE = 0.9


@dataclass(frozen=True)
class CacheWishes:
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    memory_utilization: float | None = None  # of all memory, for weights, workspace and cache


@dataclass(frozen=True)
class CachePlan:
    """With problems, this is what was asked for, and not what the machine can give."""

    caches: list[CacheLayout]  # of each model
    context: int  # `limits.max_context`, or less if that is all that fits and none was asked for
    problems: list[str]


def plan_cache(
    executables: Sequence[Executable], limits: StepLimits, memory: Memory, wishes: CacheWishes
) -> CachePlan:
    """Several models share the memory so that each holds the same number of contexts."""
    weight_bytes = sum(each.weight_bytes for each in executables)
    model_bytes = weight_bytes + sum(each.workspace_bytes for each in executables)
    left = memory.available - model_bytes
    problems = []

    def pages_for(num_tokens: int, each: Executable) -> int:
        return CacheLayout(0, each.pages.windows).pages_needed(num_tokens, limits.max_tokens)

    def bytes_for(num_tokens: int) -> int:
        return sum(pages_for(num_tokens, each) * each.pages.page_bytes for each in executables)

    whole = bytes_for(limits.max_context)
    if left <= 0:
        other_fix = "use a smaller or quantised model"
        if weight_bytes < memory.available:
            other_fix = "lower --max-num-seqs and --max-num-batched-tokens, which size the rest"
        problems.append(
            f"The model needs {describe_bytes(model_bytes)} of memory, "
            f"{describe_bytes(weight_bytes)} of it for weights, but only "
            f"{describe_bytes(memory.available)} is available: free some, or {other_fix}."
        )
    if wishes.kv_cache_memory_bytes is not None:
        budget, fix = wishes.kv_cache_memory_bytes, "raise --kv-cache-memory-bytes"
        if budget > left > 0:
            problems.append(
                f"--kv-cache-memory-bytes asks for {describe_bytes(budget)}, but only "
                f"{describe_bytes(left)} is available beside the model: lower it."
            )
    elif left <= 0:
        budget, fix = whole, "free some memory"
    else:
        budget, fix = _share(memory, model_bytes, wishes, whole, limits.max_sequences)

    context = bisect_right(range(1, limits.max_context + 1), budget, key=bytes_for)
    if context < limits.max_context:
        shortfall = (
            f"A context of {limits.max_context:,} tokens needs {describe_bytes(whole)} of KV "
            f"cache, and there is room for {describe_bytes(max(0, budget))}"
        )
        if context >= 2 and wishes.max_model_len is None:
            log.warning(f"{shortfall}: serving {context:,} tokens of context. For more, {fix}.")
        else:
            other_fix = f", or lower --max-model-len to {context}" if context >= 2 else ""
            problems.append(f"{shortfall}: {fix}{other_fix}.")
            budget, context = wishes.kv_cache_memory_bytes or whole, limits.max_context
    caches = [
        CacheLayout(budget * pages_for(context, each) // bytes_for(context), each.pages.windows)
        for each in executables
    ]
    return CachePlan(caches, context, problems)


def _share(
    memory: Memory, model_bytes: int, wishes: CacheWishes, context_bytes: int, sequences: int
) -> tuple[int, str]:
    """The bytes for a cache whose size the user left open, and how to get more."""
    left = memory.available - model_bytes
    largest = int(LARGEST_SHARE * left)
    if wishes.memory_utilization is None:
        usual = min(int(USUAL_SHARE * left), context_bytes * sequences)
        return min(max(usual, context_bytes), largest), "free some memory"
    asked = int(wishes.memory_utilization * memory.total) - model_bytes
    if asked <= largest:
        return asked, "raise --gpu-memory-utilization"
    log.warning(
        f"--gpu-memory-utilization {wishes.memory_utilization} is more than is safely "
        f"available: the KV cache gets {describe_bytes(largest)}."
    )
    return largest, "free some memory"

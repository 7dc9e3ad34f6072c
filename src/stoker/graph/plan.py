"""Sizes the KV cache and the context from the memory that is left beside the model."""

from __future__ import annotations

import logging
from bisect import bisect_right
from dataclasses import dataclass

from stoker.errors import StartError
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


def plan_cache(
    executable: Executable, limits: StepLimits, memory: Memory, wishes: CacheWishes
) -> tuple[CacheLayout, int]:
    """The pool, and the context: `limits.max_context`, or less if that is all that fits."""
    page_bytes, windows = executable.pages.page_bytes, executable.pages.windows
    model_bytes = executable.weight_bytes + executable.workspace_bytes
    left = memory.available - model_bytes
    if left <= 0:
        raise StartError(
            f"The model needs {describe_bytes(model_bytes)} of memory, but only "
            f"{describe_bytes(memory.available)} is available: free some, or use a smaller model."
        )

    def bytes_for(num_tokens: int) -> int:
        return CacheLayout(0, windows).pages_needed(num_tokens, limits.max_tokens) * page_bytes

    whole = bytes_for(limits.max_context)
    if wishes.kv_cache_memory_bytes is not None:
        budget, fix = wishes.kv_cache_memory_bytes, "raise --kv-cache-memory-bytes"
        if budget > left:
            raise StartError(
                f"--kv-cache-memory-bytes asks for {describe_bytes(budget)}, but only "
                f"{describe_bytes(left)} is available beside the model."
            )
    elif wishes.memory_utilization is not None:
        budget = int(wishes.memory_utilization * memory.total) - model_bytes
        fix = "raise --gpu-memory-utilization"
        if budget > LARGEST_SHARE * left:
            budget, fix = int(LARGEST_SHARE * left), "free some memory"
            log.warning(
                f"--gpu-memory-utilization {wishes.memory_utilization} is more than is safely "
                f"available: the KV cache gets {describe_bytes(budget)}."
            )
    else:
        usual = min(USUAL_SHARE * left, whole * limits.max_sequences)
        budget, fix = int(min(max(usual, whole), LARGEST_SHARE * left)), "free some memory"

    context = bisect_right(range(1, limits.max_context + 1), budget, key=bytes_for)
    if context < limits.max_context:
        shortfall = (
            f"A context of {limits.max_context:,} tokens needs {describe_bytes(whole)} of KV "
            f"cache, and there is room for {describe_bytes(max(0, budget))}"
        )
        if context < 2:
            raise StartError(f"{shortfall}: {fix}.")
        if wishes.max_model_len is not None:
            raise StartError(f"{shortfall}: {fix}, or lower --max-model-len to {context}.")
        log.warning(f"{shortfall}: serving {context:,} tokens of context. For more, {fix}.")
    return CacheLayout(budget // page_bytes, windows), context

"""Sizes the KV cache and the context from the memory that is left beside the model."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker.backends.base import Footprint
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.machine import Memory, describe_bytes

log = logging.getLogger("stoker")

# Cached prefixes fill the pool in the end, and other programs need memory too. So the cache takes
# half of what is left, and more only where a single full context needs it.
USUAL_SHARE = 0.5
LARGEST_SHARE = 0.9
# A card is usually there for the model alone. The driver takes more as kernels and graphs load.
USUAL_CARD_SHARE = 0.9
CARD_RESERVE_BYTES = 512 << 20
OWN_CONTEXT_BYTES = 1 << 30  # so much may be in use on a card that nobody else is using


@dataclass(frozen=True)
class CacheConfig:
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    memory_utilization: float | None = None  # of all memory, for weights, workspace and cache
    static_fraction: float | None = None  # of all memory, for weights and cache alone


@dataclass(frozen=True)
class CachePlan:
    """With problems, this is what was asked for, and not what the machine can give."""

    caches: list[CacheLayout]  # of each model
    context: int  # `limits.max_context`, or less if that is all that fits and none was asked for
    problems: list[str]


def plan_cache(
    executables: Sequence[Footprint], limits: StepLimits, memory: Memory, wishes: CacheConfig
) -> CachePlan:
    """Several models share the memory so that each holds the same number of contexts."""
    weight_bytes = sum(each.weight_bytes for each in executables)
    model_bytes = weight_bytes + sum(each.workspace_bytes for each in executables)
    left = memory.available - model_bytes
    problems = []

    def pages_for(num_tokens: int, each: Footprint) -> int:
        return CacheLayout(0, each.pages.groups).pages_needed(num_tokens, limits.max_tokens)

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
            f"{describe_bytes(memory.available)} is available{_others(memory)}: free some, or "
            f"{other_fix}."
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
        shares = _shares(wishes, weight_bytes, model_bytes)
        budget, fix = _budget(memory, model_bytes, shares, whole, limits.max_sequences)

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
        CacheLayout(budget * pages_for(context, each) // bytes_for(context), each.pages.groups)
        for each in executables
    ]
    return CachePlan(caches, context, problems)


class _Share(NamedTuple):
    flag: str
    fraction: float
    spent: int  # the bytes of it that are not for the cache


def _shares(wishes: CacheConfig, weight_bytes: int, model_bytes: int) -> list[_Share]:
    given = [
        ("--gpu-memory-utilization", wishes.memory_utilization, model_bytes),
        ("--mem-fraction-static", wishes.static_fraction, weight_bytes),
    ]
    return [_Share(flag, fraction, spent) for flag, fraction, spent in given if fraction]


def _budget(
    memory: Memory, model_bytes: int, shares: list[_Share], context_bytes: int, sequences: int
) -> tuple[int, str]:
    """The bytes for a cache whose size the user left open, and how to get more."""
    left = memory.available - model_bytes
    largest = max(0, left - CARD_RESERVE_BYTES) if memory.dedicated else int(LARGEST_SHARE * left)
    free_some = f"free some memory{_others(memory)}"

    def asked(share: _Share) -> int:
        return int(share.fraction * memory.total) - share.spent

    if not shares:
        usual = int(USUAL_SHARE * left)
        if memory.dedicated:
            usual = int(USUAL_CARD_SHARE * memory.total) - model_bytes
        usual = min(usual, context_bytes * sequences)
        if usual > largest and _others(memory):
            log.warning(
                f"The KV cache gets only {describe_bytes(largest)}{_others(memory)}, as with "
                f"--gpu-memory-utilization {_fraction(largest + model_bytes, memory)}."
            )
        return min(max(usual, context_bytes), largest), free_some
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
    used = memory.total - memory.available
    if not memory.dedicated or used <= OWN_CONTEXT_BYTES:
        return ""
    return f" ({describe_bytes(used)} of the card's {describe_bytes(memory.total)} is in use)"

"""The engine's figures, under the names of the server's /metrics and as a line of the log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stoker.engine.messages import EngineStats

# Each metric's field of `EngineStats`.
_GAUGES = {
    "num_requests_running": "num_running",
    "num_requests_waiting": "num_waiting",
    "kv_cache_usage_perc": "kv_cache_usage",
}
_COUNTERS = {
    "prefix_cache_queries": "prefix_cache_queries",
    "prefix_cache_hits": "prefix_cache_hits",
    "mm_cache_queries": "mm_cache_queries",
    "mm_cache_hits": "mm_cache_hits",
    "external_prefix_cache_hits": "num_restored_tokens",
    "num_preemptions": "num_preemptions",
    "spec_decode_num_drafts": "num_drafts",
    "spec_decode_num_draft_tokens": "num_draft_tokens",
    "spec_decode_num_accepted_tokens": "num_accepted_tokens",
}
_SHARES = {  # a part and its whole
    "prefix hits": ("prefix_cache_hits", "prefix_cache_queries"),
    "tile hits": ("mm_cache_hits", "mm_cache_queries"),
    "drafts kept": ("num_accepted_tokens", "num_draft_tokens"),
}


@dataclass
class Metric:
    """One series, as it was when it was read."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """A total since the start."""

    value: int


@dataclass
class Gauge(Metric):
    """A present value."""

    value: float


@dataclass
class Histogram(Metric):
    """Scripts test for this kind, though no metric here is one."""

    count: int
    sum: float
    buckets: dict[str, int]


@dataclass
class Vector(Metric):
    """Nor is any of this kind."""

    values: list[int]


def snapshot(model: str, stats: EngineStats, tokens: Mapping[str, int]) -> Iterator[Metric]:
    """`tokens` has the counters that the engine does not keep."""
    labels = {"model_name": model, "engine": "0"}
    for name, field in _GAUGES.items():
        yield Gauge(f"vllm:{name}", labels.copy(), getattr(stats, field))
    totals = {name: getattr(stats, field) for name, field in _COUNTERS.items()}
    for name, total in {**tokens, **totals}.items():
        yield Counter(f"vllm:{name}", labels.copy(), total)


def describe(stats: EngineStats, before: EngineStats, *, has_state: bool) -> str:
    """The queue and the caches. Shares and preemptions count from `before`."""

    def change(field: str) -> int:
        return int(getattr(stats, field) - getattr(before, field))

    parts = [
        f"requests: {stats.num_running} running, {stats.num_waiting} waiting",
        f"KV cache: {stats.kv_cache_usage:.1%} used",
    ]
    if has_state:
        parts.append(f"snapshots of state: {stats.num_snapshots}")
    for name, (part, whole) in _SHARES.items():
        if change(whole):
            parts.append(f"{name}: {change(part) / change(whole):.0%}")
    if preempted := change("num_preemptions"):
        parts.append(f"preemptions: {preempted}")
    return "; ".join(parts)

"""The periodic line about throughput, queue and cache."""

from __future__ import annotations

import asyncio
import logging
import time

from stoker.server.served import ServedModel
from stoker.server.service import Service


async def log_stats(service: Service, interval: float) -> None:
    """Logs the lines at each interval until cancelled. Rates are those of the last interval."""
    before = {served: _totals(served) for served in service.models}
    while True:
        await asyncio.sleep(interval)
        for served in service.models:
            now = _totals(served)
            changes = [new - old for new, old in zip(now, before[served], strict=True)]
            before[served] = now
            if line := _line(served, changes):
                name = f"{served.names[0]}: " if len(service.models) > 1 else ""
                logging.getLogger("stoker").info("%s%s", name, line)


def _line(served: ServedModel, changes: list[float]) -> str | None:
    seconds, read, written, queries, hits, drafted, accepted, preempted = changes
    stats = served.metrics.stats
    if not (read or written or stats.num_running or stats.num_waiting):
        return None
    parts = [
        f"Tokens/s: {read / seconds:,.1f} in, {written / seconds:,.1f} out",
        f"requests: {stats.num_running} running, {stats.num_waiting} waiting",
        f"KV cache: {stats.kv_cache_usage:.1%} used",
    ]
    if served.loaded and served.loaded.info.num_slots:
        parts.append(f"snapshots of state: {stats.num_snapshots}")
    if queries:
        parts.append(f"prefix hits: {hits / queries:.0%}")
    if drafted:
        parts.append(f"drafts kept: {accepted / drafted:.0%}")
    if preempted:
        parts.append(f"preemptions: {preempted}")
    return "; ".join(parts)


def _totals(served: ServedModel) -> tuple[float, ...]:
    metrics, stats = served.metrics, served.metrics.stats
    return (
        time.monotonic(),
        metrics.prompt_tokens,
        metrics.generation_tokens,
        stats.prefix_cache_queries,
        stats.prefix_cache_hits,
        stats.num_draft_tokens,
        stats.num_accepted_tokens,
        stats.num_preemptions,
    )

"""The periodic line about throughput, queue and cache."""

from __future__ import annotations

import asyncio
import logging
import time

from stoker.server.service import ServedModel


async def log_stats(served: ServedModel, interval: float) -> None:
    """Logs the line at each interval until cancelled. Rates are those of the last interval."""
    before = _totals(served)
    while True:
        await asyncio.sleep(interval)
        now, stats = _totals(served), served.model.stats
        seconds, read, written, queries, hits, drafted, accepted, preempted = (
            new - old for new, old in zip(now, before, strict=True)
        )
        before = now
        if not (read or written or stats.num_running or stats.num_waiting):
            continue
        parts = [
            f"Tokens/s: {read / seconds:,.1f} in, {written / seconds:,.1f} out",
            f"requests: {stats.num_running} running, {stats.num_waiting} waiting",
            f"KV cache: {stats.kv_cache_usage:.1%} used",
        ]
        if served.model.info.num_slots:
            parts.append(f"snapshots of state: {stats.num_snapshots}")
        if queries:
            parts.append(f"prefix hits: {hits / queries:.0%}")
        if drafted:
            parts.append(f"drafts kept: {accepted / drafted:.0%}")
        if preempted:
            parts.append(f"preemptions: {preempted}")
        logging.getLogger("stoker").info("%s", "; ".join(parts))


def _totals(served: ServedModel) -> tuple[float, ...]:
    metrics, stats = served.metrics, served.model.stats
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

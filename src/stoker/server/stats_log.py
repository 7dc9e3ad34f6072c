"""The periodic line about throughput, queue and cache."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import NamedTuple

from stoker.llm.metrics import describe
from stoker.llm.model import EngineStats
from stoker.server.served import ServedModel
from stoker.server.service import Service


class _Totals(NamedTuple):
    time: float
    read: int  # tokens
    written: int
    stats: EngineStats


async def log_stats(service: Service, interval: float) -> None:
    """Logs the lines at each interval until cancelled. Rates are those of the last interval."""
    before = {served: _totals(served) for served in service.models}
    while True:
        await asyncio.sleep(interval)
        for served in service.models:
            now = _totals(served)
            line, before[served] = _line(served, now, before[served]), now
            if line:
                name = f"{served.names[0]}: " if len(service.models) > 1 else ""
                logging.getLogger("stoker").info("%s%s", name, line)


def _line(served: ServedModel, now: _Totals, before: _Totals) -> str | None:
    seconds, stats = now.time - before.time, now.stats
    read, written = now.read - before.read, now.written - before.written
    if not (read or written or stats.num_running or stats.num_waiting):
        return None
    has_state = bool(served.loaded and served.loaded.info.num_slots)
    rates = f"Tokens/s: {read / seconds:,.1f} in, {written / seconds:,.1f} out"
    return f"{rates}; {describe(stats, before.stats, has_state=has_state)}"


def _totals(served: ServedModel) -> _Totals:
    metrics = served.metrics
    tokens = metrics.prompt_tokens, metrics.generation_tokens
    return _Totals(time.monotonic(), *tokens, metrics.stats)

"""The step of a start that takes memory: reads the weights of a plan's components."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.config.engine import EngineArgs
from stoker.contracts.runner import Runner
from stoker.loader.component import Component
from stoker.weights.source import Progress

_LOG_SECONDS = 5.0  # a log gets a line this often, in place of a bar
QUIET_SECONDS = 2.0


def load_component(
    args: EngineArgs,
    component: Component,
    replica: int = 0,
    abandoned: threading.Event | None = None,
) -> Runner:
    """Download and read one component's weights, mostly without the GIL.

    Several ranks or replicas are loaded by worker processes, which end as soon as the start is
    `abandoned`.
    """
    with loading_progress(component.parameters) as progress:
        if component.placement.processes > 1:
            from stoker.loader.ranks import start_ranks

            return start_ranks(args, component, replica, progress, abandoned)
        source, weight_cache = component.model.open_weights()
        [executable] = component.executables
        return executable.load(source, component.cache.num_pages, progress, weight_cache)


@contextmanager
def loading_progress(parameters: int) -> Iterator[Progress]:
    """A progress bar for a load, to which any thread may report.

    A quick load shows nothing, and does not pay for importing the bar.
    """
    began, done, bar = time.monotonic(), 0, None
    on_terminal, logged_at = bool(sys.stderr and sys.stderr.isatty()), began
    lock, is_over = threading.Lock(), False

    def advance(count: int) -> None:
        nonlocal done, bar, logged_at
        with lock:
            done += count
            if bar is not None:
                bar.update(count)
            elif not on_terminal:
                if (now := time.monotonic()) - logged_at > _LOG_SECONDS:
                    logged_at = now
                    print(f"Loading: {done / parameters:.0%}", file=sys.stderr, flush=True)
            elif time.monotonic() - began > QUIET_SECONDS and not is_over:
                from tqdm.auto import tqdm

                bar = tqdm(
                    desc="Loading",
                    total=parameters,
                    initial=done,
                    unit=" params",
                    unit_scale=True,
                )

    try:
        yield advance
    finally:
        with lock:
            is_over = True
            if bar is not None:
                bar.close()

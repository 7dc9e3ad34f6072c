"""A progress bar for loads that take long enough to need one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stoker.graph.backend import Progress

QUIET_SECONDS = 2.0


@contextmanager
def loading_progress(parameters: int) -> Iterator[Progress]:
    """A quick load shows nothing, and does not pay for importing the bar either."""
    began, done, bar = time.monotonic(), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() - began > QUIET_SECONDS:
            from tqdm.auto import tqdm

            bar = cleanup.enter_context(
                tqdm(
                    desc="Loading", total=parameters, initial=done, unit=" params", unit_scale=True
                )
            )

    with ExitStack() as cleanup:
        yield advance

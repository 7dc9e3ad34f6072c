"""Ending at once on Ctrl-C or SIGTERM, while there is nobody to say goodbye to."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def exit_now(_signal: int, _frame: FrameType | None) -> None:
    """An orderly exit would wait for threads that are in a download or in native code."""
    os._exit(0)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    before = {each: signal.signal(each, exit_now) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)

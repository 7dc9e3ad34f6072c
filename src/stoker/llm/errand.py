"""Work that runs on a thread for a caller who may stop waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

_caller_left: ContextVar[threading.Event] = ContextVar("caller_left")

Result = TypeVar("Result")


@contextmanager
def errand(work: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """The work, to be run on any thread. Its caller has left once this block ends."""
    context, left = copy_context(), threading.Event()
    context.run(_caller_left.set, left)
    try:
        yield partial(context.run, work)
    finally:
        left.set()


def has_caller_left() -> bool:
    """For work that waits, and should give way to others once nobody wants its result."""
    left = _caller_left.get(None)
    return left is not None and left.is_set()

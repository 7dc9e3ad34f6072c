"""The two ways to give a request up: by an abort of its id, and by no longer waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

_caller_left: ContextVar[threading.Event] = ContextVar("caller_left")

Result = TypeVar("Result")


class Aborts:
    """What to stop for each request id, which several requests may share. Safe on any thread."""

    def __init__(self) -> None:
        self._stops: dict[str, set[Callable[[], object]]] = {}
        self._lock = threading.RLock()  # the garbage collector may end a block anywhere

    @contextmanager
    def calling(self, stop: Callable[[], object], request_id: str) -> Iterator[None]:
        """Within the block, an abort of this id calls `stop`, on any thread."""
        with self._lock:
            self._stops.setdefault(request_id, set()).add(stop)
        try:
            yield
        finally:
            with self._lock:
                stops = self._stops.get(request_id, set())
                stops.discard(stop)
                if not stops:
                    self._stops.pop(request_id, None)

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            with self._lock:
                stops = self._stops.pop(request_id, ())
            for stop in stops:
                stop()


@contextmanager
def cancellable(work: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """The work, to be run on any thread. For it, `has_caller_left` is true after this block."""
    context, left = copy_context(), threading.Event()
    context.run(_caller_left.set, left)
    try:
        yield partial(context.run, work)
    finally:
        left.set()


def has_caller_left() -> bool:
    """Whether nobody wants the result of the running work, which should then stop waiting."""
    left = _caller_left.get(None)
    return left is not None and left.is_set()

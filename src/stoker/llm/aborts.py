"""Finds what to stop for a request id, at a cost that does not grow with the queue."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class Aborts:
    """Safe on any thread. Several requests may have one id."""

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

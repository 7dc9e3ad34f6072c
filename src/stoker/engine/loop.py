"""The engine's thread: take messages, run a step, report, and again."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from stoker.engine.messages import Report, Request
from stoker.engine.scheduler import Scheduler
from stoker.engine.speculation import Speculator
from stoker.errors import EngineError
from stoker.graph.runner import CacheLayout, Runner, StepLimits

logger = logging.getLogger("stoker")


class Engine:
    """Runs requests on a thread of its own, which sleeps while there are none.

    Any thread may call any method. None takes a lock, so `close` is safe in a finalizer, which the
    garbage collector may run anywhere. `on_report` runs on the engine's thread and is kept alive
    by it: an owner that closes the engine from a finalizer must not be reachable from `on_report`.
    """

    def __init__(
        self,
        runner: Runner,
        cache: CacheLayout,
        limits: StepLimits,
        *,
        prefix_caching: bool,
        by_priority: bool,
        on_report: Callable[[Report], None],
        speculator: Speculator | None = None,
    ) -> None:
        self.failure: BaseException | None = None
        self._runner = runner
        self._speculator = speculator
        self._scheduler = Scheduler(
            cache,
            limits,
            prefix_caching=prefix_caching,
            by_priority=by_priority,
            speculator=speculator,
        )
        self._on_report = on_report
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run between steps, in order
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="stoker-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        """Queue requests together. Either this raises, or each of them gets a last update."""
        # The thread may be stopping at this very moment. Whoever empties the parcel, an atomic
        # act, answers for the requests.
        parcel = [tuple(requests)]
        if not self._stopping:
            self._inbox.put(partial(self._unpack, parcel))
        if self._stopping and _take(parcel) is not None:
            raise EngineError(self._why_stopped()) from self.failure

    def abort(self, ids: Iterable[int]) -> None:
        """End requests before the next step. Ids that are not live are ignored."""
        if not self._stopping:
            self._inbox.put(partial(self._scheduler.abort, tuple(ids)))

    def reset_prefix_cache(self) -> None:
        """Forget the cached prefixes before the next step. Running requests keep their pages."""
        if not self._stopping:
            self._inbox.put(self._scheduler.reset_prefix_cache)

    def close(self) -> None:
        """Abort what is left and close the runner. Waits for that, but on the engine's thread."""
        if not self._stopping:
            self._stopping = True
            self._inbox.put(lambda: None)  # wakes the thread
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._turn()
        except BaseException as error:
            self.failure = error
            self._stopping = True
            logger.exception("The engine has stopped on an error.")
        try:
            self._read_inbox()
            if self.failure is None:
                report = self._scheduler.last_report("abort", None)
            else:
                report = self._scheduler.last_report("error", self._why_stopped())
            if report.updates:
                self._on_report(report)
        except Exception:
            logger.exception("The engine could not end its remaining requests.")
        finally:
            self._runner.close()
            if self._speculator:
                self._speculator.drafter.close()

    def _turn(self) -> None:
        scheduler = self._scheduler
        if not scheduler.has_work:
            self._inbox.get()()
        self._read_inbox()
        if scheduler.has_updates:  # of aborts, which should not wait for a long step
            self._on_report(scheduler.report())
        if scheduler.has_work and not self._stopping:
            if batch := scheduler.schedule():
                self._runner.submit(batch)
            elif not scheduler.num_in_flight:
                raise RuntimeError("A request needs more pages than the whole cache has.")
            if not (batch and scheduler.has_room):
                scheduler.complete(self._runner.collect())
                self._on_report(scheduler.report())

    def _read_inbox(self) -> None:
        # Only what is there now, so that a flood of messages cannot hold up the next step.
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _unpack(self, parcel: list[tuple[Request, ...]]) -> None:
        self._scheduler.add(_take(parcel) or ())

    def _why_stopped(self) -> str:
        if self.failure is None:
            return "The engine has been shut down."
        return f"The engine has stopped on an error ({self.failure!r})."


def _take(parcel: list[tuple[Request, ...]]) -> tuple[Request, ...] | None:
    with suppress(IndexError):
        return parcel.pop()
    return None

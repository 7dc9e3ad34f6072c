"""The engine's thread: take messages, run a step, report, and again."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, StepLimits, Tag, Watched
from stoker.engine.messages import Report, Request, Update
from stoker.engine.pacing import Pacer
from stoker.engine.scheduler import Scheduler
from stoker.engine.spec_decode.speculator import Speculator
from stoker.engine.stepper import Stepper
from stoker.errors import EngineError

if TYPE_CHECKING:
    from stoker.engine.cache.disk import BlockStore, DiskCache

logger = logging.getLogger("stoker")

# What becomes of the requests that are there: they end now, run to their end, or stand still.
PauseMode = Literal["abort", "wait", "keep"]
Result = TypeVar("Result")

SHUT_DOWN = "The engine has been shut down."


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
        pacer: Pacer | None = None,
        store: BlockStore | None = None,
    ) -> None:
        self.failure: BaseException | None = None
        self.step_began: float | None = None  # `time.monotonic()`, while the runner is at work
        self._clock: int | None = None
        self._runner = runner
        self._speculator = speculator
        self._scheduler = Scheduler(
            cache,
            limits,
            prefix_caching=prefix_caching,
            by_priority=by_priority,
            speculator=speculator,
            pacer=pacer,
            store=store,
        )
        self._stepper = Stepper(runner, self._scheduler)
        self._on_report = on_report
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run between steps, in order
        self._stopping = False
        self._pause: PauseMode | None = None
        self._held: dict[int, Request] = {}  # came during the pause
        self._pausing: list[Future[None]] = []
        self._refusal: str | None = None
        if isinstance(runner, Watched):
            runner.watch(lambda error: self._inbox.put(partial(self._fail, error)))
        self._thread = threading.Thread(target=self._run, name="stoker-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        """Queue requests together. Either this raises, or each of them gets a last update."""
        # The thread may be stopping at this very moment. Both threads try to pop the requests
        # from the list, which is atomic, and the one that gets them must end them.
        handoff = [tuple(requests)]
        if not self._stopping:
            self._inbox.put(partial(self._unpack, handoff))
        if self._stopping and _take(handoff) is not None:
            raise EngineError(self.why_stopped()) from self.failure

    def abort(self, ids: Iterable[int]) -> None:
        """End requests before the next step. Ids that are not live are ignored."""
        if not self._stopping:
            self._inbox.put(partial(self._abort, tuple(ids)))

    def reset_prefix_cache(self) -> None:
        """Forget the cached prefixes before the next step. Running requests keep their pages."""
        if not self._stopping:
            self._inbox.put(self._scheduler.reset_prefix_cache)

    def pause(self, mode: PauseMode) -> Future[None]:
        """New requests wait for `resume`. The future is done once no more steps will run."""
        return self._ask(partial(self._begin_pause, mode))

    def resume(self, refusal: str | None = None) -> Future[None]:
        """A pause that is still waiting for its requests ends too.

        With a `refusal`, each request that has not begun fails with it, until the next `resume`.
        """
        return self._ask(partial(self._end_pause, refusal))

    def drop_cache(self) -> Future[None]:
        """Nothing that was computed before this is used after it."""
        return self.call(lambda _: self._scheduler.drop_cache())

    def sleep(self, tags: Collection[Tag]) -> Future[None]:
        """During a pause, after `drop_cache`. A draft model sleeps too, and keeps its weights."""

        def work(runner: Runner) -> None:
            runner.sleep(tags)
            if self._speculator:
                self._speculator.drafter.sleep(tags)

        return self.call(work)

    def wake(self, tags: Collection[Tag]) -> Future[None]:
        def work(runner: Runner) -> None:
            runner.wake(tags)
            if self._speculator:
                self._speculator.drafter.wake(tags)

        return self.call(work)

    def call(self, work: Callable[[Runner], Result]) -> Future[Result]:
        """Do `work` on the engine's thread, with no step in flight. Its errors stop nothing."""

        def run(future: Future[Result]) -> None:
            self._drain()
            try:
                future.set_result(self._timed(partial(work, self._runner)))
            except Exception as error:
                # Behind any news of the runner's death, so that the asker can tell the two apart.
                self._inbox.put(partial(future.set_exception, error))

        return self._ask(run)

    def processor_seconds(self) -> float:
        """How long the engine's thread has computed; 0 where the system does not say."""
        with suppress(OSError):  # it has ended
            return 0.0 if self._clock is None else time.clock_gettime(self._clock)
        return 0.0

    def why_stopped(self) -> str:
        if self.failure is None:
            return SHUT_DOWN
        if isinstance(self.failure, EngineError):
            return str(self.failure)
        return f"The engine has stopped on an error ({self.failure!r})."

    def close(self) -> None:
        """Abort what is left and close the runner. Waits for that, but on the engine's thread."""
        if not self._stopping:
            self._stopping = True
            self._inbox.put(lambda: None)  # wakes the thread
        if threading.current_thread() is not self._thread:
            self.join()

    def join(self) -> None:
        """Wait until it has been closed, or has failed."""
        self._thread.join()

    def _run(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            while not self._stopping:
                self._turn()
        except BaseException as error:
            self.failure = error
            self._stopping = True
            logger.error(self.why_stopped(), exc_info=not isinstance(error, EngineError))
        try:
            self._read_inbox()
            self._scheduler.add(self._held.values())
            for future in self._pausing:
                self._refuse(future)
            if self.failure is None:
                report = self._scheduler.last_report("abort", None)
            else:
                report = self._scheduler.last_report("error", self.why_stopped())
            if report.updates:
                self._on_report(report)
        except Exception:
            logger.exception("The engine could not end its remaining requests.")
        finally:
            self._close_disk()
            self._runner.close()
            if self._speculator:
                self._speculator.drafter.close()

    @property
    def _has_step(self) -> bool:
        return self._scheduler.has_work and self._pause != "keep"

    def _turn(self) -> None:
        disk = self._scheduler.disk
        if not self._has_step:
            self._settle_pause()
            while disk and disk.has_work and self._inbox.empty():
                self._exchange(disk, waits=True)
            self._inbox.get()()
        self._read_inbox()
        if self._scheduler.has_updates:  # of aborts, which should not wait for a long step
            self._report()
        if self._has_step and not self._stopping and self._timed(self._stepper.advance):
            self._report()
        if disk and disk.has_work and (disk.is_due or not self._scheduler.num_in_flight):
            self._exchange(disk, waits=False)

    def _exchange(self, disk: DiskCache, *, waits: bool) -> None:
        self._drain()
        disk.exchange(self._runner, waits=waits)

    def _close_disk(self) -> None:
        if disk := self._scheduler.disk:
            is_sound = self.failure is None and not self._scheduler.num_in_flight
            with suppress(EngineError):
                disk.close(self._runner if is_sound else None)

    def _drain(self) -> None:
        if self._scheduler.num_in_flight:
            self._timed(self._stepper.drain)
            self._report()

    def _timed(self, work: Callable[[], Result]) -> Result:
        self.step_began = time.monotonic()
        try:
            return work()
        finally:
            self.step_began = None

    def _report(self, refused: Iterable[Update] = ()) -> None:
        report = self._scheduler.report()
        report.updates += refused
        report.stats.num_waiting += len(self._held)
        self._on_report(report)

    def _read_inbox(self) -> None:
        # Only what is there now, so that a flood of messages cannot hold up the next step.
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _unpack(self, handoff: list[tuple[Request, ...]]) -> None:
        requests = _take(handoff) or ()
        if self._pause is None or self._stopping:
            self._admit(requests)
        else:
            self._held |= {request.id: request for request in requests}
            self._report()

    def _admit(self, requests: Iterable[Request]) -> None:
        if (error := self._refusal) is None:
            self._scheduler.add(requests)
        else:
            self._report(Update(r.id, [], finish_reason="error", error=error) for r in requests)

    def _abort(self, ids: Sequence[int]) -> None:
        self._scheduler.add(self._held.pop(each) for each in ids if each in self._held)
        self._scheduler.abort(ids)

    def _fail(self, error: EngineError) -> None:
        if not self._stopping:
            raise error

    def _ask(self, answer: Callable[[Future[Result]], None]) -> Future[Result]:
        """Either `answer` gets the future, or it fails because the engine has stopped."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # an asker that leaves cannot take it back
        handoff = [True]  # as in `add`

        def deliver() -> None:
            if not _take(handoff):
                return
            try:
                if self._stopping:
                    self._refuse(future)
                else:
                    answer(future)
            except BaseException as error:
                self.failure = error
                self._refuse(future)
                raise

        self._inbox.put(deliver)
        if self._stopping and _take(handoff):
            self._refuse(future)
        return future

    def _refuse(self, future: Future[Any]) -> None:
        future.set_exception(EngineError(self.why_stopped()))

    def _begin_pause(self, mode: PauseMode, future: Future[None]) -> None:
        self._drain()
        if mode == "abort":
            self._scheduler.abort_all()
        self._pause = mode
        self._pausing.append(future)

    def _settle_pause(self) -> None:
        while self._pausing:
            self._pausing.pop().set_result(None)

    def _end_pause(self, refusal: str | None, future: Future[None]) -> None:
        self._settle_pause()
        held, self._held = self._held, {}
        self._pause, self._refusal = None, refusal
        self._admit(held.values())
        future.set_result(None)


def _take(handoff: list[Result]) -> Result | None:
    with suppress(IndexError):
        return handoff.pop()
    return None

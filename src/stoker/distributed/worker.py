"""The worker of one rank, which runs commands on one thread and sends heartbeats on another."""

from __future__ import annotations

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, cast

from stoker.contracts.batch import Sample
from stoker.contracts.runner import Block, Drafting, Guessing, Overlapping, Runner
from stoker.distributed.wire import BatchReader, Changes
from stoker.errors import StartError, StokerError
from stoker.weights.source import Progress

HEARTBEAT_SECONDS = 0.5
TIMEOUT_SECONDS = 5  # for a worker that sends no heartbeat, or stands still in a step


# Where the ranks find each other: in a file that all have open, or at an address of rank 0.
Rendezvous = int | tuple[str, int]


class WorkerInfo(NamedTuple):
    """What a worker knows of its place among the others."""

    rank: int
    gpu: int  # among those that this process sees
    rendezvous: Rendezvous


class RankLoader(Protocol):
    """Loads the model in a worker. It is pickled, and sent to each."""

    def load(self, worker: WorkerInfo, progress: Progress) -> tuple[Runner, object]:
        """The rank's runner, and its link to the others, which may have an `is_waiting`."""


class Heartbeat(NamedTuple):
    """A worker's sign of life, with what has happened since the last."""

    loaded: int = 0  # parameters, since the last heartbeat
    notices: tuple[tuple[int, str], ...] = ()  # log levels and messages
    failure: str | StartError | None = None  # text completes a sentence about the rank
    is_dead: bool = False


class Worker:
    """Holds one rank's runner, in a child process or a Ray actor."""

    def __init__(self, rank: int, gpu: int) -> None:
        self._rank, self._gpu = rank, gpu
        self._runner: Runner
        self._link: object = None
        self._reader = BatchReader()
        self._outbox: SimpleQueue[int | tuple[int, str]] = SimpleQueue()
        self._failure: str | StartError | None = None
        self._has_failed = threading.Event()
        self._clock: Callable[[], float] | None = None  # of the thread that runs commands
        self._in_step, self._step_seconds = False, 0.0
        self._last_reading, self._still_seconds = 0.0, 0.0
        logger = logging.getLogger("stoker")
        logger.handlers, logger.propagate = [LogForwarder(self._outbox.put)], False

    def execute(self, command: str, arguments: tuple[Any, ...]) -> Any:
        """Run a command, which names one of the methods below. After a failure, only raise."""
        if self._failure is not None:
            raise StokerError("This rank has failed.")
        self._step_seconds = 0.0
        self._in_step = command not in ("load", "call", "close")
        try:
            return getattr(self, f"_{command}")(*arguments)
        except Exception as error:
            if not isinstance(error, StokerError):
                self._outbox.put((logging.DEBUG, traceback.format_exc()))
            self._fail(error if isinstance(error, StartError) else f"has failed ({error!r})")
            raise
        finally:
            self._in_step = False

    def _load(self, loader: RankLoader, rendezvous: Rendezvous, log_level: int) -> None:
        logging.getLogger("stoker").setLevel(log_level)
        worker = WorkerInfo(self._rank, self._gpu, rendezvous)
        self._runner, self._link = loader.load(worker, self._outbox.put)
        if hasattr(time, "pthread_getcpuclockid"):
            clock = time.pthread_getcpuclockid(threading.get_ident())
            self._clock = lambda: time.clock_gettime(clock)

    def _step(self, changes: Changes) -> list[Sample]:
        self._submit(changes)
        return self._collect()

    def _submit(self, changes: Changes) -> None:
        self._runner.submit(self._reader.read(changes))

    def _begin(self, changes: Changes) -> None:
        cast(Overlapping, self._runner).begin(self._reader.read(changes))

    def _finish(self, changes: Changes) -> None:
        cast(Overlapping, self._runner).finish(self._reader.read(changes))

    def _collect(self) -> list[Sample]:
        return self._runner.collect()

    def _draft(self, changes: Changes) -> list[list[int]]:
        return cast(Drafting, self._runner).draft(self._reader.read(changes))

    def _guess(self, changes: Changes, counts: Sequence[int]) -> None:
        cast(Guessing, self._runner).guess(self._reader.read(changes), counts)

    def _guesses(self) -> list[list[int]]:
        return cast(Guessing, self._runner).guesses()

    def _write_cache(self, parts: Mapping[Block, Sequence[bytes]]) -> None:
        self._runner.write_cache({block: each[self._rank] for block, each in parts.items()})

    def _call(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, StokerError | None]:
        try:
            return getattr(self._runner, method)(*arguments), None
        except StokerError as refusal:
            return None, refusal

    def _close(self) -> None:
        self._runner.close()
        await_cache_files()

    def heartbeat(self) -> Heartbeat:
        """The next heartbeat, after `HEARTBEAT_SECONDS`, or at once on a failure."""
        self._has_failed.wait(HEARTBEAT_SECONDS)
        if self._is_stuck():
            self._fail(f"has stood still in a step for {TIMEOUT_SECONDS} seconds")
        self._step_seconds += HEARTBEAT_SECONDS * self._in_step
        if self._step_seconds > (limit := getattr(self._link, "patience_seconds", math.inf)):
            self._fail(f"has waited {limit:.0f} seconds for its GPU")
        failure = self._failure  # first, so that all that was said before it goes with it
        outbox = [self._outbox.get() for _ in range(self._outbox.qsize())]
        loaded = sum(each for each in outbox if isinstance(each, int))
        return Heartbeat(loaded, tuple(each for each in outbox if isinstance(each, tuple)), failure)

    def _is_stuck(self) -> bool:
        """Whether a step has stood still too long.

        It may take any time, so long as it uses the processor or waits for another rank.
        """
        reading = self._clock() if self._clock else time.monotonic()
        is_still = self._in_step and reading == self._last_reading
        is_still = is_still and not getattr(self._link, "is_waiting", False)
        self._last_reading = reading
        self._still_seconds = self._still_seconds + HEARTBEAT_SECONDS if is_still else 0
        return self._still_seconds >= TIMEOUT_SECONDS

    def _fail(self, failure: str | StartError) -> None:
        self._failure = self._failure or failure
        self._has_failed.set()


def await_cache_files() -> None:
    """Before a process ends, as its packed weights may still be on their way to the disk."""
    for thread in threading.enumerate():
        if thread.name == "stoker-cache":
            thread.join()


class LogForwarder(logging.Handler):
    """Passes on a child's log, as levels and messages."""

    def __init__(self, send: Callable[[tuple[int, str]], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send((record.levelno, self.format(record)))

"""One rank, wherever it lives: it obeys orders on one thread, and gives its pulse on another."""

from __future__ import annotations

import logging
import threading
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from stoker.contracts.batch import Sample
from stoker.contracts.runner import Runner
from stoker.distributed.wire import BatchReader, Changes
from stoker.errors import StartError, StokerError
from stoker.weights.source import Progress

PULSE_SECONDS = 0.5
PATIENCE_SECONDS = 5  # with a rank that gives no pulse, or that stands still in a step


# Where the ranks find each other: in a file that all have open, or at an address of rank 0.
Meeting = int | tuple[str, int]


class Seat(NamedTuple):
    rank: int
    card: int  # among those that this process sees
    meeting: Meeting


class Recipe(Protocol):
    """Pickled, and followed by each rank."""

    def load(self, seat: Seat, progress: Progress) -> tuple[Runner, object]:
        """The rank's runner, and its link. That may say in `is_waiting` when it is."""


class Pulse(NamedTuple):
    loaded: int = 0  # parameters, since the last pulse
    notices: tuple[tuple[int, str], ...] = ()  # log levels and messages
    failure: str | StartError | None = None  # text goes on from the rank's name
    is_dead: bool = False


class Rank:
    def __init__(self, number: int, card: int) -> None:
        self._number, self._card = number, card
        self._runner: Runner
        self._link: object = None
        self._reader = BatchReader()
        self._news: SimpleQueue[int | tuple[int, str]] = SimpleQueue()
        self._failure: str | StartError | None = None
        self._has_failed = threading.Event()
        self._clock: Callable[[], float] | None = None  # of the thread that obeys
        self._in_step = False
        self._last_reading, self._still_seconds = 0.0, 0.0
        logger = logging.getLogger("stoker")
        logger.handlers, logger.propagate = [_Forwarder(self._news)], False

    def obey(self, order: str, arguments: tuple[Any, ...]) -> Any:
        """An order is the name of one of the methods below. After a failure, this only raises."""
        if self._failure is not None:
            raise StokerError("This rank has failed.")
        self._in_step = order in ("step", "submit", "collect")
        try:
            return getattr(self, f"_{order}")(*arguments)
        except Exception as error:
            if not isinstance(error, StokerError):
                self._news.put((logging.DEBUG, traceback.format_exc()))
            self._fail(error if isinstance(error, StartError) else f"has failed ({error!r})")
            raise
        finally:
            self._in_step = False

    def _load(self, recipe: Recipe, meeting: Meeting, log_level: int) -> None:
        logging.getLogger("stoker").setLevel(log_level)
        seat = Seat(self._number, self._card, meeting)
        self._runner, self._link = recipe.load(seat, self._news.put)
        if hasattr(time, "pthread_getcpuclockid"):
            clock = time.pthread_getcpuclockid(threading.get_ident())
            self._clock = lambda: time.clock_gettime(clock)

    def _step(self, changes: Changes) -> list[Sample]:
        self._submit(changes)
        return self._collect()

    def _submit(self, changes: Changes) -> None:
        self._runner.submit(self._reader.read(changes))

    def _collect(self) -> list[Sample]:
        return self._runner.collect()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, StokerError | None]:
        try:
            return getattr(self._runner, method)(*arguments), None
        except StokerError as refusal:
            return None, refusal

    def _close(self) -> None:
        self._runner.close()
        for thread in threading.enumerate():
            if thread.name == "stoker-cache":  # the packed weights are still being saved
                thread.join()

    def pulse(self) -> Pulse:
        """Takes `PULSE_SECONDS`, but returns at once on a failure."""
        self._has_failed.wait(PULSE_SECONDS)
        if self._is_stuck():
            self._fail(f"has stood still in a step for {PATIENCE_SECONDS} seconds")
        failure = self._failure  # first, so that all that was said before it goes with it
        news = [self._news.get() for _ in range(self._news.qsize())]
        loaded = sum(each for each in news if isinstance(each, int))
        return Pulse(loaded, tuple(each for each in news if isinstance(each, tuple)), failure)

    def _is_stuck(self) -> bool:
        """A step may take any time, so long as it uses the processor or waits for another rank."""
        reading = self._clock() if self._clock else time.monotonic()
        is_still = self._in_step and reading == self._last_reading
        is_still = is_still and not getattr(self._link, "is_waiting", False)
        self._last_reading = reading
        self._still_seconds = self._still_seconds + PULSE_SECONDS if is_still else 0
        return self._still_seconds >= PATIENCE_SECONDS

    def _fail(self, failure: str | StartError) -> None:
        self._failure = self._failure or failure
        self._has_failed.set()


class _Forwarder(logging.Handler):
    def __init__(self, news: SimpleQueue[int | tuple[int, str]]) -> None:
        super().__init__()
        self._news = news

    def emit(self, record: logging.LogRecord) -> None:
        self._news.put((record.levelno, record.getMessage()))

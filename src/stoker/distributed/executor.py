"""The runner that the engine sees: it passes each step to all the ranks, and watches over them."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from stoker.contracts.batch import Batch, Sample
from stoker.contracts.runner import Tag
from stoker.distributed.wire import BatchWriter
from stoker.distributed.worker import PATIENCE_SECONDS, PULSE_SECONDS, Meeting, Pulse, Recipe
from stoker.errors import EngineError, StartError, StokerError
from stoker.graph.shard import Layout
from stoker.weights.source import Progress, WeightValues

log = logging.getLogger("stoker")

SILENT = f"has given no sign of life for {PATIENCE_SECONDS} seconds"
# An import can hold up a pulse for any time, so silence while loading is only remarked on.
LOADING_PATIENCE_SECONDS = 30


class Lost(Exception):
    """A rank cannot be reached. Its pulse will tell why."""


class Crew(Protocol):
    """The ranks' processes or actors. One thread takes pulses, and another does the rest."""

    meeting: Meeting

    def place(self, rank: int) -> str:
        """Such as its process id, for messages."""

    def tell(self, order: str, arguments: tuple[Any, ...], answering: Sequence[int]) -> None:
        """Has every rank obey, in the order of these calls, and does not wait for that."""

    def answer(self, rank: int) -> Any:
        """Waits for its oldest."""

    def pulses(self, seconds: float) -> list[tuple[int, Pulse]]:
        """Waits at most so long for the first. One that has a failure is its rank's last."""

    def kill(self) -> None:
        """From any thread. Whoever waits for a rank gets `Lost`."""

    def release(self) -> None:
        """After `kill`."""


class RankGroup:
    """One rank's failure ends them all, since each has a part of every sequence's cache."""

    def __init__(
        self,
        crew: Crew,
        layout: Layout,
        recipe: Recipe,
        progress: Progress,
        *,
        async_scheduling: bool,
        abandoned: threading.Event | None = None,  # lets another thread end the loading
    ) -> None:
        self._crew, self._progress = crew, progress
        self._async_scheduling, self._abandoned = async_scheduling, abandoned
        self._ranks = range(layout.ranks)
        self._speaker = layout.ranks - layout.tensor  # the last stage's ranks all draw alike
        self._writer = BatchWriter()
        self._failure: StokerError | None = None
        self._on_failure: Callable[[EngineError], None] | None = None
        self._is_loaded = self._is_closed = False
        self._heard: set[str] = set()
        self._watcher = threading.Thread(target=self._watch, name="stoker-ranks", daemon=True)
        self._watcher.start()
        try:
            self._ask_all("load", recipe, crew.meeting, log.getEffectiveLevel())
        except BaseException:
            self._end()
            raise
        self._is_loaded = True

    def submit(self, batch: Batch) -> None:
        # A stage must be through with one step before it waits for the next.
        order, answering = ("submit", []) if self._async_scheduling else ("step", [self._speaker])
        try:
            self._tell(order, (self._writer.write(batch),), answering)
        except StokerError:
            raise
        except Exception as error:  # the ranks' copies may lack changes, so no step can follow
            raise EngineError(f"A step could not be sent to the ranks ({error!r}).") from error

    def collect(self) -> list[Sample]:
        if self._async_scheduling:
            self._tell("collect", (), [self._speaker])
        samples: list[Sample] = self._answer(self._speaker)
        return samples

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of every rank's runner, with no step in flight, and gives the results.

        A `StokerError` is raised here, and the ranks carry on. Any other error ends them.
        """
        results, refusals = zip(*self._ask_all("call", method, arguments), strict=True)
        for refusal in filter(None, refusals):
            raise refusal
        return list(results)

    def write(self, values: WeightValues) -> None:
        self.call("write", values)

    def forget_weights(self) -> None:
        self.call("forget_weights")

    def sleep(self, tags: Collection[Tag]) -> None:
        self.call("sleep", tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self.call("wake", tags)

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        self._on_failure = on_failure
        self._report()

    def close(self) -> None:
        if self._is_closed:
            return
        self._on_failure = None
        try:
            self._ask_all("close")
        except StokerError:
            pass  # they are gone already
        finally:
            self._end()

    def _end(self) -> None:
        self._is_closed = True
        self._crew.kill()
        self._watcher.join()
        self._crew.release()

    def _ask_all(self, order: str, *arguments: Any) -> list[Any]:
        self._tell(order, arguments, self._ranks)
        return [self._answer(rank) for rank in self._ranks]

    def _tell(self, order: str, arguments: tuple[Any, ...], answering: Sequence[int]) -> None:
        try:
            self._crew.tell(order, arguments, answering)
        except Lost as lost:
            raise self._verdict(lost) from None

    def _answer(self, rank: int) -> Any:
        try:
            return self._crew.answer(rank)
        except Lost as lost:
            raise self._verdict(lost) from None

    def _verdict(self, lost: Lost) -> StokerError:
        self._watcher.join(3 * PATIENCE_SECONDS)
        return self._failure or EngineError(f"The ranks cannot be reached ({lost}).")

    def _watch(self) -> None:
        silence, is_loading = [0.0 for _ in self._ranks], True
        while not self._is_closed:
            if is_loading and self._is_loaded:
                silence, is_loading = [0.0 for _ in self._ranks], False
            began = time.monotonic()
            pulses = self._take_pulses(PULSE_SECONDS)
            # This process may have been suspended with the ranks, and that time does not count.
            waited = min(time.monotonic() - began, 2 * PULSE_SECONDS)
            silence = [0 if rank in pulses else silence[rank] + waited for rank in self._ranks]
            quietest = silence.index(longest := max(silence))
            if any(pulse.failure for pulse in pulses.values()):
                return self._fail(*self._culprit(pulses))
            if longest > PATIENCE_SECONDS and not is_loading:
                return self._fail(quietest, SILENT)
            if is_loading and self._abandoned and self._abandoned.is_set():
                return self._fail(quietest, "was stopped while it loaded")
            if longest > LOADING_PATIENCE_SECONDS:
                self._say(
                    logging.WARNING,
                    f"{self._name(quietest)} has given no sign of life for "
                    f"{LOADING_PATIENCE_SECONDS} seconds, and the start still waits for it.",
                )
        return None

    def _take_pulses(self, seconds: float) -> dict[int, Pulse]:
        pulses = dict(self._crew.pulses(seconds))
        for pulse in pulses.values():
            if pulse.loaded and not self._is_loaded:
                self._progress(pulse.loaded)
            for level, message in pulse.notices:
                self._say(level, message)
        return pulses

    def _say(self, level: int, message: str) -> None:
        if message not in self._heard:  # ranks tend to say the same
            self._heard.add(message)
            log.log(level, "%s", message)

    def _name(self, rank: int) -> str:
        return f"Rank {rank} ({self._crew.place(rank)})"

    def _culprit(self, pulses: dict[int, Pulse]) -> tuple[int, str | StartError]:
        """A death makes others fail, and their news may come first. So all must be heard from."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        failures: dict[int, str | StartError] = {}
        beats: Counter[int] = Counter()
        while True:
            for rank, pulse in pulses.items():
                if pulse.failure:
                    failures[rank] = pulse.failure
                if pulse.is_dead:
                    return rank, failures[rank]
            beats.update(pulses.keys())
            # One pulse may have been on its way since before the death.
            unheard = [rank for rank in self._ranks if rank not in failures and beats[rank] < 2]
            is_late = time.monotonic() > deadline
            if unheard and is_late and self._is_loaded:
                return unheard[0], SILENT
            if not unheard or is_late:
                return next(iter(failures.items()))
            pulses = self._take_pulses(PULSE_SECONDS)

    def _fail(self, rank: int, failure: str | StartError) -> None:
        if self._is_closed:
            return
        sentence = f"{self._name(rank)} {failure}."
        if isinstance(failure, StartError):
            self._failure = failure
        else:
            self._failure = EngineError(sentence) if self._is_loaded else StartError(sentence)
        self._crew.kill()
        self._report()

    def _report(self) -> None:
        if (on_failure := self._on_failure) and self._failure:
            on_failure(EngineError(str(self._failure)))

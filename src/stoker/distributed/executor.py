"""The executor: a runner that sends each step to the workers of all ranks, and watches them."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from stoker.contracts.batch import Batch, Sample
from stoker.contracts.runner import Block, Tag
from stoker.distributed.wire import BatchWriter
from stoker.distributed.worker import (
    HEARTBEAT_SECONDS,
    TIMEOUT_SECONDS,
    Heartbeat,
    RankLoader,
    Rendezvous,
)
from stoker.errors import EngineError, StartError, StokerError
from stoker.graph.shard import ParallelLayout
from stoker.weights.source import Progress, WeightValues

log = logging.getLogger("stoker")

SILENT = f"has given no sign of life for {TIMEOUT_SECONDS} seconds"
# An import can hold up a heartbeat for any time, so silence while loading is only remarked on.
LOADING_SILENCE_SECONDS = 30


class WorkerLost(Exception):
    """A worker cannot be reached. Its heartbeat will say why."""


class Workers(Protocol):
    """The processes or Ray actors of one replica, with a worker for each rank.

    One thread takes their heartbeats, and another does the rest.
    """

    rendezvous: Rendezvous

    def location(self, rank: int) -> str:
        """Where the worker is, such as its process id, for messages."""

    def send(self, command: str, arguments: tuple[Any, ...], replying: Sequence[int]) -> None:
        """Have every worker run a command, in the order of these calls, without waiting."""

    def receive(self, rank: int) -> Any:
        """Wait for the worker's oldest reply."""

    def heartbeats(self, seconds: float) -> list[tuple[int, Heartbeat]]:
        """The heartbeats that arrive within `seconds`. One with a failure is its rank's last."""

    def kill(self) -> None:
        """End all workers, from any thread. Whoever waits for one gets `WorkerLost`."""

    def release(self) -> None:
        """Free the connections, after `kill`."""


class Executor:
    """A `Runner` whose model is in workers, one for each rank. Creating it loads them.

    One rank's failure ends them all, since each has a part of every sequence's cache.
    """

    def __init__(
        self,
        workers: Workers,
        layout: ParallelLayout,
        loader: RankLoader,
        progress: Progress,
        *,
        async_scheduling: bool,
        abandoned: threading.Event | None = None,  # lets another thread end the loading
    ) -> None:
        self._workers, self._progress = workers, progress
        self._async_scheduling, self._abandoned = async_scheduling, abandoned
        self._ranks = range(layout.ranks)
        self._output_rank = layout.ranks - layout.tensor  # the last stage's ranks all sample alike
        self._writer = BatchWriter()
        self._failure: StokerError | None = None
        self._on_failure: Callable[[EngineError], None] | None = None
        self._is_loaded = self._is_closed = False
        self._logged: set[str] = set()
        self._watcher = threading.Thread(target=self._watch, name="stoker-ranks", daemon=True)
        self._watcher.start()
        try:
            self._ask_all("load", loader, workers.rendezvous, log.getEffectiveLevel())
        except BaseException:
            self._end()
            raise
        self._is_loaded = True

    def submit(self, batch: Batch) -> None:
        # A stage must be through with one step before it waits for the next.
        command, replying = (
            ("submit", []) if self._async_scheduling else ("step", [self._output_rank])
        )
        self._send_batch(command, batch, replying)

    def begin(self, batch: Batch) -> None:
        self._send_batch("begin", batch, [])

    def finish(self, batch: Batch) -> None:
        self._send_batch("finish", batch, [])

    def collect(self) -> list[Sample]:
        if self._async_scheduling:
            self._send("collect", (), [self._output_rank])
        samples: list[Sample] = self._receive(self._output_rank)
        return samples

    def draft(self, batch: Batch) -> list[list[int]]:
        """Only for a model with a draft head."""
        self._send_batch("draft", batch, [self._output_rank])
        drafts: list[list[int]] = self._receive(self._output_rank)
        return drafts

    def guess(self, batch: Batch, counts: Sequence[int]) -> None:
        self._send_batch("guess", batch, [], counts)

    def guesses(self) -> list[list[int]]:
        self._send("guesses", (), [self._output_rank])
        drafts: list[list[int]] = self._receive(self._output_rank)
        return drafts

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

    def checksums(self) -> list[dict[str, str]]:
        return [own for (own,) in self.call("checksums")]

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        """A block's contents are a list of each rank's."""
        parts = zip(*self.call("read_cache", blocks), strict=True)
        return list(map(msgspec.msgpack.encode, parts))

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        parts = {block: msgspec.msgpack.decode(each) for block, each in contents.items()}
        self._ask_all("write_cache", parts)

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
        self._workers.kill()
        self._watcher.join()
        self._workers.release()

    def _ask_all(self, command: str, *arguments: Any) -> list[Any]:
        self._send(command, arguments, self._ranks)
        return [self._receive(rank) for rank in self._ranks]

    def _send_batch(self, command: str, batch: Batch, replying: Sequence[int], *more: Any) -> None:
        try:
            self._send(command, (self._writer.write(batch), *more), replying)
        except StokerError:
            raise
        except Exception as error:  # the ranks' copies may lack changes, so no step can follow
            raise EngineError(f"A step could not be sent to the ranks ({error!r}).") from error

    def _send(self, command: str, arguments: tuple[Any, ...], replying: Sequence[int]) -> None:
        try:
            self._workers.send(command, arguments, replying)
        except WorkerLost as lost:
            raise self._diagnose(lost) from None

    def _receive(self, rank: int) -> Any:
        try:
            return self._workers.receive(rank)
        except WorkerLost as lost:
            raise self._diagnose(lost) from None

    def _diagnose(self, lost: WorkerLost) -> StokerError:
        """The failure that the watcher has found behind a lost connection."""
        self._watcher.join(3 * TIMEOUT_SECONDS)
        return self._failure or EngineError(f"The ranks cannot be reached ({lost}).")

    def _watch(self) -> None:
        """The watcher's loop: takes heartbeats until a worker fails or falls silent."""
        silence, is_loading = [0.0 for _ in self._ranks], True
        while not self._is_closed:
            if is_loading and self._is_loaded:
                silence, is_loading = [0.0 for _ in self._ranks], False
            began = time.monotonic()
            heartbeats = self._take_heartbeats(HEARTBEAT_SECONDS)
            # This process may have been suspended with the ranks, and that time does not count.
            waited = min(time.monotonic() - began, 2 * HEARTBEAT_SECONDS)
            silence = [0 if rank in heartbeats else silence[rank] + waited for rank in self._ranks]
            quietest = silence.index(longest := max(silence))
            if any(heartbeat.failure for heartbeat in heartbeats.values()):
                return self._fail(*self._culprit(heartbeats))
            if longest > TIMEOUT_SECONDS and not is_loading:
                return self._fail(quietest, SILENT)
            if is_loading and self._abandoned and self._abandoned.is_set():
                return self._fail(quietest, "was stopped while it loaded")
            if longest > LOADING_SILENCE_SECONDS:
                self._log_once(
                    logging.WARNING,
                    f"{self._name(quietest)} has given no sign of life for "
                    f"{LOADING_SILENCE_SECONDS} seconds, and the start still waits for it.",
                )
        return None

    def _take_heartbeats(self, seconds: float) -> dict[int, Heartbeat]:
        heartbeats = dict(self._workers.heartbeats(seconds))
        for heartbeat in heartbeats.values():
            if heartbeat.loaded and not self._is_loaded:
                self._progress(heartbeat.loaded)
            for level, message in heartbeat.notices:
                self._log_once(level, message)
        return heartbeats

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged:  # ranks tend to say the same
            self._logged.add(message)
            log.log(level, "%s", message)

    def _name(self, rank: int) -> str:
        return f"Rank {rank} ({self._workers.location(rank)})"

    def _culprit(self, heartbeats: dict[int, Heartbeat]) -> tuple[int, str | StartError]:
        """The rank that failed first, and how.

        A death makes others fail, and their news may come first. So all must be heard from.
        """
        deadline = time.monotonic() + TIMEOUT_SECONDS
        failures: dict[int, str | StartError] = {}
        beats: Counter[int] = Counter()
        while True:
            for rank, heartbeat in heartbeats.items():
                if heartbeat.failure:
                    failures[rank] = heartbeat.failure
                if heartbeat.is_dead:
                    return rank, failures[rank]
            beats.update(heartbeats.keys())
            # One heartbeat may have been on its way since before the death.
            unheard = [rank for rank in self._ranks if rank not in failures and beats[rank] < 2]
            is_late = time.monotonic() > deadline
            if unheard and is_late and self._is_loaded:
                return unheard[0], SILENT
            if not unheard or is_late:
                return next(iter(failures.items()))
            heartbeats = self._take_heartbeats(HEARTBEAT_SECONDS)

    def _fail(self, rank: int, failure: str | StartError) -> None:
        if self._is_closed:
            return
        sentence = f"{self._name(rank)} {failure}."
        if isinstance(failure, StartError):
            self._failure = failure
        else:
            self._failure = EngineError(sentence) if self._is_loaded else StartError(sentence)
        self._workers.kill()
        self._report()

    def _report(self) -> None:
        if (on_failure := self._on_failure) and self._failure:
            on_failure(EngineError(str(self._failure)))

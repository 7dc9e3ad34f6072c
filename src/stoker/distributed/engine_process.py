"""An engine in a child process, where no other thread competes with its steps for the GIL."""

from __future__ import annotations

import io
import logging
import os
import pickle
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, starmap
from queue import SimpleQueue
from typing import Any

from stoker.contracts.runner import Runner, Tag
from stoker.distributed.engine_child import EngineLoader, kept
from stoker.distributed.mp import Child
from stoker.distributed.worker import HEARTBEAT_SECONDS
from stoker.engine.core import SHUT_DOWN, PauseMode
from stoker.engine.messages import EngineStats, Report, Request, Update, request_error
from stoker.errors import EngineError, StartError

log = logging.getLogger("stoker")

_SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS  # after which the child counts as being within one step
_BUFFER_BYTES = 1 << 20  # each read waits for the GIL again, so one takes all that has come


class EngineProcess:
    """An `EngineHandle` for an `Engine` in a child: `plan` it, `load` it, and then `start` it.

    One thread pickles and sends, and another reads and calls `on_report`. So as with an engine,
    no method waits for the other side or takes a lock.
    """

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._on_report: Callable[[Report], None] | None = None
        self._is_closing = self._has_ended = False
        # These three are changed by single, atomic calls.
        self._live: dict[int, bool] = {}  # the ids of requests that are owed a last update
        self._asked: dict[int, Future[Any]] = {}
        self._kept: dict[int, Future[None]] = {}  # by the `id` of each object that the child holds
        self._numbers = count()
        self._outbox: SimpleQueue[tuple[int, str, tuple[Any, ...]] | None] = SimpleQueue()
        self._stats = EngineStats()
        self._pulse: tuple[float, float | None, float] = time.monotonic(), None, 0.0
        self._connection, far = socket.socketpair()
        with far:
            try:
                self._child = Child("engine_child", [os.getpid(), far.fileno()], [far.fileno()])
            except OSError as error:
                self._connection.close()
                raise StartError(f"The system refused to start an engine: {error}.") from error
        self._sender = threading.Thread(target=self._send_all, name="stoker-send", daemon=True)
        self._reader = threading.Thread(target=self._read_all, name="stoker-read", daemon=True)
        self._sender.start()
        self._reader.start()

    def plan(self, loader: EngineLoader) -> Future[Any]:
        return self._ask("plan", loader, log.getEffectiveLevel())

    def load(self) -> Future[None]:
        return self._ask("load")

    def start(
        self, twins: Mapping[str, object], on_report: Callable[[Report], None]
    ) -> EngineProcess:
        """`twins` are never sent, as the child has its own. They must outlive all requests."""
        self._on_report = on_report
        paired = self._ask("pair", {name: id(each) for name, each in twins.items()})
        self._kept |= {id(each): paired for each in twins.values()}
        return self

    def keep(self, thing: object) -> Future[None]:
        """Send something once for all the requests that refer to it. It goes when ours does."""
        key, fresh = id(thing), _running_future()
        if (future := self._kept.setdefault(key, fresh)) is fresh:
            weakref.finalize(thing, self._drop, key).atexit = False
            self._ask("keep", thing, future=fresh)
        return future

    def add(self, requests: Sequence[Request]) -> None:
        if self._is_closing or self.failure:
            raise EngineError(self.why_stopped()) from self.failure
        for request in requests:
            self._live[request.id] = True
            if request.adapter:
                self.keep(request.adapter)
        ids = [request.id for request in requests]
        self._ask("add", tuple(requests)).add_done_callback(partial(self._end_if_refused, ids))

    def abort(self, ids: Iterable[int]) -> None:
        if own := [each for each in ids if each in self._live]:
            self._ask("abort", own)

    def reset_prefix_cache(self) -> None:
        self._ask("reset_prefix_cache")

    def pause(self, mode: PauseMode) -> Future[None]:
        return self._ask("pause", mode)

    def resume(self, refusal: str | None = None) -> Future[None]:
        return self._ask("resume", refusal)

    def drop_cache(self) -> Future[None]:
        return self._ask("drop_cache")

    def sleep(self, tags: Collection[Tag]) -> Future[None]:
        return self._ask("sleep", tags)

    def wake(self, tags: Collection[Tag]) -> Future[None]:
        return self._ask("wake", tags)

    def call(self, work: Callable[[Runner], Any]) -> Future[Any]:
        return self._ask("call", work)

    @property
    def step_began(self) -> float | None:
        """A step that hangs with the GIL silences the child, as does a stop by a signal."""
        heard_at, began, _ = self._pulse
        return heard_at if time.monotonic() - heard_at > _SILENCE_SECONDS else began

    def processor_seconds(self) -> float:
        return self._pulse[2]

    def why_stopped(self) -> str:
        return SHUT_DOWN if self.failure is None else str(self.failure)

    def close(self) -> None:
        self._is_closing = True
        self._ask("close")
        if threading.current_thread() not in (self._reader, self._sender):
            self._reader.join()

    def kill(self) -> None:
        """End the child in whatever it is doing, as when the start is given up."""
        self._is_closing = True
        self._child.process.kill()
        self._reader.join()

    def _drop(self, key: int) -> None:
        del self._kept[key]
        self._ask("drop", key)

    def _ask(self, command: str, *arguments: Any, future: Future[Any] | None = None) -> Future[Any]:
        number = next(self._numbers)
        self._asked[number] = future = future or _running_future()
        if self._has_ended:
            self._settle(number, None, EngineError(self.why_stopped()))
        else:
            self._outbox.put((number, command, arguments))
        return future

    def _settle(self, number: int, result: Any, error: BaseException | None) -> None:
        if (future := self._asked.pop(number, None)) and error:
            future.set_exception(error)
        elif future:
            future.set_result(result)

    def _end_if_refused(self, ids: Iterable[int], adding: Future[None]) -> None:
        if error := adding.exception():
            self._end(ids, str(error))

    def _end(self, ids: Iterable[int], error: str) -> None:
        """Give requests their last update, if no other thread has."""
        ended = [Update(each, []) for each in ids if self._live.pop(each, False)]
        for update in ended:
            if error == SHUT_DOWN:
                update.finish_reason = "abort"
            else:
                update.finish_reason, update.error = "error", error
        if self._on_report:
            self._on_report(Report(ended, self._stats))

    def _send_all(self) -> None:
        while message := self._outbox.get():
            self._send(*message)
            del message  # or a trainer's tensors would be held until the next

    def _send(self, number: int, command: str, arguments: tuple[Any, ...]) -> None:
        try:
            if command == "keep":
                [thing] = arguments
                arguments = id(thing), _pickled(thing, self._kept.keys() - {id(thing)})
            message = number, command, _pickled(arguments, self._kept)
        except Exception as fault:
            self._settle(
                number, None, EngineError(request_error("being sent to the engine", fault))
            )
        else:
            with suppress(OSError):  # the reader finds out why
                self._connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _read_all(self) -> None:
        try:
            with self._connection.makefile("rb", _BUFFER_BYTES) as stream:
                while self._take(pickle.load(stream)):
                    pass
        except (OSError, EOFError, pickle.UnpicklingError):
            if not self._is_closing:
                pid = self._child.process.pid
                self._fail(f"The engine (process {pid}) {self._child.cause_of_death()}.")
        except BaseException as error:
            self._fail(f"The engine has stopped on an error ({error!r}).", error)
        self._child.process.kill()
        self._child.release()
        self._has_ended = True
        self._outbox.put(None)
        self._stats = replace(self._stats, num_running=0, num_waiting=0, kv_cache_usage=0.0)
        self._end(list(self._live), self.why_stopped())
        for number in list(self._asked):
            self._settle(number, None, EngineError(self.why_stopped()))
        self._sender.join()
        self._connection.close()

    def _take(self, message: tuple[Any, ...]) -> bool:
        """Says whether more will come."""
        match message:
            case "report", updates, stats:
                report, self._stats = Report([*starmap(Update, updates)], stats), stats
                for update in report.updates:
                    if update.finish_reason:
                        del self._live[update.id]
                assert self._on_report is not None
                self._on_report(report)
            case "reply", number, result, error:
                self._settle(number, result, error)
            case "pulse", began, seconds:
                self._pulse = time.monotonic(), began, seconds
            case "log", level, text:
                log.log(level, "%s", text)
            case "failure", sentence:  # which it has logged
                self.failure = EngineError(sentence)
        return message != ("end",)

    def _fail(self, sentence: str, cause: BaseException | None = None) -> None:
        if self.failure is None:
            self.failure = EngineError(sentence)
            if self._on_report:  # a start raises it instead
                log.error("%s", sentence, exc_info=cause)


def _running_future() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # an asker that leaves cannot take it back
    return future


class _Pickler(pickle.Pickler):
    """Writes a key in place of each object that the child holds."""

    held: Container[int]

    def reducer_override(self, each: object) -> Any:
        return (kept, (id(each),)) if id(each) in self.held else NotImplemented


def _pickled(value: object, held: Container[int]) -> bytes:
    pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.held = held
    pickler.dump(value)
    return file.getvalue()

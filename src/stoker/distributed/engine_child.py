"""The main function of an engine's process. `engine_process.py` is the other side.

One socket carries all, as a stream of pickles. The parent sends `(number, command, arguments)`, and
each gets one reply. This side sends `(kind, *contents)`, so that its reports, replies and log
arrive in the order in which they happened.
"""

from __future__ import annotations

import gc
import logging
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from stoker.distributed.child import exit_after
from stoker.distributed.worker import HEARTBEAT_SECONDS, LogForwarder, await_cache_files
from stoker.engine.core import Engine
from stoker.engine.messages import Report, Update
from stoker.errors import EngineError, StokerError

# An update pickles five times faster as a tuple. Few but a request's last have the later fields.
_FIELDS = [field.name for field in fields(Update)]
_whole, _unfinished = attrgetter(*_FIELDS), attrgetter(*_FIELDS[: _FIELDS.index("finish_reason")])
_YOUNG_OBJECTS = 20_000  # more than steps hold at once, so that they alone start no collection
_KEPT: dict[int, Future[Any]] = {}  # by the `id` of the parent's original


class EngineLoader(Protocol):
    """Starts an engine in its process. It is pickled, and sent there."""

    def plan(self) -> Any:
        """What the parent needs to know of the plan."""

    def load(self, on_report: Callable[[Report], None]) -> tuple[Engine, Mapping[str, object]]:
        """The running engine, and by name what requests refer to, of which the parent has twins."""


def kept(key: int) -> Any:
    """What a pickle has in place of an object that this process already holds."""
    return _KEPT[key].result()


def main() -> None:
    parent, end = map(int, sys.argv[1].split(","))
    host = _Host(socket.socket(fileno=end))
    threading.Thread(target=exit_after, args=[partial(host.beat, parent)], daemon=True).start()
    exit_after(host.listen)


class _Host:
    """Does what the parent asks, to the engine or around it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.RLock()
        self._engine: Engine | None = None
        self._has_told_of_failure = False
        logger = logging.getLogger("stoker")
        logger.handlers, logger.propagate = [LogForwarder(self._log)], False

    def listen(self) -> None:
        stream = self._connection.makefile("rb")
        while True:
            self._obey(*pickle.load(stream))

    def beat(self, parent: int) -> None:
        while os.getppid() == parent:  # a fork of it could keep the socket open
            if engine := self._engine:
                self._send("pulse", engine.step_began, engine.processor_seconds())
            time.sleep(HEARTBEAT_SECONDS)

    def _obey(self, number: int, command: str, pickled: bytes) -> None:
        """A command is a method with that name here, or else of the engine."""
        try:
            method = getattr(self, f"_do_{command}", None) or getattr(self._engine, command)
            result = method(*pickle.loads(pickled))
        except Exception as error:
            self._refuse(number, error)
            return
        if isinstance(result, Future):
            result.add_done_callback(partial(self._reply, number))
        else:
            self._send("reply", number, result, None)

    def _do_plan(self, loader: EngineLoader, log_level: int) -> Any:
        logging.getLogger("stoker").setLevel(log_level)
        self._loader = loader
        return loader.plan()

    def _do_load(self) -> None:
        self._engine, self._twins = self._loader.load(self._report)
        gc.freeze()  # or each full collection would walk all of torch, between two steps
        gc.set_threshold(_YOUNG_OBJECTS)
        threading.Thread(target=self._end_with, args=[self._engine], daemon=True).start()

    def _do_pair(self, keys: Mapping[str, int]) -> None:
        for name, key in keys.items():
            _KEPT[key] = Future()
            _KEPT[key].set_result(self._twins[name])

    def _do_keep(self, key: int, pickled: bytes) -> Future[None]:
        """On a thread of its own, as a grammar is compiled by unpickling it."""
        thread = ThreadPoolExecutor(1, "stoker-keep")
        _KEPT[key] = thread.submit(pickle.loads, pickled)
        done = thread.submit(lambda: None)  # an error goes to the requests that refer to it
        thread.shutdown(wait=False)
        return done

    def _do_drop(self, key: int) -> None:
        _KEPT.pop(key, None)

    def _end_with(self, engine: Engine) -> None:
        engine.join()
        await_cache_files()
        self._send("end")
        os._exit(0)

    def _log(self, notice: tuple[int, str]) -> None:
        self._send("log", *notice)

    def _report(self, report: Report) -> None:
        updates = [
            _whole(x) if x.finish_reason or x.routes else _unfinished(x) for x in report.updates
        ]
        self._send("report", updates, report.stats)

    def _reply(self, number: int, done: Future[Any]) -> None:
        if error := done.exception():
            self._refuse(number, error)
        else:
            self._send("reply", number, done.result(), None)

    def _refuse(self, number: int, error: BaseException) -> None:
        if not isinstance(error, StokerError):
            logging.getLogger("stoker").error("The engine's process has raised.", exc_info=error)
            error = EngineError(f"The engine's process has raised {error!r:.400}.")
        self._send("reply", number, None, error)

    def _send(self, *message: object) -> None:
        """News of the engine's failure goes before all that follows from it."""
        with self._sending, suppress(OSError):  # without a parent, `listen` ends this process
            if self._engine and self._engine.failure and not self._has_told_of_failure:
                self._has_told_of_failure = True
                self._send("failure", self._engine.why_stopped())
            self._connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

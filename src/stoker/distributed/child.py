"""The main function of a worker process. `mp.py` is the other side."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from stoker.distributed.worker import Worker


def main() -> None:
    rank, gpu, parent, commands_end, heartbeat_end, *cpus = map(int, sys.argv[1].split(","))
    if cpus:  # before there are threads, and before any memory is written
        os.sched_setaffinity(0, cpus)
    worker, commands, heartbeats = (
        Worker(rank, gpu),
        Connection(commands_end),
        Connection(heartbeat_end),
    )
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        """Receive on its own thread, so that commands and replies never wait for each other."""
        while True:
            inbox.put(commands.recv())

    def beat() -> None:
        while os.getppid() == parent:  # a fork of it could keep the sockets open
            heartbeats.send(heartbeat := worker.heartbeat())
            if heartbeat.failure:
                threading.Event().wait()

    for loop in (listen, beat):
        threading.Thread(target=exit_after, args=[loop], daemon=True).start()
    while True:
        command, arguments, replying = inbox.get()
        try:
            result = worker.execute(command, arguments)
        except Exception:  # which the heartbeat reports
            continue
        del arguments  # or a trainer's tensors would be held until the next
        if rank in replying:
            with suppress(OSError):
                commands.send(result)


def exit_after(loop: Callable[[], None]) -> None:
    """End the process when `loop` ends, even in a step, which may wait for a rank that is gone."""
    try:
        with suppress(OSError, EOFError):
            loop()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)

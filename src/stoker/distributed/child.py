"""The program of a rank's process. `processes.py` is the other side."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from stoker.distributed.worker import Rank


def main() -> None:
    number, card, parent, orders_end, pulse_end, *cpus = map(int, sys.argv[1].split(","))
    if cpus:  # before there are threads, and before any memory is written
        os.sched_setaffinity(0, cpus)
    rank, orders, pulses = Rank(number, card), Connection(orders_end), Connection(pulse_end)
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        """Apart from the work, so that orders and answers never wait for each other."""
        while True:
            inbox.put(orders.recv())

    def beat() -> None:
        while os.getppid() == parent:  # a fork of it could keep the sockets open
            pulses.send(pulse := rank.pulse())
            if pulse.failure:
                threading.Event().wait()

    for job in (listen, beat):
        threading.Thread(target=_exit_after, args=[job], daemon=True).start()
    while True:
        order, arguments, answering = inbox.get()
        try:
            result = rank.obey(order, arguments)
        except Exception:  # which the pulse reports
            continue
        if number in answering:
            with suppress(OSError):
                orders.send(result)


def _exit_after(job: Callable[[], None]) -> None:
    """Even in the middle of a step, which may be waiting for a rank that is gone."""
    try:
        with suppress(OSError, EOFError):
            job()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)

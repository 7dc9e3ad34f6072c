"""Ranks as child processes of this one.

Each has two sockets: one for orders and answers, and one for its pulse. It ends as soon as the
first is closed, which the system does for us however this process ends. On Linux it also has a
lifeline, for when it is too stuck to notice that.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, BinaryIO

from stoker.distributed.executor import Lost
from stoker.distributed.worker import Meeting, Pulse
from stoker.errors import StartError

# Unlike multiprocessing, this never runs the user's own script again.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; import stoker.distributed.child as c; c.main()"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_DEFAULTS = {
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


class Processes:
    def __init__(self, shared: BinaryIO, cpus: Sequence[set[int] | None], first_card: int) -> None:
        """A rank for each of `cpus`, which it is pinned to. All get the `shared` file."""
        self.meeting: Meeting = shared.fileno()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._orders: list[Connection] = []
        self._pulses: list[Connection] = []
        self._lifelines: list[socket.socket] = []
        try:
            for rank, own in enumerate(cpus):
                self._start(rank, own, first_card + rank, shared.fileno())
        except BaseException as error:
            self.kill()
            self.release()
            if isinstance(error, OSError):
                raise StartError(f"The system refused to start a rank: {error}.") from error
            raise

    def _start(self, rank: int, cpus: set[int] | None, card: int, shared: int) -> None:
        with ExitStack() as closing:
            theirs = []
            for ours in (self._orders, self._pulses):
                near, far = socket.socketpair()
                ours.append(Connection(near.detach()))
                theirs.append(closing.enter_context(far).fileno())
            numbers = ",".join(map(str, (rank, card, os.getpid(), *theirs, *(cpus or ()))))
            near, lifeline = socket.socketpair()
            self._lifelines.append(near)
            closing.enter_context(lifeline)
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-c", _CHILD, numbers, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[*theirs, lifeline.fileno(), shared],
                    env=_DEFAULTS | dict(os.environ),
                    start_new_session=True,  # Ctrl-C is for the server, which then ends its ranks
                )
            )
            _kill_on_hangup(lifeline, self._processes[-1].pid)

    def place(self, rank: int) -> str:
        return f"process {self._processes[rank].pid}"

    def tell(self, order: str, arguments: tuple[Any, ...], answering: Sequence[int]) -> None:
        message = pickle.dumps((order, arguments, answering), pickle.HIGHEST_PROTOCOL)
        try:
            for connection in self._orders:
                connection.send_bytes(message)
        except OSError as error:
            raise Lost(error) from error

    def answer(self, rank: int) -> Any:
        try:
            return self._orders[rank].recv()
        except (OSError, EOFError) as error:
            raise Lost(error) from error

    def pulses(self, seconds: float) -> list[tuple[int, Pulse]]:
        ready = wait([each for each in self._pulses if not each.closed], seconds)
        return [
            (rank, self._pulse(rank)) for rank, each in enumerate(self._pulses) if each in ready
        ]

    def _pulse(self, rank: int) -> Pulse:
        try:
            pulse: Pulse = self._pulses[rank].recv()
        except (OSError, EOFError):
            pulse = Pulse(failure=_cause_of_death(self._processes[rank].wait()), is_dead=True)
        if pulse.failure:
            self._pulses[rank].close()
        return pulse

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def release(self) -> None:
        for connection in (*self._orders, *self._pulses):
            connection.close()
        for lifeline in self._lifelines:
            lifeline.close()
        for process in self._processes:
            process.wait()


def _kill_on_hangup(end: socket.socket, pid: int) -> None:
    """Has the system kill `pid` once the other end is closed. Nothing may be sent on it.

    PR_SET_PDEATHSIG would not do: it goes by the thread that started the process.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes lack it
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps by the system for lack of memory"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"has ended with status {status}"

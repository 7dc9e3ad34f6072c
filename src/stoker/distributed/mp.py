"""Child processes of this one, and workers in them.

A worker has two sockets: one for commands and replies, and one for heartbeats. It ends as soon as
the first is closed, which the system does however this process ends. On Linux every child also has
a lifeline, for when it is too stuck to notice that.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, BinaryIO

from stoker.distributed.executor import WorkerLost
from stoker.distributed.worker import Heartbeat, Rendezvous
from stoker.errors import StartError
from stoker.machine import ROOT

# Unlike multiprocessing, this never runs the user's own script again.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; import stoker.distributed.{} as c; c.main()"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_DEFAULTS = {
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


class Child:
    """A process that runs the `main` of a module of this package, and ends with this process."""

    def __init__(self, module: str, numbers: Iterable[int], files: Iterable[int]) -> None:
        """It finds the `numbers` in `sys.argv[1]`, and has the `files` open."""
        words = [_CHILD.format(module), ",".join(map(str, numbers)), *map(str, sys.path)]
        self._lifeline, far = socket.socketpair()
        with far, ExitStack() as on_failure:
            on_failure.enter_context(self._lifeline)
            self.process = subprocess.Popen(
                [sys.executable, "-c", *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[*files, far.fileno()],
                env=_DEFAULTS | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the server, which then ends its children
            )
            _kill_on_hangup(far, self.process.pid)
            on_failure.pop_all()

    def cause_of_death(self) -> str:
        """Waits for its end, and completes a sentence about it."""
        if (status := self.process.wait()) == -signal.SIGKILL:
            return "was killed, perhaps by the system for lack of memory"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"has ended with status {status}"

    def release(self) -> None:
        """After it has been killed."""
        self._lifeline.close()
        self.process.wait()


class ProcessWorkers:
    """`Workers` on this host."""

    def __init__(self, shared: BinaryIO, cpus: Sequence[set[int] | None], first_gpu: int) -> None:
        """Start a worker for each of `cpus`, pinned to those. All get the `shared` file."""
        self.rendezvous: Rendezvous = shared.fileno()
        self._children: list[Child] = []
        self._commands: list[Connection] = []
        self._heartbeats: list[Connection] = []
        try:
            for rank, own in enumerate(cpus):
                self._start(rank, own, first_gpu + rank, shared.fileno())
        except BaseException as error:
            self.kill()
            self.release()
            if isinstance(error, OSError):
                raise StartError(f"The system refused to start a rank: {error}.") from error
            raise

    def _start(self, rank: int, cpus: set[int] | None, gpu: int, shared: int) -> None:
        with ExitStack() as closing:
            theirs = []
            for ours in (self._commands, self._heartbeats):
                near, far = socket.socketpair()
                ours.append(Connection(near.detach()))
                theirs.append(closing.enter_context(far).fileno())
            numbers = rank, gpu, os.getpid(), *theirs, *(cpus or ())
            self._children.append(Child("child", numbers, [*theirs, shared]))

    def location(self, rank: int) -> str:
        return f"process {self._children[rank].process.pid}"

    def send(self, command: str, arguments: tuple[Any, ...], replying: Sequence[int]) -> None:
        message = pickle.dumps((command, arguments, replying), pickle.HIGHEST_PROTOCOL)
        try:
            for connection in self._commands:
                connection.send_bytes(message)
        except OSError as error:
            raise WorkerLost(error) from error

    def receive(self, rank: int) -> Any:
        try:
            return self._commands[rank].recv()
        except (OSError, EOFError) as error:
            raise WorkerLost(error) from error

    def heartbeats(self, seconds: float) -> list[tuple[int, Heartbeat]]:
        ready = wait([each for each in self._heartbeats if not each.closed], seconds)
        return [
            (rank, self._heartbeat(rank))
            for rank, each in enumerate(self._heartbeats)
            if each in ready
        ]

    def _heartbeat(self, rank: int) -> Heartbeat:
        try:
            heartbeat: Heartbeat = self._heartbeats[rank].recv()
        except (OSError, EOFError):
            heartbeat = Heartbeat(failure=self._children[rank].cause_of_death(), is_dead=True)
        if heartbeat.failure:
            self._heartbeats[rank].close()
        return heartbeat

    def kill(self) -> None:
        for child in self._children:
            child.process.kill()

    def release(self) -> None:
        for connection in (*self._commands, *self._heartbeats):
            connection.close()
        for child in self._children:
            child.release()


def _kill_on_hangup(end: socket.socket, pid: int) -> None:
    """Has the system kill `pid` once the other end is closed. Nothing may be sent on it.

    PR_SET_PDEATHSIG would not do: it goes by the thread that started the process.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes lack it
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def assign_cpus(ranks: int, threads: int, root: Path = ROOT) -> list[set[int] | None]:
    """The processors to pin each rank to, or None for no pinning.

    Cores are given out in runs, node after node, so that a rank's memory is near its threads.
    Ranks that use all the cores are pinned to their own. Those that leave some may have other
    programs beside them, and are pinned only to their nodes.
    """
    if not hasattr(os, "sched_getaffinity"):
        return [None] * ranks
    cores: defaultdict[tuple[int, str], set[int]] = defaultdict(set)  # by node and siblings
    for cpu in sorted(os.sched_getaffinity(0)):
        folder, siblings = root / f"sys/devices/system/cpu/cpu{cpu}", str(cpu)
        node = next((int(path.name[4:]) for path in folder.glob("node[0-9]*")), 0)
        with suppress(OSError):
            siblings = (folder / "topology/thread_siblings_list").read_text()
        cores[node, siblings].add(cpu)
    order = sorted(cores, key=lambda core: core[0])
    if ranks * threads > len(order):
        return [None] * ranks

    def cpus_of(rank: int) -> set[int] | None:
        own = order[len(order) * rank // ranks : len(order) * (rank + 1) // ranks]
        if threads < len(order) // ranks:
            nodes = {node for node, _ in own}
            own = [core for core in order if core[0] in nodes]
        return {cpu for core in own for cpu in cores[core]} if own != order else None

    return [cpus_of(rank) for rank in range(ranks)]

"""Workers as Ray actors in a placement group. They end with this process, which owns them."""

from __future__ import annotations

import logging
import signal
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stoker.distributed.executor import WorkerLost
from stoker.distributed.worker import HEARTBEAT_SECONDS, Heartbeat, Rendezvous, Worker
from stoker.errors import StartError

PLACEMENT_SECONDS = 60
DISCONNECTED = "the connection to Ray is closed"


class Host(NamedTuple):
    """The resources of one of the cluster's nodes."""

    cpus: int
    gpus: int
    memory: int


def find_hosts() -> list[Host]:
    """Join the cluster of RAY_ADDRESS, or of this host, and list its nodes. Empty with none."""
    if not ray.is_initialized():
        handler = signal.getsignal(signal.SIGTERM)  # which Ray replaces
        try:
            ray.init(address="auto", logging_level=logging.WARNING, log_to_driver=False)
        except ConnectionError:
            return []
        except (RayError, RuntimeError, ValueError) as error:
            raise StartError(f"The Ray cluster cannot be joined: {error}") from error
        finally:
            if threading.current_thread() is threading.main_thread() and handler is not None:
                signal.signal(signal.SIGTERM, handler)
    living = (node["Resources"] for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
    return [Host(*(int(has.get(key, 0)) for key in ("CPU", "GPU", "memory"))) for has in living]


class WorkerActor:
    """A `Worker` as a Ray actor, whose heartbeats have a thread of their own."""

    def __init__(self, rank: int) -> None:
        self._worker = Worker(rank, gpu=0)  # Ray hides the others

    def open_store(self) -> tuple[str, int]:
        from stoker.backends.torch.link import open_store

        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._store = open_store(host)
        return host, self._store.port

    def execute(self, command: str, arguments: tuple[Any, ...]) -> Any:
        return self._worker.execute(command, arguments)

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Heartbeat:
        return self._worker.heartbeat()


class RayWorkers:
    """`Workers` on a Ray cluster."""

    def __init__(self, ranks: int, needs: dict[str, float]) -> None:
        """`needs` are each rank's resources, under Ray's names."""
        self._group = ray.util.placement_group([needs] * ranks, strategy="PACK")
        self._actors: list[Any] = []
        self._replies: list[deque[Any]] = [deque() for _ in range(ranks)]
        self._is_killed = False
        try:
            self._start(ranks, needs)
        except BaseException as error:
            self.kill()
            if isinstance(error, RayError):
                raise StartError(
                    f"Ray could not start a rank ({_last_line(error)}): install the same stoker, "
                    "with its `ray` extra, on every host."
                ) from error
            raise
        self._heartbeats = {
            actor.heartbeat.remote(): rank for rank, actor in enumerate(self._actors)
        }

    def _start(self, ranks: int, needs: dict[str, float]) -> None:
        if not self._group.wait(PLACEMENT_SECONDS):
            raise StartError(
                f"In {PLACEMENT_SECONDS} seconds Ray has found no room for {ranks} ranks that "
                f"each need {needs}: `ray status` shows what is in use."
            )
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        bundles = sorted(nodes, key=nodes.get)  # so that a stage's ranks share a host if they can
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}  # type: ignore[no-untyped-call]
        self._locations = [f"on {addresses[nodes[n]]}, Ray node {nodes[n][:8]}" for n in bundles]
        kind = ray.remote(concurrency_groups={"heartbeat": 1})(WorkerActor)  # type: ignore[call-overload]
        self._actors = [
            kind.options(
                num_cpus=needs.get("CPU", 0),
                num_gpus=needs.get("GPU", 0),
                allow_out_of_order_execution=False,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            ).remote(rank)
            for rank, bundle in enumerate(bundles)
        ]
        self.rendezvous: Rendezvous = ray.get(self._actors[0].open_store.remote())

    @property
    def _is_connected(self) -> bool:
        """After `ray.shutdown()`, any call to Ray would start a new cluster."""
        return not self._is_killed and ray.is_initialized()

    def location(self, rank: int) -> str:
        return self._locations[rank]

    def send(self, command: str, arguments: tuple[Any, ...], replying: Sequence[int]) -> None:
        if not self._is_connected:
            raise WorkerLost(DISCONNECTED)
        for rank, actor in enumerate(self._actors):
            reply = actor.execute.remote(command, arguments)
            if rank in replying:
                self._replies[rank].append(reply)

    def receive(self, rank: int) -> Any:
        reply = self._replies[rank].popleft()
        while self._is_connected:  # Ray takes long to give up on a host that is cut off
            try:
                return ray.get(reply, timeout=HEARTBEAT_SECONDS)
            except ray.exceptions.GetTimeoutError:
                continue
            except RayError as error:
                raise WorkerLost(_last_line(error)) from error
        raise WorkerLost(DISCONNECTED)

    def heartbeats(self, seconds: float) -> list[tuple[int, Heartbeat]]:
        if not self._is_connected:
            return [(0, Heartbeat(failure=f"is lost ({DISCONNECTED})", is_dead=True))]
        ready, _ = ray.wait(list(self._heartbeats), timeout=seconds)
        return [self._heartbeat(each) for each in ready]

    def _heartbeat(self, pending: Any) -> tuple[int, Heartbeat]:
        rank = self._heartbeats.pop(pending)
        try:
            heartbeat: Heartbeat = ray.get(pending)
        except RayError as error:
            heartbeat = Heartbeat(failure=f"is lost ({_last_line(error)})", is_dead=True)
        if not heartbeat.failure and self._is_connected:
            self._heartbeats[self._actors[rank].heartbeat.remote()] = rank
        return rank, heartbeat

    def kill(self) -> None:
        was_connected, self._is_killed = self._is_connected, True
        if was_connected:
            with suppress(RayError):
                ray.util.remove_placement_group(self._group)  # and with it, its actors

    def release(self) -> None:
        """The connection to the cluster stays, since it may be the caller's own."""


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip().rstrip(".")

"""Where a model's ranks and replicas will run, and what they need of each device together."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from stoker import machine
from stoker.backends.base import Backend, Footprint
from stoker.config.engine import EngineArgs
from stoker.config.settings import Settings
from stoker.errors import StartError
from stoker.graph.cache_layout import PageLayout
from stoker.graph.shard import ParallelLayout
from stoker.machine import Memory
from stoker.records import Record

if TYPE_CHECKING:
    from stoker.distributed.ray import Host

log = logging.getLogger("stoker")

S = TypeVar("S", bound=Settings)


class Devices(Protocol):
    """What a `Backend` knows of its device and those beside it."""

    @property
    def device(self) -> Any: ...
    @property
    def num_gpus(self) -> int: ...


class Placement(Record):
    """How a component is split into ranks, how often it is replicated, and on which hosts."""

    layout: ParallelLayout = ParallelLayout()
    replicas: int = 1
    hosts: Sequence[Host] = ()  # of the Ray cluster; none for this host alone

    @property
    def processes(self) -> int:
        return self.layout.ranks * self.replicas

    @property
    def per_host(self) -> int:
        """The most ranks that share one host's cores and memory."""
        return -(-self.processes // max(1, len(self.hosts)))

    @property
    def copies(self) -> str:
        """The end of a line that describes one replica."""
        return f", in each of {self.replicas} replicas" if self.replicas > 1 else ""

    def threads(self, args: EngineArgs) -> int:
        """The threads of a rank on this host. Ray counts logical CPUs, and may have only some."""
        share = max(1, machine.usable_cores() // self.per_host)
        return args.threads or (min(share, self.cpus_per_actor(args)) if self.hosts else share)

    def for_one_rank(self, args: EngineArgs) -> EngineArgs:
        return with_settings(args, threads=self.threads(args)) if self.processes > 1 else args

    def check(self, args: EngineArgs, backend: Devices) -> None:
        """Raise `StartError` if the ranks lack GPUs or CPUs."""
        if self.processes == 1:
            return
        wish = f"This layout has {self.processes} ranks"
        fix = "lower --tensor-parallel-size, --pipeline-parallel-size or --data-parallel-size"
        kind, _, first = str(backend.device).partition(":")
        if kind == "mps":
            raise StartError(f"{wish}, and Apple's GPU takes only one: {fix}.")
        if backend.num_gpus:
            gpus = sum(host.gpus for host in self.hosts) if self.hosts else backend.num_gpus
            if (gpus := gpus - (0 if self.hosts else int(first or 0))) < self.processes:
                raise StartError(
                    f"{wish}, each with a GPU of its own, and there are {gpus}: {fix}."
                )
        elif self.hosts:
            room = sum(host.cpus // self.cpus_per_actor(args) for host in self.hosts)
            if room < self.processes:
                raise StartError(f"{wish}, and the Ray cluster has CPUs for {room}: {fix}.")
        elif (threads := self.processes * self.threads(args)) > (cores := machine.usable_cores()):
            log.warning(f"{wish} with {threads} threads in all, which is slow on {cores} cores.")

    def cpus_per_actor(self, args: EngineArgs) -> int:
        return args.threads or max(1, min(host.cpus for host in self.hosts) // self.per_host)

    def memory(self, backend: Backend) -> Memory:
        """The memory of the device that has least. Other GPUs are taken to be like the first."""
        if backend.num_gpus or not self.hosts:
            return backend.memory()
        least = min(host.memory for host in self.hosts)
        return Memory(least, least)

    def load_on_device(self, ranks: Sequence[Footprint], backend: Backend) -> Footprint:
        """What one replica's ranks, and the other replicas', put on the fullest device."""
        if backend.num_gpus:
            return largest(ranks)
        if self.hosts:
            return together([largest(ranks)] * self.per_host)
        return together([*ranks] * self.replicas)


def place(args: EngineArgs) -> Placement:
    """The decoder's placement. It joins the Ray cluster if the flags ask for one."""
    layout = ParallelLayout(
        args.tensor_parallel_size, args.pipeline_parallel_size, args.enable_expert_parallel
    )
    placement = Placement(layout, args.data_parallel_size)
    if args.distributed_executor_backend != "ray":
        return placement
    flag = "--distributed-executor-backend ray"
    if placement.processes == 1:
        log.warning(f"{flag} has no effect: there is only one rank.")
        return placement
    if not (find_spec("ray") and find_spec("torch")):
        raise StartError(
            f"{flag} needs Ray and PyTorch: install stoker's `ray` extra, or on one host, drop it."
        )
    from stoker.distributed.ray import find_hosts

    if not (hosts := [host for host in find_hosts() if host.cpus or host.gpus]):
        log.warning(f"{flag} has found no cluster, so the ranks are processes on this host.")
    return replace(placement, hosts=hosts)


def with_settings(args: S, **values: object) -> S:
    """A changed copy. Unlike new settings, it checks nothing and repeats no notice."""
    changed = copy.copy(args)
    vars(changed).update(values)
    return changed


@dataclass
class _Sizes:
    weight_bytes: int
    offloadable_bytes: int
    gap_bytes: int
    plain_bits: int
    workspace_bytes: int
    pages: PageLayout


def largest(ranks: Sequence[Footprint]) -> Footprint:
    """The footprint of ranks that each have their own device."""
    return _combined(ranks, max)


def together(ranks: Sequence[Footprint]) -> Footprint:
    """The footprint of ranks that share one device."""
    return _combined(ranks, sum)


def _combined(ranks: Sequence[Footprint], combine: Callable[[Iterable[int]], int]) -> Footprint:
    """A page or a slot has one number on all ranks, and holds each one's own layers and heads."""
    pages = replace(
        ranks[0].pages,
        page_bytes=combine(rank.pages.page_bytes for rank in ranks),
        slot_bytes=combine(rank.pages.slot_bytes for rank in ranks),
    )
    return _Sizes(
        combine(rank.weight_bytes for rank in ranks),
        combine(rank.offloadable_bytes for rank in ranks),
        combine(rank.gap_bytes for rank in ranks),
        ranks[0].plain_bits,
        combine(rank.workspace_bytes for rank in ranks),
        pages,
    )

"""Loads a component in worker processes: the starting side, and what each rank then does."""

from __future__ import annotations

import atexit
import logging
from dataclasses import dataclass, replace
from threading import Event
from typing import Any, cast

from stoker.backends.base import Backend, Guessable
from stoker.backends.cpu.exchanges import Mailboxes, new_mailboxes
from stoker.checkpoint.layouts import from_any_folder
from stoker.config.engine import EngineArgs
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, StepLimits
from stoker.distributed.executor import Executor, Workers
from stoker.distributed.worker import WorkerInfo
from stoker.errors import Problems
from stoker.graph.shard import shard
from stoker.loader.check import CheckedStart, check_models, head_guess_was_wrong
from stoker.loader.component import Component, make_spec
from stoker.loader.devices import open_backend
from stoker.loader.model import CheckedModel
from stoker.loader.placement import Placement, with_settings
from stoker.weights.source import Progress


def start_ranks(
    args: EngineArgs,
    component: Component,
    replica: int,
    progress: Progress,
    abandoned: Event | None = None,
    draft: Component | None = None,
) -> Executor:
    """Start one replica's workers, and wait until each has loaded its share, and any `draft`."""
    placement = component.placement
    shares_memory = not placement.hosts and _has_cpu_kernels(component.backend)
    theirs = at_checked_commits(args, component.model, draft.model if draft else None)
    if not (component.model.draft_head or draft):  # any other drafter stays in the engine's process
        theirs = with_settings(theirs, speculation=None)
    theirs = _from_any_folder(theirs)
    limits, offloads = component.spec.limits, bool(component.offload)
    loader = DecoderLoader(theirs, placement, limits, component.cache, shares_memory, offloads)
    if draft:
        loader = replace(loader, draft_sizes=(draft.spec.limits, draft.cache))
        if draft.model.weights and not placement.hosts:
            draft.model.weights.open()  # one download, and not one for each rank
    if placement.hosts:
        workers = _actors(args, component)
    else:
        workers = _processes(args, component, replica, shares_memory)
    async_scheduling = component.limits.async_scheduling
    counts: list[int] = []

    def count(parameters: int) -> None:
        counts.append(parameters)
        progress(parameters)

    executor = Executor(
        workers,
        placement.layout,
        loader,
        count,
        async_scheduling=async_scheduling,
        abandoned=abandoned,
    )
    progress(max(0, component.parameters - sum(counts)))  # those since the ranks' last heartbeats
    if placement.hosts:
        atexit.register(executor.close)  # which then comes before Ray's own shutdown
    return executor


def _processes(
    args: EngineArgs, component: Component, replica: int, shares_memory: bool
) -> Workers:
    from stoker.distributed.mp import ProcessWorkers, assign_cpus

    placement, ranks = component.placement, component.ranks
    if component.model.weights:
        component.model.weights.open()  # one download, and not one for each rank
    cpus: list[set[int] | None] = [None] * ranks
    if not component.backend.num_gpus:
        every = assign_cpus(placement.processes, placement.threads(args))
        cpus = every[replica * ranks :][:ranks]
    # For torch.distributed, an empty file is the rendezvous.
    with new_mailboxes(ranks if shares_memory else 0) as shared:
        return ProcessWorkers(shared, cpus, first_gpu=replica * ranks)


def _actors(args: EngineArgs, component: Component) -> Workers:
    from stoker.distributed.ray import RayWorkers

    needs: dict[str, float] = {"GPU": 1}
    if not component.backend.num_gpus:
        sizes = component.footprint
        needs = {
            "CPU": component.placement.cpus_per_actor(args),
            "memory": sizes.weight_bytes + sizes.workspace_bytes + component.cache_bytes,
        }
    return RayWorkers(component.ranks, needs)


def at_checked_commits(
    args: EngineArgs, model: CheckedModel, draft: CheckedModel | None = None
) -> EngineArgs:
    """Settings with which another process loads the same files, though a branch moves meanwhile."""
    config, drafter = args.speculation, draft or model.draft_head
    if config and config.model and drafter:
        revision = drafter.files.commit or config.revision
        config = with_settings(config, model=from_any_folder(config.model), revision=revision)
    return with_settings(args, revision=model.files.commit or args.revision, speculation=config)


def _from_any_folder(args: EngineArgs) -> EngineArgs:
    """The settings with absolute paths, since an actor has another working folder."""
    paths = {name: getattr(args, name) for name in ("model", "tokenizer", "download_dir", "mmproj")}
    return with_settings(
        args, **{name: from_any_folder(path) for name, path in paths.items() if path}
    )


def _has_cpu_kernels(backend: Backend) -> bool:
    from stoker.backends.cpu.backend import CpuBackend

    return isinstance(backend, CpuBackend)


@dataclass(frozen=True)
class DecoderLoader:
    """How a worker loads its rank: it checks the decoder on its own host, and takes its share."""

    args: EngineArgs
    placement: Placement
    limits: StepLimits
    cache: CacheLayout
    shares_memory: bool  # exchanges go through mailboxes, and not through torch.distributed
    offloads: bool = False  # its experts stay on disk
    draft_sizes: tuple[StepLimits, CacheLayout] | None = None  # of a draft model in each rank

    def load(self, worker: WorkerInfo, progress: Progress) -> tuple[Runner, object]:
        checked, layout = self._check(), self.placement.layout
        model, draft = checked.decoder, checked.draft
        args = self.placement.for_one_rank(self.args)
        backend = open_backend(args, model.dtype, worker.gpu, [model, draft] if draft else [model])
        [spec] = shard(make_spec(self.args, model, self.limits, backend), layout, [worker.rank])
        link = self._link(worker, backend) if layout.ranks > 1 else None
        executable = backend.compile(spec)
        source, weight_cache = model.open_weights(exceed_memory=self.offloads)
        pages, slots = self.cache.num_pages, self.cache.num_slots
        runner = executable.load(source, pages, progress, weight_cache, link, slots)
        if draft and self.draft_sizes:
            limits, cache = self.draft_sizes
            executable = backend.compile(make_spec(self.args, draft, limits, backend))
            source, slots = draft.open_weights(exceed_memory=False)[0], cache.num_slots
            own = executable.load(source, cache.num_pages, lambda _: None, num_slots=slots)
            cast(Guessable, runner).guess_by_model(own, link.from_first if link else None)
        return model.with_drafting(runner, self.limits), link

    def _check(self) -> CheckedStart:
        logging.disable(logging.WARNING)  # the start has given these notices
        checked = check_models(self.args, problems := Problems())
        logging.disable(logging.NOTSET)
        problems.raise_if_any()
        assert checked is not None
        loaded = filter(None, [checked.decoder, checked.draft])
        return self._check() if any(map(head_guess_was_wrong, loaded)) else checked

    def _link(self, worker: WorkerInfo, backend: Backend) -> Any:
        layout = self.placement.layout
        if isinstance(worker.rendezvous, int) and self.shares_memory:
            return Mailboxes(worker.rendezvous, worker.rank, layout.tensor)
        from stoker.backends.torch.link import TorchLink

        return TorchLink(
            worker.rendezvous, layout, worker.rank, backend.device, self.args.batch_invariant
        )

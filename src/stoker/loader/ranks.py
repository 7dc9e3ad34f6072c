"""Loads a model in processes of its own: the starting side, and what each rank then does."""

from __future__ import annotations

import atexit
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from stoker.backends.base import Backend
from stoker.backends.cpu.exchanges import Mailboxes, new_mailboxes
from stoker.config.engine import EngineArgs
from stoker.contracts.runner import Runner, StepLimits
from stoker.distributed.executor import Crew, RankGroup
from stoker.distributed.worker import Seat
from stoker.errors import Problems
from stoker.graph.shard import shard
from stoker.loader.check import CheckedModel, check_model
from stoker.loader.devices import open_backend
from stoker.loader.load import load_weights, make_job
from stoker.loader.placement import Placement, with_settings
from stoker.weights.source import Progress

if TYPE_CHECKING:
    from stoker.loader.planned import PlannedModel


def start_ranks(
    planned: PlannedModel, replica: int, progress: Progress, abandoned: Event | None = None
) -> RankGroup:
    args, placement = planned.model.args, planned.placement
    shares_memory = not placement.hosts and _has_cpu_kernels(planned.backend)
    limits, num_pages = planned.job.limits, planned.cache.num_pages
    # On any host, and though the branch moves meanwhile, all ranks load the same commit.
    args = with_settings(args, revision=planned.model.files.commit or args.revision)
    recipe = RankRecipe(_from_any_folder(args), placement, limits, num_pages, shares_memory)
    crew = _actors(planned) if placement.hosts else _processes(planned, replica, shares_memory)
    async_scheduling = planned.limits.async_scheduling
    counts: list[int] = []

    def count(parameters: int) -> None:
        counts.append(parameters)
        progress(parameters)

    group = RankGroup(
        crew,
        placement.layout,
        recipe,
        count,
        async_scheduling=async_scheduling,
        abandoned=abandoned,
    )
    progress(max(0, planned.parameters - sum(counts)))  # those since the ranks' last pulses
    if placement.hosts:
        atexit.register(group.close)  # which then comes before Ray's own shutdown
    return group


def _processes(planned: PlannedModel, replica: int, shares_memory: bool) -> Crew:
    from stoker.distributed.cores import deal_cpus
    from stoker.distributed.mp import Processes

    placement, ranks = planned.placement, planned.ranks
    if planned.model.weights:
        planned.model.weights.open()  # one download, and not one for each rank
    cpus: list[set[int] | None] = [None] * ranks
    if not planned.backend.cards:
        every = deal_cpus(placement.processes, placement.threads(planned.model.args))
        cpus = every[replica * ranks :][:ranks]
    # For torch.distributed, an empty file is the place to meet.
    with new_mailboxes(ranks if shares_memory else 0) as shared:
        return Processes(shared, cpus, first_card=replica * ranks)


def _actors(planned: PlannedModel) -> Crew:
    from stoker.distributed.ray import Actors

    needs: dict[str, float] = {"GPU": 1}
    if not planned.backend.cards:
        sizes = planned.executable
        needs = {
            "CPU": planned.placement.cpus_per_actor(planned.model.args),
            "memory": sizes.weight_bytes + sizes.workspace_bytes + planned.cache_bytes,
        }
    return Actors(planned.ranks, needs)


def _from_any_folder(args: EngineArgs) -> EngineArgs:
    """An actor has another working folder."""
    paths = {name: getattr(args, name) for name in ("model", "tokenizer", "download_dir")}
    found = {name: path for name, path in paths.items() if path and os.path.lexists(path)}
    return with_settings(args, **{name: str(Path(path).absolute()) for name, path in found.items()})


def _has_cpu_kernels(backend: Backend) -> bool:
    from stoker.backends.cpu.backend import CpuBackend

    return isinstance(backend, CpuBackend)


@dataclass(frozen=True)
class RankRecipe:
    """A rank builds the graph again, from its own host's files, and takes its share of it."""

    args: EngineArgs
    placement: Placement
    limits: StepLimits
    num_pages: int
    shares_memory: bool  # exchanges go through mailboxes, and not through torch.distributed

    def load(self, seat: Seat, progress: Progress) -> tuple[Runner, object]:
        model = self._model()
        backend = open_backend(self.placement.for_one_rank(self.args), model.dtype, seat.card)
        [job] = shard(make_job(self.args, model, self.limits), self.placement.layout, [seat.rank])
        link = self._link(seat, backend) if self.placement.layout.ranks > 1 else None
        return load_weights(model, backend.compile(job), self.num_pages, progress, link), link

    def _model(self) -> CheckedModel:
        logging.disable(logging.WARNING)  # the start has given these notices
        model = check_model(self.args, problems := Problems())
        logging.disable(logging.NOTSET)
        problems.raise_if_any()
        assert model is not None
        return self._model() if model.head_was_misjudged() else model

    def _link(self, seat: Seat, backend: Backend) -> Any:
        layout = self.placement.layout
        if isinstance(seat.meeting, int) and self.shares_memory:
            return Mailboxes(seat.meeting, seat.rank, layout.tensor)
        from stoker.backends.torch.link import TorchLink

        return TorchLink(seat.meeting, layout, seat.rank, backend.device, self.args.batch_invariant)

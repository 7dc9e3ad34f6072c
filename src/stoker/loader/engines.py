"""A start whose engines each have a process: the starting side, and what each engine then does.

Each child plans for its own GPU and loads its replica. The parent only checks the model's files,
for what it needs to prepare requests, and so neither imports torch nor opens a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from stoker.config.engine import EngineArgs
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.distributed.engine_process import EngineProcess
from stoker.engine.core import Engine
from stoker.engine.messages import Report
from stoker.errors import EngineError, Problems, StartError, each_notice_once
from stoker.graph.shard import ParallelLayout
from stoker.loader import start
from stoker.loader.budget import Needs
from stoker.loader.check import check_models, head_guess_was_wrong
from stoker.loader.checked_plan import Plan
from stoker.loader.devices import nth_gpu, wants_gpu
from stoker.loader.load import Replica, around, load_runner
from stoker.loader.placement import Placement, with_settings
from stoker.loader.plan import plan_lora
from stoker.loader.ranks import at_checked_commits
from stoker.text.tokenizer import Tokenizer


class Sizes(NamedTuple):
    """What an engine's process has made of the plan."""

    limits: StepLimits
    cache: CacheLayout
    summary: dict[str, str]
    has_offload: bool
    device: str
    num_gpus: int
    needs: Needs


class RemotePlan(Plan):
    """The plan of engines in other processes. Of several, it has the least context's sizes."""

    sizes: Sizes

    @property
    def limits(self) -> StepLimits:
        return self.sizes.limits

    @property
    def cache(self) -> CacheLayout:
        return self.sizes.cache

    @property
    def has_offload(self) -> bool:
        return self.sizes.has_offload

    @property
    def summary(self) -> dict[str, str]:
        return self.sizes.summary

    @property
    def needs(self) -> Needs:
        return self.sizes.needs


def plan_engines(args: EngineArgs) -> Plan:
    """As `plan_model`, in processes that end at once."""
    with ExitStack() as cleanup, each_notice_once():
        plan = _plan(args, _new_engines(args, cleanup), is_offline=False)
    return plan or start.plan_model(_on_cpu(args))


def start_engines(args: EngineArgs, *, is_offline: bool) -> start.LoadedModel:
    """As `start_model`, with an `EngineProcess` for each replica."""
    with ExitStack() as on_failure, each_notice_once():
        engines = _new_engines(args, on_failure)
        if (plan := _plan(args, engines, is_offline)) is None:
            on_failure.close()
            return start.start_model(_on_cpu(args), is_offline=is_offline)

        def load() -> None:
            if args.distributed_executor_backend != "ray":
                plan.download()  # once, and where Ctrl-C can reach it
            for each in as_completed([engine.load() for engine in engines]):
                _result(each)

        defaults, tokenizer, _ = start.load_beside_text(plan, load)
        on_failure.pop_all()

    def share(thing: object) -> None:
        for future in [engine.keep(thing) for engine in engines]:
            future.exception()  # if it has failed, so will the requests that need it

    starters = [partial(engine.start, _twins(plan, tokenizer)) for engine in engines]
    return start.LoadedModel(plan, defaults, tokenizer, starters, share)


def _new_engines(args: EngineArgs, cleanup: ExitStack) -> list[EngineProcess]:
    engines = []
    for _ in range(args.data_parallel_size):
        engines.append(EngineProcess())
        cleanup.callback(engines[-1].kill)
    return engines


def _on_cpu(args: EngineArgs) -> EngineArgs:
    return with_settings(args, device="cpu", engine_process=False)


def _plan(
    args: EngineArgs, engines: Sequence[EngineProcess], is_offline: bool
) -> RemotePlan | None:
    """None if the GPU has failed its self-test, and the CPU is to take its place."""
    checked = check_models(args, problems := Problems())
    theirs = at_checked_commits(args, checked.decoder) if checked else args
    layout = ParallelLayout(args.tensor_parallel_size, args.pipeline_parallel_size)
    placement = Placement(layout, len(engines))
    # With GPUs of its own on this host, a replica is a whole start. Elsewhere it is a share of one.
    stands_alone = wants_gpu(args) and args.distributed_executor_backend != "ray"
    planning = []
    for number, engine in enumerate(engines):
        loader = ReplicaLoader(theirs, number, is_offline)
        if stands_alone:
            device = nth_gpu(args.device, number * layout.ranks) if number else args.device
            own = with_settings(placement.for_one_rank(theirs), device=device, data_parallel_size=1)
            loader = ReplicaLoader(own, 0, is_offline)
        planning.append(engine.plan(loader))

    first: Sizes = _result(planning[0])  # its problems include all of ours
    if stands_alone and first.device == "cpu" and (args.device, args.backend) == ("auto", "auto"):
        return None
    if stands_alone:
        placement.check(args, first)
    least: Sizes = min(map(_result, planning), key=lambda each: each.limits.max_context)
    tiles = min(
        filter(None, (_result(each).limits.max_tile_tokens for each in planning)), default=0
    )
    least = least._replace(limits=replace(least.limits, max_tile_tokens=tiles))
    while checked and not problems and any(map(head_guess_was_wrong, checked.models)):
        checked = check_models(args, problems)
    lora = plan_lora(args, checked, problems) if checked else None
    problems.raise_if_any()
    assert checked is not None
    if stands_alone:
        least.summary["kernels"] = first.summary["kernels"] + placement.copies
        devices = tuple(x for each in planning for x in _result(each).needs.devices)
        least = least._replace(needs=least.needs._replace(devices=devices))
    return RemotePlan(args, checked, lora, least)


@dataclass
class ReplicaLoader:
    """The `EngineLoader` of one replica."""

    args: EngineArgs
    number: int
    is_offline: bool

    def plan(self) -> Sizes:
        plan = self._plan = start.plan_model(self.args)
        if plan.lora:
            plan.lora.first.clear()  # adapters come with their requests
        device, num_gpus = str(plan.backend.device), plan.backend.num_gpus
        return Sizes(
            plan.limits, plan.cache, plan.summary, plan.has_offload, device, num_gpus, plan.needs
        )

    def load(self, on_report: Callable[[Report], None]) -> tuple[Engine, Mapping[str, object]]:
        plan = self._plan
        with ExitStack() as on_failure:

            def load() -> Replica:
                runner = load_runner(plan, self.number)
                return around(plan, runner, on_failure, is_offline=self.is_offline)

            _, tokenizer, replica = start.load_beside_text(plan, load)
            on_failure.pop_all()
        return replica(on_report=on_report), _twins(plan, tokenizer)


def _twins(plan: Plan, tokenizer: Tokenizer) -> dict[str, object]:
    """What grammars and pictures refer to, and each process has made for itself."""
    twins: dict[str, object] = {"tokenizer": tokenizer}
    if vision := plan.vision:
        twins |= {"tower": vision.tower, "encoder cache": vision.cache}
    return twins


def _result(future: Future[Any]) -> Any:
    try:
        return future.result()
    except EngineError as error:
        raise StartError(str(error)) from None

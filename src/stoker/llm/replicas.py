"""Loads what each replica's engine runs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from stoker.engine.speculation import Speculator
from stoker.graph.runner import Runner
from stoker.llm.drafting import load_speculator
from stoker.llm.planning import PlannedModel
from stoker.settings.engine import EngineArgs


class Replica(NamedTuple):
    runner: Runner
    speculator: Speculator | None


def load_replicas(args: EngineArgs, planned: PlannedModel, on_failure: ExitStack) -> list[Replica]:
    """Side by side. Whatever has been loaded is closed by `on_failure`."""

    def load(number: int) -> Replica:
        runner = planned.load(number) if number else planned.load()
        on_failure.callback(runner.close)
        if planned.tower:
            runner = planned.tower.load(runner, on_failure)
        if speculator := load_speculator(args, planned):
            on_failure.callback(speculator.drafter.close)
        return Replica(runner, speculator)

    with ThreadPoolExecutor(args.data_parallel_size, "stoker-replica") as pool:
        others = pool.map(load, range(1, args.data_parallel_size))
        return [load(0), *others]  # one on this thread, which Ctrl-C can reach

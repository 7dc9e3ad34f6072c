"""Loads what each replica's engine runs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from threading import Event
from typing import NamedTuple

from stoker.config.engine import EngineArgs
from stoker.contracts.runner import Runner
from stoker.engine.spec_decode.speculator import Speculator
from stoker.loader.drafting import load_speculator
from stoker.loader.plan import PlannedModel


class Replica(NamedTuple):
    runner: Runner
    speculator: Speculator | None


def load_replicas(args: EngineArgs, planned: PlannedModel, on_failure: ExitStack) -> list[Replica]:
    """Side by side. Whatever has been loaded is closed by `on_failure`."""

    def around(runner: Runner) -> Replica:
        on_failure.callback(runner.close)
        if planned.tower:
            runner = planned.tower.load(runner, on_failure)
        if speculator := load_speculator(args, planned):
            on_failure.callback(speculator.drafter.close)
        return Replica(runner, speculator)

    if (count := args.data_parallel_size) == 1:
        return [around(planned.load())]
    if not planned.placement.hosts:
        planned.download()  # once, and on this thread, which Ctrl-C can reach
    abandoned = Event()

    def load(number: int) -> Replica:
        return around(planned.load(number, abandoned=abandoned))

    with ThreadPoolExecutor(count, "stoker-replica") as pool:
        try:
            loads = [pool.submit(load, number) for number in range(count)]
            for each in as_completed(loads):
                each.result()
        except BaseException:
            abandoned.set()
            raise
    return [each.result() for each in loads]

"""The last step of a start, and the one that takes memory: reads each component's weights."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

from stoker.backends.base import Guessable
from stoker.config.engine import EngineArgs
from stoker.contracts.runner import Runner
from stoker.engine.core import Engine
from stoker.engine.pacing import Pacer
from stoker.engine.spec_decode.head import HeadDrafter, HeadGuesser
from stoker.engine.spec_decode.lookup import LookupDrafter
from stoker.engine.spec_decode.speculator import Drafter, Experts, Speculator
from stoker.graph import costs
from stoker.loader.component import Component
from stoker.loader.plan import ModelPlan
from stoker.loader.runner import ModelRunner
from stoker.weights.source import Progress

_LOG_SECONDS = 5.0  # a log gets a line this often, in place of a bar
QUIET_SECONDS = 2.0
_TOKEN_GAP_SECONDS = 0.1
_DRAFT_OVERHEAD = 0.03  # what a step costs even with no weights, as a share of the decoder's


Replica = Callable[..., Engine]  # a loaded one, which takes `on_report` and starts its engine


def load_replicas(plan: ModelPlan, on_failure: ExitStack, *, is_offline: bool) -> list[Replica]:
    """Load each replica's components, side by side. `on_failure` closes what has loaded."""
    if (count := plan.args.data_parallel_size) == 1:
        return [around(plan, load_runner(plan), on_failure, is_offline=is_offline)]
    if not plan.decoder.placement.hosts:
        plan.download()  # once, and on this thread, which Ctrl-C can reach
    abandoned = threading.Event()

    def load(number: int) -> Replica:
        return around(plan, load_runner(plan, number, abandoned), on_failure, is_offline=is_offline)

    with ThreadPoolExecutor(count, "stoker-replica") as pool:
        try:
            loads = [pool.submit(load, number) for number in range(count)]
            for each in as_completed(loads):
                each.result()
        except BaseException:
            abandoned.set()
            raise
    return [each.result() for each in loads]


def around(
    plan: ModelPlan, runner: ModelRunner, on_failure: ExitStack, *, is_offline: bool
) -> Replica:
    """The replica that this runner is the model of."""
    args = plan.args
    on_failure.callback(runner.close)
    if speculator := _load_speculator(args, plan, runner):
        on_failure.callback(speculator.drafter.close)
    store = None
    if args.kv_cache_dir and args.enable_prefix_caching:
        from stoker.loader.disk_cache import open_folder

        store = open_folder(plan, args.kv_cache_dir)
        runner.on_new_weights = store.retire
    return partial(
        Engine,
        runner,
        plan.cache,
        plan.limits,
        prefix_caching=args.enable_prefix_caching,
        by_priority=args.scheduling_policy == "priority",
        speculator=speculator,
        pacer=_pacer(plan, is_offline),
        store=store,
    )


def load_runner(
    plan: ModelPlan, replica: int = 0, abandoned: threading.Event | None = None
) -> ModelRunner:
    """Read the weights of one replica's decoder and encoder. See `_load_component`."""
    with ExitStack() as on_failure:
        draft = plan.draft if plan.limits.async_scheduling else None
        decoder, encoder = _load_component(plan.args, plan.decoder, replica, abandoned, draft), None
        on_failure.callback(decoder.close)
        if (tower := plan.encoder) and plan.vision:
            encoder = plan.vision.encoder(_load_component(plan.args, tower), tower.cache)
        on_failure.pop_all()
    return ModelRunner(decoder, encoder, plan.lora.new_table() if plan.lora else None)


def _pacer(plan: ModelPlan, is_offline: bool) -> Pacer | None:
    seconds = plan.args.target_token_gap
    if seconds is None and not is_offline:
        seconds = _TOKEN_GAP_SECONDS
    if not seconds or plan.task:
        return None
    return Pacer(seconds, plan.key_costs, Experts(*plan.expert_traffic), plan.limits.stages)


def _load_speculator(args: EngineArgs, plan: ModelPlan, runner: ModelRunner) -> Speculator | None:
    """The part of an engine that drafts, with the draft model's weights if there is one."""
    if (config := args.speculation) is None:
        return None
    drafter: Drafter
    guesses = plan.limits.async_scheduling
    if plan.has_draft_head:
        decoder, bits = plan.decoder, plan.decoder.footprint.plain_bits
        share = costs.weight_bytes_per_draft(decoder.spec, bits) / decoder.weight_bytes_per_token
        drafter = (HeadGuesser if guesses else HeadDrafter)(
            runner, step_cost=share + _DRAFT_OVERHEAD
        )
    elif draft := plan.draft:
        from stoker.engine.spec_decode.draft_model import ModelDrafter, ModelGuesser

        share = draft.weight_bytes_per_token / plan.decoder.weight_bytes_per_token
        make = (
            partial(ModelGuesser, runner)
            if guesses
            else partial(ModelDrafter, _load_component(args, draft))
        )
        drafter = make(
            draft.cache,
            draft.limits,
            step_cost=share + _DRAFT_OVERHEAD,
            prefix_caching=args.enable_prefix_caching,
        )
    else:
        drafter = LookupDrafter(config.prompt_lookup_min, config.prompt_lookup_max)
    experts = Experts(*plan.expert_traffic)
    return Speculator(drafter, config.num_speculative_tokens, experts=experts)


def _load_component(
    args: EngineArgs,
    component: Component,
    replica: int = 0,
    abandoned: threading.Event | None = None,
    draft: Component | None = None,
) -> Runner:
    """Download and read one component's weights, and those of a `draft` that its runner holds.

    Several ranks or replicas are loaded by worker processes, which end as soon as the start is
    `abandoned`.
    """
    model = component.model
    with loading_progress(costs.count_parameters(model.running_graph)) as progress:
        if component.placement.processes > 1:
            from stoker.loader.ranks import start_ranks

            if (head := model.draft_head) and head.weights and not component.placement.hosts:
                head.weights.open()  # one download, and not one for each rank
            return start_ranks(args, component, replica, progress, abandoned, draft)
        source, weight_cache = model.open_weights(exceed_memory=bool(component.offload))
        [executable] = component.executables
        pages, slots = component.cache.num_pages, component.cache.num_slots
        runner = executable.load(source, pages, progress, weight_cache, num_slots=slots)
        with ExitStack() as on_failure:
            on_failure.callback(runner.close)
            drafting = model.with_drafting(runner, component.limits)
            if draft:
                cast(Guessable, runner).guess_by_model(_load_component(args, draft))
            on_failure.pop_all()
        return drafting


@contextmanager
def loading_progress(parameters: int) -> Iterator[Progress]:
    """A progress bar for a load, to which any thread may report.

    A quick load shows nothing, and does not pay for importing the bar.
    """
    began, done, bar = time.monotonic(), 0, None
    on_terminal, logged_at = bool(sys.stderr and sys.stderr.isatty()), began
    lock, is_over = threading.Lock(), False

    def advance(count: int) -> None:
        nonlocal done, bar, logged_at
        with lock:
            done += count
            if bar is not None:
                bar.update(count)
            elif not on_terminal:
                if (now := time.monotonic()) - logged_at > _LOG_SECONDS:
                    logged_at = now
                    print(f"Loading: {done / parameters:.0%}", file=sys.stderr, flush=True)
            elif time.monotonic() - began > QUIET_SECONDS and not is_over:
                from tqdm.auto import tqdm

                bar = tqdm(
                    desc="Loading",
                    total=parameters,
                    initial=done,
                    unit=" params",
                    unit_scale=True,
                )

    try:
        yield advance
    finally:
        with lock:
            is_over = True
            if bar is not None:
                bar.close()

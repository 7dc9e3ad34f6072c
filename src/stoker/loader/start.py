"""A whole start: the plan, and then the weights of every replica beside the tokenizer."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from threading import Event
from typing import NamedTuple

from stoker.config.engine import EngineArgs
from stoker.contracts.runner import Runner
from stoker.engine.spec_decode.draft_model import ModelDrafter
from stoker.engine.spec_decode.lookup import LookupDrafter
from stoker.engine.spec_decode.speculator import Drafter, Speculator
from stoker.loader.defaults import Defaults
from stoker.loader.load import load_component
from stoker.loader.plan import ModelPlan, plan_model, request_defaults
from stoker.text.templates.rendering import read_template_flag
from stoker.text.tokenizer import Tokenizer

log = logging.getLogger("stoker")

# Parsing a tokenizer holds the GIL throughout. This lets the weights get to work that needs none.
_HEAD_START_SECONDS = 0.04
_DRAFT_OVERHEAD = 0.03  # what a step costs even with no weights, as a share of the decoder's
_MEDIA_SETTINGS = ("mm_processor_kwargs", "allowed_local_media_path", "allowed_media_domains")


class Replica(NamedTuple):
    """What one data-parallel engine runs."""

    runner: Runner
    speculator: Speculator | None


class LoadedModel(NamedTuple):
    """The result of a start. The caller closes the replicas, or hands them to engines that do."""

    plan: ModelPlan
    defaults: Defaults
    tokenizer: Tokenizer  # with the template of --chat-template, if that is given
    replicas: list[Replica]


def start_model(args: EngineArgs) -> LoadedModel:
    """Check, plan and load a model. Raises `StartError`, and then leaves nothing open."""
    plan = plan_model(args)
    template = None if args.chat_template is None else read_template_flag(args.chat_template)
    defaults = request_defaults(args, plan)
    weights_are_in = Event()

    def read_tokenizer() -> Tokenizer:
        weights_are_in.wait(_HEAD_START_SECONDS)
        return Tokenizer(plan.tokenizer_folder, trusts_requests=args.trust_request_special_tokens)

    with ThreadPoolExecutor(1, "stoker-tokenizer") as pool, ExitStack() as on_failure:
        reading = pool.submit(read_tokenizer)
        replicas = _load_replicas(args, plan, on_failure)
        weights_are_in.set()
        tokenizer = reading.result()
        if template is not None:
            tokenizer.chat_template = template
        on_failure.pop_all()
    for name in _MEDIA_SETTINGS:
        if plan.vision is None and getattr(args, name):
            log.warning(f"--{name.replace('_', '-')} has no effect: only text is served.")
    return LoadedModel(plan, defaults, tokenizer, replicas)


def _load_replicas(args: EngineArgs, plan: ModelPlan, on_failure: ExitStack) -> list[Replica]:
    """Load them side by side. Whatever has been loaded is closed by `on_failure`."""

    def around(runner: Runner) -> Replica:
        on_failure.callback(runner.close)
        if speculator := _load_speculator(args, plan):
            on_failure.callback(speculator.drafter.close)
        return Replica(runner, speculator)

    if (count := args.data_parallel_size) == 1:
        return [around(plan.load())]
    if not plan.decoder.placement.hosts:
        plan.download()  # once, and on this thread, which Ctrl-C can reach
    abandoned = Event()

    def load(number: int) -> Replica:
        return around(plan.load(number, abandoned=abandoned))

    with ThreadPoolExecutor(count, "stoker-replica") as pool:
        try:
            loads = [pool.submit(load, number) for number in range(count)]
            for each in as_completed(loads):
                each.result()
        except BaseException:
            abandoned.set()
            raise
    return [each.result() for each in loads]


def _load_speculator(args: EngineArgs, plan: ModelPlan) -> Speculator | None:
    """The part of an engine that drafts, with the draft model's weights if there is one."""
    if (config := args.speculation) is None:
        return None
    drafter: Drafter
    if config.model is not None and (draft := plan.draft) is not None:
        share = draft.weight_bytes_per_token / plan.decoder.weight_bytes_per_token
        drafter = ModelDrafter(
            load_component(args, draft),
            draft.cache,
            draft.limits,
            step_cost=share + _DRAFT_OVERHEAD,
            prefix_caching=args.enable_prefix_caching,
        )
    else:
        drafter = LookupDrafter(config.prompt_lookup_min, config.prompt_lookup_max)
    return Speculator(drafter, config.num_speculative_tokens)

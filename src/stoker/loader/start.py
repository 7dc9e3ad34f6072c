"""A whole start: check, plan and size every component, and then load them beside the tokenizer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event
from typing import NamedTuple, TypeVar

from stoker.backends.base import Backend
from stoker.config.engine import EngineArgs
from stoker.config.nested import SpeculativeConfig
from stoker.engine.replicas import Starter
from stoker.errors import Problems
from stoker.loader.check import CheckedStart, check_context, check_models, head_guess_was_wrong
from stoker.loader.checked_plan import Plan
from stoker.loader.defaults import Defaults, read_defaults
from stoker.loader.devices import open_backend
from stoker.loader.load import load_replicas
from stoker.loader.memory import device_memory, size_caches
from stoker.loader.placement import place, with_settings
from stoker.loader.plan import ModelPlan, plan_components, plan_lora
from stoker.text.templates.rendering import read_template_flag
from stoker.text.tokenizer import Tokenizer

log = logging.getLogger("stoker")

# Parsing a tokenizer holds the GIL throughout. This lets the weights get to work that needs none.
_HEAD_START_SECONDS = 0.04
_MEDIA_SETTINGS = (
    "mmproj",
    "mm_processor_kwargs",
    "allowed_local_media_path",
    "allowed_media_domains",
)


Loaded = TypeVar("Loaded")


class LoadedModel(NamedTuple):
    """The result of a start. The caller starts the replicas' engines, and closes those."""

    plan: Plan
    defaults: Defaults
    tokenizer: Tokenizer  # with the template of --chat-template, if that is given
    replicas: Sequence[Starter]
    # Readies all engines for requests that refer to this, such as a grammar. It may wait for them.
    share: Callable[[object], None] = lambda _: None


class Findings(NamedTuple):
    """The result of all the checks of a start."""

    problems: Problems
    plan: ModelPlan | None  # with problems, what was asked for: it must not be loaded


def start_model(args: EngineArgs, *, is_offline: bool = False) -> LoadedModel:
    """Check, plan, size and load a model. Raises `StartError`, and leaves nothing open.

    Offline, nobody waits for a single token, and only the whole time counts.
    """
    plan = plan_model(args)
    with ExitStack() as on_failure:
        defaults, tokenizer, replicas = load_beside_text(
            plan, lambda: load_replicas(plan, on_failure, is_offline=is_offline)
        )
        on_failure.pop_all()
    return LoadedModel(plan, defaults, tokenizer, replicas)


def load_beside_text(plan: Plan, load: Callable[[], Loaded]) -> tuple[Defaults, Tokenizer, Loaded]:
    """Read what requests need, the tokenizer on another thread while this one does `load`."""
    args = plan.args
    template = None if args.chat_template is None else read_template_flag(args.chat_template)
    defaults = read_defaults(args, plan)
    weights_are_in = Event()

    def read_tokenizer() -> Tokenizer:
        weights_are_in.wait(_HEAD_START_SECONDS)
        trusts = args.trust_request_special_tokens
        return Tokenizer(plan.tokenizer_source, trusts_requests=trusts, template=template)

    with ThreadPoolExecutor(1, "stoker-tokenizer") as pool:
        reading = pool.submit(read_tokenizer)
        loaded = load()
        weights_are_in.set()
        tokenizer = reading.result()
    for name in _MEDIA_SETTINGS:
        if plan.vision is None and getattr(args, name):
            log.warning(f"--{name.replace('_', '-')} has no effect: only text is served.")
    return defaults, tokenizer, loaded


def plan_model(args: EngineArgs) -> ModelPlan:
    """The first three steps of a start. Raises one `StartError` with all its problems.

    Weights are downloaded only where nothing else can tell whether the head is tied.
    """
    problems, plan = _check_plan_and_size(args, config_suffices=False)
    if problems:
        _check_request_defaults(args, plan, problems)  # which a good start reads for itself
    problems.raise_if_any()
    assert plan is not None
    if any(map(head_guess_was_wrong, plan.checked.models)):
        return plan_model(args)
    return plan


def preflight(args: EngineArgs, *, config_suffices: bool = False) -> Findings:
    """Run the checks of a start, and raise nothing. See `check_models`."""
    problems, plan = findings = _check_plan_and_size(args, config_suffices)
    _check_request_defaults(args, plan, problems)
    return findings


def _check_plan_and_size(args: EngineArgs, config_suffices: bool) -> Findings:
    problems, plan = Problems(), None
    checked = check_models(args, problems, config_suffices=config_suffices)
    if checked and args.max_model_len:
        with problems.gathering():
            check_context(args.max_model_len, checked.decoder.graph)
    if args.kv_cache_dir and not args.enable_prefix_caching:
        log.warning("--kv-cache-dir has no effect: prefix caching is off.")
    elif args.kv_cache_dir:
        from stoker.checkpoint.kv_folder import check_folder

        with problems.gathering():
            check_folder(args.kv_cache_dir)
    with problems.gathering():
        placement = place(args)
        dtype = checked.decoder.dtype if checked else "bfloat16"
        models = checked.models if checked else []
        # Ranks run the decoder. A tower stays with the engine, as may a draft model.
        staying = (
            {"encoder"}
            if args.async_scheduling and placement.layout.stages == 1
            else {"encoder", "draft"}
        )
        plans_only = placement.processes > 1 and not any(each.role in staying for each in models)
        backend = open_backend(
            placement.for_one_rank(args), dtype, 0, models, plans_only=plans_only
        )
        with problems.gathering():
            placement.check(args, backend)
        if checked:
            args = with_settings(args, speculation=_speculation(args, checked, backend))
            lora = plan_lora(args, checked, problems)
            components = plan_components(args, checked, lora, placement, backend)
            memory = device_memory(args, placement, backend)
            if checked.vision:
                from stoker.loader.vision import fit_tiles

                components = fit_tiles(args, checked.vision, components, memory)
            components = size_caches(args, components, memory, problems)
            plan = ModelPlan(args, checked, lora, components, memory)
    return Findings(problems, plan)


def _speculation(
    args: EngineArgs, checked: CheckedStart, backend: Backend
) -> SpeculativeConfig | None:
    """Where the drafts will come from, if from anywhere."""
    if args.speculation:
        return None if args.speculation.method == "none" else args.speculation
    is_of_use = backend.drafts_by_default and checked.task is None
    return SpeculativeConfig(method="ngram") if is_of_use else None


def _check_request_defaults(args: EngineArgs, plan: ModelPlan | None, problems: Problems) -> None:
    if args.chat_template is not None:
        with problems.gathering():
            read_template_flag(args.chat_template)
    if plan is not None:
        with problems.gathering():
            read_defaults(args, plan)

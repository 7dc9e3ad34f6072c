"""From settings to a model that is checked and planned, with no weight read yet.

Every check runs unless an earlier one has left it nothing to look at.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import NamedTuple

from stoker.errors import Problems, StartError
from stoker.graph.backend import Backend, Job
from stoker.graph.ops import Graph
from stoker.graph.plan import CacheWishes, plan_cache
from stoker.graph.runner import StepLimits
from stoker.llm.devices import open_backend
from stoker.llm.model_check import CheckedModel, check_model
from stoker.llm.planned import PlannedModel
from stoker.settings.engine import EngineArgs

__all__ = ["Findings", "PlannedModel", "plan_model", "preflight"]

log = logging.getLogger("stoker")

MIN_OUTPUT_ROWS = 256  # so that scoring a prompt does not crawl where `max_num_seqs` is small
CACHE_DTYPES = {"auto": None, "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class Findings(NamedTuple):
    problems: Problems
    planned: PlannedModel | None  # with problems, what was asked for: it must not be loaded


def plan_model(args: EngineArgs) -> PlannedModel:
    """Raises one `StartError` with all the problems. Downloads no weights."""
    problems, planned = _plan(args, config_suffices=False)
    if problems:
        _check_request_defaults(args, planned, problems)  # which a good start reads for itself
    problems.raise_if_any()
    assert planned is not None
    return planned


def preflight(args: EngineArgs, *, config_suffices: bool = False) -> Findings:
    """The checks of a start. With `config_suffices`, a config needs no other file beside it."""
    problems, planned = findings = _plan(args, config_suffices)
    _check_request_defaults(args, planned, problems)
    return findings


def _plan(args: EngineArgs, config_suffices: bool) -> Findings:
    problems, planned = Problems(), None
    model = check_model(args, problems, config_suffices=config_suffices)
    draft = model and _check_draft(args, model, problems, config_suffices)
    if model and args.max_model_len:
        with problems.gathering():
            _check_context(args.max_model_len, model.graph)
    with problems.gathering():
        backend = open_backend(args, model.dtype if model else "bfloat16")
        if model:
            planned = _fit(args, [model, draft] if draft else [model], backend, problems)
    return Findings(problems, planned)


def _fit(
    args: EngineArgs, models: list[CheckedModel], backend: Backend, problems: Problems
) -> PlannedModel:
    """Kernels and memory for a model, and perhaps for its draft model after it."""
    limits = StepLimits(
        max_tokens=args.max_num_batched_tokens or max(backend.step_tokens, args.max_num_seqs),
        max_sequences=args.max_num_seqs,
        max_outputs=max(args.max_num_seqs, MIN_OUTPUT_ROWS),
        max_context=args.max_model_len or models[0].graph.max_context,
        looks_ahead=backend.looks_ahead,
    )
    cache_dtype = CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype)

    def job(model: CheckedModel) -> Job:
        own = limits
        if model is not models[0]:  # a draft model stops drafting where its own context ends
            own = replace(limits, max_context=min(limits.max_context, model.graph.max_context))
        forms = model.binding.quantizations
        return Job(model.graph, model.dtype, own, args.logprobs_mode, forms, cache_dtype)

    jobs = [job(model) for model in models]
    executables = [backend.compile(job) for job in jobs]
    wishes = CacheWishes(
        args.max_model_len, args.kv_cache_memory_bytes, args.gpu_memory_utilization
    )
    plan = plan_cache(executables, limits, backend.memory(), wishes)
    problems += plan.problems

    def planned(index: int, draft: PlannedModel | None = None) -> PlannedModel:
        parts = models[index], jobs[index], executables[index], backend.description
        context = min(plan.context, jobs[index].limits.max_context)
        return PlannedModel(*parts, replace(limits, max_context=context), plan.caches[index], draft)

    return planned(0, planned(1) if models[1:] else None)


def _check_draft(
    args: EngineArgs, model: CheckedModel, problems: Problems, config_suffices: bool
) -> CheckedModel | None:
    speculation, found, draft = args.speculation, Problems(), None
    if speculation is None or speculation.model is None:
        return None
    with found.gathering():
        draft_args = EngineArgs(
            speculation.model,
            revision=speculation.revision,
            quantization=speculation.quantization,
            download_dir=args.download_dir,
            dtype=model.dtype,
            load_format="dummy" if args.load_format == "dummy" else "auto",
            seed=args.seed,
            weight_cache_bytes=args.weight_cache_bytes,
        )
        draft = check_model(
            draft_args, found, config_suffices=config_suffices, tokenizer=model.tokenizer
        )
    if draft and draft.graph.logits.width != model.graph.logits.width:
        found.append(
            f"Its vocabulary has {draft.graph.logits.width:,} tokens and the model's has "
            f"{model.graph.logits.width:,}: choose one of the model's own family."
        )
    problems += (f"The draft model: {problem}" for problem in found)
    return draft


def _check_context(context: int, graph: Graph) -> None:
    if context <= graph.max_context:
        return
    problem = f"--max-model-len {context} is more than this model's {graph.max_context} tokens"
    if graph.has_position_table:
        raise StartError(f"{problem}, and it has weights for no further position: lower it.")
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() not in ("1", "true"):
        raise StartError(f"{problem}: lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.")
    log.warning(f"{problem}: expect poor answers beyond that.")


def _check_request_defaults(
    args: EngineArgs, planned: PlannedModel | None, problems: Problems
) -> None:
    from stoker.llm.defaults import read_defaults

    if args.chat_template is not None:
        from stoker.text.chat_template import read_template_flag

        with problems.gathering():
            read_template_flag(args.chat_template)
    if planned is not None:
        with problems.gathering():
            read_defaults(args, planned)

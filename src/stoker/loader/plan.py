"""From settings to a model that is checked and planned, with no weight read yet.

Every check runs unless an earlier one has left it nothing to look at.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import NamedTuple

from stoker import machine
from stoker.backends.base import Backend
from stoker.config.engine import EngineArgs
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems, StartError
from stoker.graph.ops import AllGather, Graph
from stoker.graph.shard import Layout, check_layout, shard
from stoker.graph.spec import ModelSpec
from stoker.loader.check import CheckedModel, check_model
from stoker.loader.devices import open_backend
from stoker.loader.load import make_job
from stoker.loader.memory import CacheConfig, plan_cache
from stoker.loader.placement import Placement, place, together
from stoker.loader.planned import PlannedModel

__all__ = ["Findings", "PlannedModel", "plan_model", "preflight"]

log = logging.getLogger("stoker")

MIN_OUTPUT_ROWS = 256  # so that scoring a prompt does not crawl where `max_num_seqs` is small
# Address space for what a start maps after its plan: libraries, heaps, and each thread's stack.
LATER_BYTES, STACK_BYTES = 256 << 20, 8 << 20


class Findings(NamedTuple):
    problems: Problems
    planned: PlannedModel | None  # with problems, what was asked for: it must not be loaded


def plan_model(args: EngineArgs) -> PlannedModel:
    """Raises one `StartError` with all the problems. Downloads weights only to see a tied head."""
    problems, planned = _plan(args, config_suffices=False)
    if problems:
        _check_request_defaults(args, planned, problems)  # which a good start reads for itself
    problems.raise_if_any()
    assert planned is not None
    if any(each.model.head_was_misjudged() for each in (planned, planned.draft) if each):
        return plan_model(args)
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
        placement = place(args)
        backend = open_backend(placement.for_one_rank(args), model.dtype if model else "bfloat16")
        with problems.gathering():
            placement.check(args, backend)
        if model:
            planned = _fit(args, model, draft, placement, backend, problems)
    return Findings(problems, planned)


def _fit(
    args: EngineArgs,
    model: CheckedModel,
    draft: CheckedModel | None,
    placement: Placement,
    backend: Backend,
    problems: Problems,
) -> PlannedModel:
    """Kernels and memory for each rank, and for a draft model, which stays whole and here."""
    layout = placement.layout
    limits = StepLimits(
        max_tokens=args.max_num_batched_tokens or max(backend.step_tokens, args.max_num_seqs),
        max_sequences=args.max_num_seqs,
        max_outputs=max(args.max_num_seqs, MIN_OUTPUT_ROWS),
        max_context=args.max_model_len or model.graph.max_context,
        stages=layout.stages,
        async_scheduling=backend.async_scheduling and layout.stages == 1,
    )
    limits = model.task.fitted(limits, args) if model.task else limits
    tower = None
    if model.vision:
        from stoker.llm.vision.plan import PlannedTower

        tower = PlannedTower(model, model.vision, backend)
        limits = tower.with_room(limits)
    slots = None
    if args.enable_lora:
        from stoker.llm.lora.plan import PlannedSlots

        slots = PlannedSlots(model, problems)
    job = make_job(args, model, slots.with_room(limits) if slots else limits)
    parts = [(model, job, [backend.compile(each) for each in _shares(job, layout)], placement)]
    loads = [placement.load_on_device(parts[0][2], backend)]
    if draft:  # it stops drafting where its own context ends
        context = min(limits.max_context, draft.graph.max_context)
        job = make_job(args, draft, replace(limits, max_context=context, stages=1))
        parts.append((draft, job, [backend.compile(job)], Placement()))
        loads.append(together(parts[1][2] * placement.replicas))
    if tower:
        loads.append(together([tower] * placement.replicas))

    wishes = CacheConfig(
        args.max_model_len,
        args.kv_cache_memory_bytes,
        args.gpu_memory_utilization,
        args.mem_fraction_static,
    )
    memory = placement.memory(backend)
    if not (backend.cards or placement.hosts):
        memory = _within_allowances(memory, placement.processes, placement.threads(args))
    plan = plan_cache(loads, limits, memory, wishes)
    problems += plan.problems

    def planned(index: int, draft: PlannedModel | None = None) -> PlannedModel:
        own = parts[index][1].limits
        own = replace(own, max_context=min(plan.context, own.max_context))
        return PlannedModel(*parts[index], backend, memory, own, plan.caches[index], draft)

    return replace(planned(0, planned(1) if draft else None), tower=tower, slots=slots)


def _within_allowances(memory: machine.Memory, processes: int, threads: int) -> machine.Memory:
    for total, available, source, is_shared in machine.allowances():
        copies = 1 if is_shared else processes
        later = (LATER_BYTES + threads * STACK_BYTES) * processes
        room = max(available * copies - later, available * copies // 2)
        machine.share_heaps()
        if room < memory.available:
            log.warning(f"{source} leaves {machine.describe_bytes(room)} for the model and cache.")
            memory = memory._replace(total=min(memory.total, total * copies), available=room)
    return memory


def _shares(job: ModelSpec, layout: Layout) -> list[ModelSpec]:
    check_layout(job, layout)
    jobs = shard(job, layout, range(layout.ranks))
    if layout.by_expert and (layout.tensor == 1 or not any(w.experts for w in job.graph.weights)):
        reason = "there is one tensor rank" if layout.tensor == 1 else "this model has no experts"
        log.warning(f"--enable-expert-parallel has no effect: {reason}.")
    last = jobs[-1].graph
    if any(isinstance(node, AllGather) and node is not last.logits for node in last.nodes):
        log.warning(
            f"Some layers' inputs cannot be split {layout.tensor} ways between their groups, "
            "so ranks meet twice as often there: --pipeline-parallel-size has no such cost."
        )
    return jobs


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
            runner="generate",
            load_format="dummy" if args.load_format == "dummy" else "auto",
            seed=args.seed,
            language_model_only=True,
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
    from stoker.loader.defaults import read_defaults

    if args.chat_template is not None:
        from stoker.text.chat.template import read_template_flag

        with problems.gathering():
            read_template_flag(args.chat_template)
    if planned is not None:
        with problems.gathering():
            read_defaults(args, planned)

"""The second step of a start: from checked models to a `ModelPlan`, with no weight read yet."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.backends.base import Backend
from stoker.config.engine import EngineArgs
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems, StartError
from stoker.graph.ops import Graph
from stoker.loader.check import CheckedStart, check_models, head_was_misjudged
from stoker.loader.component import Component, compile_component
from stoker.loader.defaults import Defaults, read_defaults
from stoker.loader.devices import open_backend
from stoker.loader.load import load_component
from stoker.loader.memory import CacheConfig, plan_cache, within_allowances
from stoker.loader.model import Role
from stoker.loader.placement import Placement, place
from stoker.loader.pooling.task import Task
from stoker.loader.runner import ModelRunner
from stoker.machine import Memory, describe_bytes
from stoker.weights.binding import Binding

if TYPE_CHECKING:
    from threading import Event

    from stoker.loader.lora.slots import LoraSlots
    from stoker.multimodal.vision import Vision

log = logging.getLogger("stoker")

MIN_OUTPUT_ROWS = 256  # so that scoring a prompt does not crawl where `max_num_seqs` is small


@dataclass(frozen=True)
class ModelPlan:
    """All that a start will load: a list of components, fitted together into one device's memory.

    A draft has the decoder's vocabulary and step limits, perhaps a shorter context, and a cache
    that holds as many full contexts as the decoder's.
    """

    args: EngineArgs
    checked: CheckedStart
    components: Sequence[Component]  # the decoder first
    memory: Memory  # of the device that the plan was fitted to
    lora: LoraSlots | None

    @property
    def decoder(self) -> Component:
        return self.components[0]

    @property
    def encoder(self) -> Component | None:
        return self._find("encoder")

    @property
    def draft(self) -> Component | None:
        return self._find("draft")

    def _find(self, role: Role) -> Component | None:
        return next((each for each in self.components if each.model.role == role), None)

    @property
    def backend(self) -> Backend:
        return self.decoder.backend

    @property
    def limits(self) -> StepLimits:
        return self.decoder.limits

    @property
    def cache(self) -> CacheLayout:
        return self.decoder.cache

    @property
    def dtype(self) -> str:
        return self.decoder.model.dtype

    @property
    def vocab_size(self) -> int:
        """The size of the model's vocabulary. The tokenizer's may differ."""
        return self.decoder.model.graph.vocab_size

    @property
    def task(self) -> Task | None:
        return self.checked.task

    @property
    def vision(self) -> Vision | None:
        return self.checked.vision

    @property
    def generation_config(self) -> dict[str, Any]:
        """The checkpoint's generation_config.json, or empty."""
        return self.checked.generation_config

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return self.checked.eos_token_ids

    @property
    def bindings(self) -> list[Binding]:
        """The bindings of the served checkpoint's weights, which an update replaces."""
        return [each.model.binding for each in (self.decoder, self.encoder) if each]

    @cached_property
    def tokenizer_folder(self) -> Path:
        """The folder with tokenizer.json and its companions, downloaded if need be."""
        return self.checked.tokenizer.tokenizer_folder()

    @property
    def summary(self) -> dict[str, str]:
        """A readable line each for "model", "kernels", "memory", "context" and any other part."""
        lines = {
            "model": self.decoder.description,
            "kernels": self.decoder.kernels,
            "memory": self.decoder.memory_description,
            "context": f"{self.limits.max_context:,} tokens, up to {self.limits.max_sequences} "
            "requests at once",
        }
        if commit := self.decoder.model.files.commit:
            lines["commit"] = commit
        if self.task:
            lines["task"] = self.task.description
        if draft := self.draft:
            lines["draft"] = f"{draft.description}: {draft.memory_description}"
            if commit := draft.model.files.commit:
                lines["draft"] += f", at commit {commit}"
        if self.encoder and self.vision:
            counts = self.args.limit_mm_per_prompt
            kinds = [f"{kind}s" for kind in self.vision.processor.placeholders if counts[kind]]
            size = describe_bytes(self.encoder.footprint.weight_bytes)
            lines["vision"] = f"{' and '.join(kinds)}, by a tower with {size} of weights"
        if self.lora:
            lines["lora"] = self.lora.summary
        return lines

    def download(self) -> None:
        """Fetch all that the hub cache lacks now, rather than when it is first needed."""
        self.checked.tokenizer.tokenizer_folder()
        for component in self.components:
            if component.model.weights:
                component.model.weights.open()

    def load(self, replica: int = 0, *, abandoned: Event | None = None) -> ModelRunner:
        """Read one replica's weights, but for the draft's. See `load_component`."""
        with ExitStack() as on_failure:
            decoder, encoder = load_component(self.args, self.decoder, replica, abandoned), None
            on_failure.callback(decoder.close)
            if (tower := self.encoder) and self.vision:
                encoder = self.vision.encoder(load_component(self.args, tower), tower.cache)
            on_failure.pop_all()
        return ModelRunner(decoder, encoder, self.lora.new_table() if self.lora else None)

    def follow_up(self) -> None:
        """After a good start, note the hub commits that it took, and look for newer ones."""
        model, tokenizer = self.decoder.model, self.checked.tokenizer
        model.files.follow_up("start with --revision main", is_whole=model.weights is not None)
        if tokenizer is not model.files:
            tokenizer.follow_up(f"run `hf download {tokenizer.name}`", is_whole=True)
        if draft := self.checked.draft:
            fix = 'give --speculative-config "revision": "main"'
            draft.files.follow_up(fix, is_whole=draft.weights is not None)


class Findings(NamedTuple):
    """The result of all the checks of a start."""

    problems: Problems
    plan: ModelPlan | None  # with problems, what was asked for: it must not be loaded


def plan_model(args: EngineArgs) -> ModelPlan:
    """Check and plan a start. Raises one `StartError` with all its problems.

    Weights are downloaded only where nothing else can tell whether the head is tied.
    """
    problems, plan = _check_and_plan(args, config_suffices=False)
    if problems:
        _check_request_defaults(args, plan, problems)  # which a good start reads for itself
    problems.raise_if_any()
    assert plan is not None
    if any(map(head_was_misjudged, plan.checked.models)):
        return plan_model(args)
    return plan


def preflight(args: EngineArgs, *, config_suffices: bool = False) -> Findings:
    """Run the checks of a start, and raise nothing. See `check_models`."""
    problems, plan = findings = _check_and_plan(args, config_suffices)
    _check_request_defaults(args, plan, problems)
    return findings


def request_defaults(args: EngineArgs, plan: ModelPlan) -> Defaults:
    """What requests get unless they say otherwise. Raises `StartError`."""
    context = plan.limits.max_context
    return read_defaults(args, plan.generation_config, plan.eos_token_ids, plan.vocab_size, context)


def _check_and_plan(args: EngineArgs, config_suffices: bool) -> Findings:
    problems, plan = Problems(), None
    checked = check_models(args, problems, config_suffices=config_suffices)
    if checked and args.max_model_len:
        with problems.gathering():
            _check_context(args.max_model_len, checked.decoder.graph)
    with problems.gathering():
        placement = place(args)
        dtype = checked.decoder.dtype if checked else "bfloat16"
        backend = open_backend(placement.for_one_rank(args), dtype)
        with problems.gathering():
            placement.check(args, backend)
        if checked:
            lora = _plan_lora(args, checked, problems)
            compiled = _compile(args, checked, lora, placement, backend)
            memory = _memory(args, placement, backend)
            plan = ModelPlan(args, checked, _fit(args, compiled, memory, problems), memory, lora)
    return Findings(problems, plan)


def _plan_lora(args: EngineArgs, checked: CheckedStart, problems: Problems) -> LoraSlots | None:
    if not args.enable_lora:
        return None
    from stoker.loader.lora.slots import LoraSlots

    return LoraSlots(args, checked, problems)


def _compile(
    args: EngineArgs,
    checked: CheckedStart,
    lora: LoraSlots | None,
    placement: Placement,
    backend: Backend,
) -> list[Component]:
    """A component for each model. Only the decoder is split over ranks."""
    stages = placement.layout.stages
    limits = StepLimits(
        max_tokens=args.max_num_batched_tokens or max(backend.step_tokens, args.max_num_seqs),
        max_sequences=args.max_num_seqs,
        max_outputs=max(args.max_num_seqs, MIN_OUTPUT_ROWS),
        max_context=args.max_model_len or checked.decoder.graph.max_context,
        stages=stages,
        async_scheduling=backend.async_scheduling and stages == 1,
    )
    if checked.task:
        limits = checked.task.fitted(limits, args)
    if vision := checked.vision:
        limits = vision.with_room(limits, is_chosen=bool(args.max_num_batched_tokens))

    decoder_limits = lora.with_room(limits) if lora else limits
    components = [compile_component(args, checked.decoder, decoder_limits, backend, placement)]
    if checked.encoder and vision:
        encoder = compile_component(args, checked.encoder, vision.encoder_limits, backend)
        components.append(replace(encoder, output_cache_bytes=vision.cache.max_bytes))
    if draft := checked.draft:
        context = min(limits.max_context, draft.graph.max_context)  # where it stops drafting
        draft_limits = replace(limits, max_context=context, stages=1)
        components.append(compile_component(args, draft, draft_limits, backend))
    return components


def _memory(args: EngineArgs, placement: Placement, backend: Backend) -> Memory:
    memory = placement.memory(backend)
    if backend.num_gpus or placement.hosts:
        return memory
    return within_allowances(memory, placement.processes, placement.threads(args))


def _fit(
    args: EngineArgs, components: list[Component], memory: Memory, problems: Problems
) -> list[Component]:
    """The components, each with its share of the memory."""
    config = CacheConfig(
        args.max_model_len,
        args.kv_cache_memory_bytes,
        args.gpu_memory_utilization,
        args.mem_fraction_static,
    )
    demands = [each.demand(args.data_parallel_size) for each in components]
    found = plan_cache(demands, components[0].limits, memory, config)
    problems += found.problems
    pairs = zip(components, found.caches, strict=True)
    return [component.with_cache(cache, found.context) for component, cache in pairs]


def _check_context(context: int, graph: Graph) -> None:
    if context <= graph.max_context:
        return
    problem = f"--max-model-len {context} is more than this model's {graph.max_context} tokens"
    if graph.has_position_table:
        raise StartError(f"{problem}, and it has weights for no further position: lower it.")
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() not in ("1", "true"):
        raise StartError(f"{problem}: lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.")
    log.warning(f"{problem}: expect poor answers beyond that.")


def _check_request_defaults(args: EngineArgs, plan: ModelPlan | None, problems: Problems) -> None:
    if args.chat_template is not None:
        from stoker.text.templates.rendering import read_template_flag

        with problems.gathering():
            read_template_flag(args.chat_template)
    if plan is not None:
        with problems.gathering():
            request_defaults(args, plan)

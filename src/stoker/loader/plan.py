"""The second step of a start: gives each checked model its kernels, as a part of a `ModelPlan`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from stoker.backends.base import Backend
from stoker.config.engine import EngineArgs
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems
from stoker.graph.costs import count_parameters, expert_traffic, key_costs
from stoker.graph.shard import ParallelLayout
from stoker.loader.budget import Needs
from stoker.loader.check import CheckedStart
from stoker.loader.checked_plan import Plan
from stoker.loader.component import Component, compile_component
from stoker.loader.memory import needs_of
from stoker.loader.model import Role
from stoker.loader.placement import Placement
from stoker.machine import Memory, describe_bytes

if TYPE_CHECKING:
    from stoker.loader.lora.slots import LoraSlots

MIN_OUTPUT_ROWS = 256  # so that scoring a prompt does not crawl where `max_num_seqs` is small


class ModelPlan(Plan):
    """All that a start will load: a list of components, fitted together into one device's memory.

    A draft has the decoder's vocabulary and step limits, perhaps a shorter context, and a cache
    that holds as many full contexts as the decoder's.
    """

    components: Sequence[Component]  # the decoder first
    memory: Memory  # of the device that the plan was fitted to

    @property
    def decoder(self) -> Component:
        return self.components[0]

    @property
    def encoder(self) -> Component | None:
        return self._find("encoder")

    @property
    def draft(self) -> Component | None:
        return self._find("draft")

    @property
    def has_offload(self) -> bool:
        return bool(self.decoder.offload)

    @property
    def needs(self) -> Needs:
        return needs_of(self.args, self.components, self.memory)

    @property
    def has_draft_head(self) -> bool:
        return self.decoder.model.draft_head is not None

    @property
    def expert_traffic(self) -> tuple[float, float]:
        """What the decoder's experts add to the cost of a draft."""
        return expert_traffic(self.decoder.spec, self.decoder.footprint.plain_bits)

    @property
    def key_costs(self) -> dict[int | None, float]:
        """What the decoder's attention adds to the cost of a row."""
        return key_costs(self.decoder.spec.graph)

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
    def summary(self) -> dict[str, str]:
        lines = {
            "model": self.decoder.description,
            "kernels": self.decoder.kernels,
            "memory": self.decoder.memory_description,
            "context": f"{self.limits.max_context:,} tokens, up to {self.decoder.concurrency}",
        }
        if experts := self.decoder.offload_description:
            lines["experts"] = experts
        if state := self.decoder.state_description:
            lines["state"] = state
        files = self.decoder.model.files
        if (parts := list(files.gguf_parts)) and not files.name.endswith(parts[0]):
            lines["file"] = parts[0] + f", and {len(parts) - 1} more" * (len(parts) > 1)
        if commit := files.commit:
            lines["commit"] = commit
        if self.task:
            lines["task"] = self.task.description
        if draft := self.draft:
            lines["draft"] = f"{draft.description}: {draft.memory_description}"
            if commit := draft.model.files.commit:
                lines["draft"] += f", at commit {commit}"
        if head := self.decoder.model.draft_head:
            size = f"{count_parameters(head.graph) / 1e6:,.1f}M parameters, {head.format}"
            lines["draft"] = f"the head in {head.source.name} ({size}), counted with the model"
        if self.encoder and self.vision:
            counts = self.args.limit_mm_per_prompt
            kinds = [f"{kind}s" for kind in self.vision.processor.placeholders if counts[kind]]
            size = describe_bytes(self.encoder.footprint.weight_bytes)
            lines["vision"] = f"{' and '.join(kinds)}, by a tower with {size} of weights"
            if (own := self.encoder.model.files) is not files:
                lines["vision"] += f", from {own.name}"
        if self.lora:
            lines["lora"] = self.lora.summary
        return lines


def plan_lora(args: EngineArgs, checked: CheckedStart, problems: Problems) -> LoraSlots | None:
    """The slots that the decoder keeps for adapters, if the flags ask for any."""
    if not args.enable_lora:
        return None
    from stoker.loader.lora.slots import LoraSlots

    return LoraSlots(args, checked, problems)


def plan_components(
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
        from stoker.loader.vision import compile_encoder

        tokens = min(vision.tile_tokens, limits.max_context)
        components.append(compile_encoder(args, checked.encoder, vision, tokens, backend))
    if draft := checked.draft:
        context = min(limits.max_context, draft.graph.max_context)  # where it stops drafting
        draft_limits = replace(limits, max_context=context, stages=1)
        # With async scheduling, each rank has the whole of it, to draft behind its own steps.
        copies = placement if limits.async_scheduling else Placement()
        whole = replace(copies, layout=ParallelLayout())
        components.append(compile_component(args, draft, draft_limits, backend, whole))
    return components

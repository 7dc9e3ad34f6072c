"""A model that has been checked and given its kernels and its memory, and is ready to load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.backends.base import Backend, Executable, Footprint
from stoker.contracts.cache import PAGE_TOKENS, CacheLayout
from stoker.contracts.runner import Runner, StepLimits
from stoker.graph import costs
from stoker.graph.shard import Layout
from stoker.graph.spec import ModelSpec
from stoker.llm.pooling.task import Task
from stoker.loader.check import CheckedModel
from stoker.loader.load import load_weights, loading_progress
from stoker.loader.placement import Placement, largest
from stoker.machine import Memory, describe_bytes

if TYPE_CHECKING:
    from threading import Event

    from stoker.llm.lora.plan import PlannedSlots
    from stoker.llm.vision.plan import PlannedTower


@dataclass(frozen=True)
class PlannedModel:
    model: CheckedModel
    job: ModelSpec  # of the whole model
    executables: Sequence[Executable]  # of each rank
    placement: Placement
    backend: Backend
    memory: Memory  # of the device that the plan was fitted to
    limits: StepLimits
    cache: CacheLayout
    # The draft model of --speculative-config. It has the same vocabulary and step limits, perhaps
    # a shorter context, and a cache that holds as many full contexts as this one.
    draft: PlannedModel | None = None
    tower: PlannedTower | None = None  # for images and video
    slots: PlannedSlots | None = None  # for LoRA adapters

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.layout.ranks

    @cached_property
    def executable(self) -> Footprint:
        """The most that any rank needs."""
        return largest(self.executables)

    @property
    def kernels(self) -> str:
        each = f" for each of {self.layout}" if self.ranks > 1 else ""
        copies = f", in each of {count} replicas" if (count := self.placement.replicas) > 1 else ""
        return self.backend.description + each + copies

    @property
    def dtype(self) -> str:
        return self.model.dtype

    @property
    def vocab_size(self) -> int:
        """Of the model; the tokenizer's may differ."""
        return self.model.graph.vocab_size

    @property
    def task(self) -> Task | None:
        return self.model.task

    @property
    def generation_config(self) -> dict[str, Any]:
        """The checkpoint's generation_config.json, or empty."""
        return self.model.generation_config

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """From config.json and generation_config.json."""
        return self.model.eos_token_ids

    @cached_property
    def tokenizer_folder(self) -> Path:
        """With tokenizer.json, tokenizer_config.json and so on, downloaded if need be."""
        return self.model.tokenizer.tokenizer_folder()

    @cached_property
    def parameters(self) -> int:
        return costs.count_parameters(self.model.graph)

    @property
    def weight_bytes_per_token(self) -> int:
        return costs.weight_bytes_per_token(self.job, self.executable.plain_bits)

    @property
    def flops_per_token(self) -> int:
        return costs.flops_per_token(self.model.graph)

    @property
    def cache_bytes(self) -> int:
        return self.cache.num_pages * self.executable.pages.page_bytes

    @property
    def cache_tokens(self) -> int:
        """In requests of the full context. Short ones gain less from layers with a window."""
        pages = -(-self.limits.max_context // PAGE_TOKENS)
        return self.cache.num_pages * pages // self._pages_per_context * PAGE_TOKENS

    @property
    def requests_at_full_context(self) -> float:
        return self.cache.num_pages / self._pages_per_context

    @property
    def _pages_per_context(self) -> int:
        return self.cache.pages_needed(self.limits.max_context, self.limits.max_tokens)

    @property
    def summary(self) -> dict[str, str]:
        """A readable line each for "model", "kernels", "memory", "context" and any other part."""
        model, count = self.model, self.parameters
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
        cache_type = "" if self.job.cache_dtype == self.dtype else f"{self.job.cache_dtype} "
        lines = {
            "model": f"{model.args.model} ({model.model_type}, {size} parameters, {model.format})",
            "kernels": self.kernels,
            "memory": f"{describe_bytes(self.executable.weight_bytes)} of weights, and up to "
            f"{describe_bytes(self.cache_bytes)} of {cache_type}KV cache "
            f"({self.cache_tokens:,} tokens){' on each rank' * (self.ranks > 1)}",
            "context": f"{self.limits.max_context:,} tokens, up to {self.limits.max_sequences} "
            "requests at once",
        }
        if model.files.commit:
            lines["commit"] = model.files.commit
        if self.task:
            lines["task"] = self.task.description
        if self.draft:
            lines["draft"] = "{model}: {memory}".format_map(self.draft.summary)
            if commit := self.draft.model.files.commit:
                lines["draft"] += f", at commit {commit}"
        if self.tower:
            lines["vision"] = self.tower.summary
        if self.slots:
            lines["lora"] = self.slots.summary
        return lines

    def download(self) -> None:
        """Fetch all that the cache lacks now, rather than when it is first needed."""
        self.model.tokenizer.tokenizer_folder()
        if self.model.weights:
            self.model.weights.open()
        if self.draft:
            self.draft.download()

    def follow_up(self, fix: str = "start with --revision main") -> None:
        """For after a good start: notes the hub commits that it took, and looks for newer ones."""
        files, tokenizer = self.model.files, self.model.tokenizer
        files.follow_up(fix, is_whole=self.model.weights is not None)
        if self.model.args.tokenizer and tokenizer is not files:
            tokenizer.follow_up(f"run `hf download {tokenizer.name}`", is_whole=True)
        if self.draft:
            self.draft.follow_up('give --speculative-config "revision": "main"')

    def load(self, replica: int = 0, *, abandoned: Event | None = None) -> Runner:
        """Download and read the weights, mostly without the GIL.

        Several ranks or replicas are loaded in processes of their own, which end as soon as the
        start is `abandoned`.
        """
        with loading_progress(self.parameters) as progress:
            if self.placement.processes > 1:
                from stoker.loader.ranks import start_ranks

                runner: Runner = start_ranks(self, replica, progress, abandoned)
            else:
                pages = self.cache.num_pages
                runner = load_weights(self.model, self.executables[0], pages, progress)
        if self.slots is None:
            return runner
        from stoker.llm.lora.runner import AdapterRunner

        return AdapterRunner(runner, self.slots)

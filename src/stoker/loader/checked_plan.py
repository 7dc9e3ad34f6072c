"""The part of a plan that needs no backend, which is all that preparing requests asks for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.tensors import StoredTensor, TensorInfo
from stoker.checkpoint.tokenizer import TokenizerSource
from stoker.config.engine import EngineArgs
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.graph.costs import count_parameters
from stoker.graph.ops import Embed, Graph
from stoker.loader.budget import Needs
from stoker.loader.check import CheckedStart
from stoker.machine import describe_count
from stoker.records import Frozen, Record
from stoker.weights.binding import Binding

if TYPE_CHECKING:
    from stoker.loader.lora.slots import LoraSlots
    from stoker.loader.pooling.task import Task
    from stoker.loader.routing import RoutingLayout
    from stoker.multimodal.vision import Vision

# Checkpoints that were trained to decide in a way of their own may pass for their base model.
_DECISION_KEYS = ("knowline_config",)
_DECISION_FILES = ("joint_head_config.json", "decision_config.json", "decision.json")


class Contents(Frozen):
    """What a checkpoint holds. Only listings read its totals, so they are added up late."""

    model_type: str
    format: str  # of its weights, in words
    graph: Graph
    tensors: Mapping[str, TensorInfo]

    @cached_property
    def parameters(self) -> int:
        return count_parameters(self.graph)

    @cached_property
    def num_bytes(self) -> int:
        """As they are stored."""
        return sum(x.num_bytes for x in self.tensors.values() if isinstance(x, StoredTensor))

    def __str__(self) -> str:
        return f"{self.model_type}, {describe_count(self.parameters)} parameters, {self.format}"


class Plan(Record, ABC):
    """The checked models of a start, and the sizes that it has settled on."""

    args: EngineArgs
    checked: CheckedStart
    lora: LoraSlots | None

    @property
    @abstractmethod
    def limits(self) -> StepLimits: ...

    @property
    @abstractmethod
    def cache(self) -> CacheLayout: ...

    @property
    @abstractmethod
    def has_offload(self) -> bool:
        """Whether its experts stay on disk."""

    @property
    @abstractmethod
    def summary(self) -> dict[str, str]:
        """A readable line each for "model", "kernels", "memory", "context" and any other part."""

    @property
    @abstractmethod
    def needs(self) -> Needs: ...

    @property
    def contents(self) -> Contents:
        decoder = self.checked.decoder
        tensors = (decoder.weights and decoder.weights.tensors) or {}
        return Contents(decoder.model_type, decoder.format, decoder.graph, tensors)

    @property
    def is_gguf(self) -> bool:
        return bool(self.checked.decoder.files.gguf_parts)

    @property
    def vocab_size(self) -> int:
        """The size of the model's vocabulary. The tokenizer's may differ."""
        return self.checked.decoder.graph.vocab_size

    @property
    def task(self) -> Task | None:
        return self.checked.task

    @property
    def vision(self) -> Vision | None:
        return self.checked.vision

    @property
    def routing(self) -> RoutingLayout | None:
        return self.checked.routing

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
        return [each.binding for each in (self.checked.decoder, self.checked.encoder) if each]

    @property
    def embedding_width(self) -> int:
        return self.checked.decoder.graph.of_type(Embed)[0].width

    @cached_property
    def decision_mark(self) -> str | None:
        """The config key or the file by which it is a decision model, and no plain chat model."""
        config, files = self.checked.decoder.config, self.checked.decoder.files
        keys = [key for key in _DECISION_KEYS if config.has(key) or key in self.args.hf_overrides]
        known = [name for name in _DECISION_FILES if not files.was_cached_without(name)]
        return next(iter(keys or files.find(known)), None)

    @cached_property
    def tokenizer_source(self) -> TokenizerSource | None:
        """The tokenizer's files, downloaded if need be."""
        return self.checked.tokenizer.tokenizer() if self.checked.tokenizer else None

    def download(self) -> None:
        """Fetch all that the hub cache lacks now, rather than when it is first needed."""
        if self.checked.tokenizer:
            self.checked.tokenizer.tokenizer()
        for model in (*self.checked.models, self.checked.decoder.draft_head):
            if model and model.weights:
                model.weights.open()

    def pin_commits(self) -> None:
        """After a good start, note the hub commits that it took, and look for newer ones."""
        model, tokenizer = self.checked.decoder, self.checked.tokenizer
        model.files.pin_commit("start with --revision main", is_whole=model.weights is not None)
        if tokenizer and tokenizer is not model.files:
            fix = f"run `hf download {tokenizer.name}`"
            if tokenizer.gguf_parts:  # that command takes no tag
                fix = "start it once as the model, with --revision main"
            tokenizer.pin_commit(fix, is_whole=True)
        if (draft := self.checked.draft or model.draft_head) and draft.files is not model.files:
            fix = 'give --speculative-config "revision": "main"'
            draft.files.pin_commit(fix, is_whole=draft.weights is not None)

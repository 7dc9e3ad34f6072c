"""One graph with its weights: where it comes from, and what is known of it once it is checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from stoker.backends.base import Guessable, Headed
from stoker.checkpoint.base import Checkpoint, StoredWeights
from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import Tensor
from stoker.checkpoint.weight_cache import WeightCache, identify
from stoker.contracts.runner import Runner, StepLimits
from stoker.errors import StartError
from stoker.graph.heads import DRAFT_LOGITS, HeadGraph, attach, is_of_head
from stoker.graph.ops import Graph, Weight
from stoker.records import Record
from stoker.version import __version__
from stoker.weights.binding import Binding
from stoker.weights.source import WeightSource

# The decoder is the model that requests are for, even where it only embeds. The encoder turns
# pictures into the decoder's input embeddings, and the draft guesses the decoder's next tokens.
# A head guesses them too, but is no component: it runs as a part of the decoder.
Role = Literal["decoder", "encoder", "draft", "head"]

OFFSETS = "d2t"  # the tensor of a head with logits for only some tokens: `i + d2t[i]` are those


class ModelSource(Record):
    """Which checkpoint to read, and how. The fields mean what the flags of their names do."""

    name: str  # on the hub, or a path
    revision: str | None
    download_dir: str | None
    dtype: str
    quantization: str | None
    is_dummy: bool  # its weights are made up from the seed
    seed: int
    weight_cache_bytes: int
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    load_format: str = "auto"
    hf_token: str | bool | None = None


class CheckedModel(Record):
    """A graph, each of whose weights is bound to tensors of a checkpoint."""

    role: Role
    source: ModelSource
    files: Checkpoint
    config: Config  # with the overrides
    graph: Graph
    dtype: str
    binding: Binding
    weights: StoredWeights | None  # None where they are not wanted, or were not found
    head_is_guess: bool = False  # a stored head is taken for a copy until it is downloaded
    draft_head: CheckedModel | None = None

    @cached_property
    def running_graph(self) -> Graph:
        """The graph with its draft head attached."""
        return attach(self.graph, self._head_graph) if self.draft_head else self.graph

    @property
    def quantizations(self) -> Mapping[Weight, Quantization]:
        """The formats of the weights of `running_graph`."""
        own = self.binding.quantizations
        return {**own, **self.draft_head.quantizations} if self.draft_head else own

    @property
    def model_type(self) -> str:
        return self.config.text("model_type")

    @property
    def format(self) -> str:
        return self.binding.description or self.dtype

    def open_weights(self, *, exceed_memory: bool) -> tuple[WeightSource, WeightCache | None]:
        """The weights, downloaded if need be, and the disk cache for their packed form."""
        source, identity = self._open()
        if self.draft_head:
            of_head, head_identity = self.draft_head._open()
            source, identity = _WithHead(source, of_head), identity and (identity, head_identity)
        name, most_bytes = self.source.name, self.source.weight_cache_bytes
        cache = WeightCache(name, self.format, identity, most_bytes, exceed_memory)
        return source, cache if identity or exceed_memory else None

    def with_drafting(self, runner: Headed, limits: StepLimits) -> Runner:
        """The runner of `running_graph`, as a `Drafting` or `Guessing` one if there is a head."""
        if self.draft_head is None:
            return runner
        has_cache, vocabulary = self._head_graph.has_cache, self._draft_vocabulary()
        if limits.async_scheduling:
            cast(Guessable, runner).guess_by_head(has_cache=has_cache, vocabulary=vocabulary)
            return runner
        from stoker.backends.drafting import DraftingRunner

        return DraftingRunner(runner, has_cache=has_cache, vocabulary=vocabulary)

    @property
    def _head_graph(self) -> HeadGraph:
        assert self.draft_head and isinstance(self.draft_head.graph, HeadGraph)
        return self.draft_head.graph

    def _open(self) -> tuple[WeightSource, object]:
        """Its own weights, and all that decides their packed form if that is to be kept."""
        source = self.source
        if self.weights is None:
            return self.binding.dummy_source(source.seed), None
        files, identity = self.weights.open(), None
        if source.weight_cache_bytes:
            reading = __version__, self.config.values, source.quantization, self.dtype
            identity = identify(files.paths), reading
        return self.binding.source(files), identity

    def _draft_vocabulary(self) -> list[int] | None:
        """The token of each of the head's logits, unless it has them all."""
        head, logits = self.draft_head, self._head_graph.outputs.get(DRAFT_LOGITS)
        if head is None or logits is None or logits.width == self.graph.vocab_size:
            return None
        tokens = np.arange(logits.width)
        if head.weights:
            tokens += head.weights.open().read(OFFSETS).array
        if tokens.min() < 0 or tokens.max() >= self.graph.vocab_size:
            raise StartError(
                f"The draft head's {OFFSETS} names tokens beyond the model's "
                f"{self.graph.vocab_size:,}: choose a head that was trained for this model."
            )
        return list(tokens.tolist())


class _WithHead(NamedTuple):
    """The `WeightSource` of a model and its draft head."""

    model: WeightSource
    head: WeightSource

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        return (self.head if is_of_head(weight) else self.model).read(weight, expert)

    def release(self) -> None:
        self.model.release()
        self.head.release()

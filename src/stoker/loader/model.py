"""One graph with its weights: where it comes from, and what is known of it once it is checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.checkpoint.base import Checkpoint, StoredWeights
from stoker.checkpoint.config import Config
from stoker.checkpoint.weight_cache import WeightCache, identify
from stoker.graph.ops import Graph
from stoker.version import __version__
from stoker.weights.binding import Binding
from stoker.weights.source import WeightSource

# The decoder is the model that requests are for, even where it only embeds. The encoder turns
# pictures into the decoder's input embeddings, and the draft guesses the decoder's next tokens.
Role = Literal["decoder", "encoder", "draft"]


@dataclass(frozen=True)
class ModelSource:
    """Which checkpoint to read, and how. The fields mean what the flags of their names do."""

    name: str  # on the hub, or a folder
    revision: str | None
    download_dir: str | None
    dtype: str
    quantization: str | None
    is_dummy: bool  # its weights are made up from the seed
    seed: int
    weight_cache_bytes: int
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckedModel:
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

    @property
    def model_type(self) -> str:
        return self.config.text("model_type")

    @property
    def format(self) -> str:
        return self.binding.description or self.dtype

    def open_weights(self) -> tuple[WeightSource, WeightCache | None]:
        """The weights, downloaded if need be, and the disk cache for their packed form."""
        source = self.source
        if self.weights is None:
            return self.binding.dummy_source(source.seed), None
        files, cache = self.weights.open(), None
        if source.weight_cache_bytes:
            reading = __version__, self.config.values, source.quantization, self.dtype
            identity = identify(files.paths), reading
            cache = WeightCache(source.name, self.format, identity, source.weight_cache_bytes)
        return self.binding.source(files), cache

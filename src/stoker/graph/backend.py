"""What a backend does before there is a runner: say what a graph will cost, then load it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor
from stoker.checkpoint.weight_cache import WeightCache
from stoker.contracts.runner import Runner, StepLimits
from stoker.graph.cache_layout import PageLayout
from stoker.graph.ops import Exchange, Graph, Weight
from stoker.machine import Memory

Progress = Callable[[int], object]  # called with each further number of parameters loaded
# By a weight of the whole model and its expert (or 0): as a `WeightSource` would read that.
WeightValues = Mapping[tuple[Weight, int], Tensor | Quantized]

CACHE_BYTES = FLOAT_BYTES | {"float8_e4m3fn": 1, "float8_e5m2": 1}


@dataclass(frozen=True)
class Job:
    graph: Graph
    dtype: str  # of the matrices that are not quantised
    limits: StepLimits
    logprobs_mode: str = "raw_logprobs"
    quantizations: Mapping[Weight, Quantization] = field(default_factory=dict)
    kv_cache_dtype: str | None = None  # a key of CACHE_BYTES; `dtype` by default

    @property
    def cache_dtype(self) -> str:
        return self.kv_cache_dtype or self.dtype


class WeightSource(Protocol):
    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        """In the weight's own shape, with each row contiguous.

        A plain tensor for a weight that the job quantises is for the backend to quantise.
        """

    def release(self) -> None:
        """Says that what was read so far has been used, and need not stay in memory."""


class Link(Protocol):
    """A rank's connection to the others."""

    def exchange(self, node: Exchange, x: Any) -> Any:
        """The node's result, for a tensor or an array of its input, which may be written over.

        A `Receive` has no input, and is given an empty `x` of the right shape and type.
        """


class Footprint(Protocol):
    weight_bytes: int
    plain_bits: int  # read from memory for each weight that is not quantised
    workspace_bytes: int
    pages: PageLayout


class Executable(Footprint, Protocol):
    """A graph with a kernel for every node. It has taken no memory yet."""

    def load(
        self,
        source: WeightSource,
        num_pages: int,
        progress: Progress,
        cache: WeightCache | None = None,  # of use to a backend that packs its weights
        link: Link | None = None,  # for a graph with exchanges
    ) -> Runner: ...


class Backend(Protocol):
    description: str
    step_tokens: int  # the token budget of a step, unless the user sets one
    async_scheduling: bool  # see `StepLimits`
    cards: int  # how many are visible; 0 where the model is in the host's memory

    @property
    def device(self) -> Any:
        """As torch names it."""

    def memory(self) -> Memory: ...

    def compile(self, job: Job) -> Executable:
        """Raises `StartError` if a node has no kernel."""

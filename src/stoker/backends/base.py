"""What a backend does before there is a runner: say what a graph will cost, then load it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight_cache import WeightCache
from stoker.contracts.batch import Span
from stoker.contracts.runner import Runner
from stoker.graph.cache_layout import PageLayout
from stoker.graph.ops import Exchange
from stoker.graph.spec import ModelSpec
from stoker.machine import Memory
from stoker.weights.source import Progress, WeightSource


class Link(Protocol):
    """A rank's connection to the others."""

    def exchange(self, node: Exchange, x: Any) -> Any:
        """The node's result, for a tensor or an array of its input, which may be written over.

        A `Receive` has no input, and is given an empty `x` of the right shape and type.
        """


class Footprint(Protocol):
    """The memory that a graph will take."""

    weight_bytes: int
    offloadable_bytes: int  # of those, the experts that may stay on disk; 0 on a GPU
    gap_bytes: int  # which the weights take beyond that in address space and in a file
    plain_bits: int  # read from memory for each weight that is not quantised
    workspace_bytes: int
    pages: PageLayout


class Slices(Protocol):
    """One step of a graph with `whole_spans`, which is run a piece at a time.

    Stage 0 is all that comes before the first attention, and each attention starts the next. They
    run in order, each over all the rows in order. No other step may come between the pieces.
    """

    splits_rows: bool  # if not, a piece is a whole stage

    def run(self, stage: int, rows: range) -> None:
        """The rows are those of whole outputs."""

    def outputs(self) -> Mapping[str, NDArray[np.float32]]:
        """After the last piece. They last until the next step."""


class Headed(Runner, Protocol):
    """A backend's runner. Where its graph has a draft head, it runs only the model."""

    def slices(self, span: Span) -> Slices:
        """In place of `submit` and `collect`, for a span that has every input for each token."""

    @property
    def head(self) -> Runner | None:
        """Runs the head, in this runner's memory, and sleeps, wakes and closes with it.

        The head's own weights outlast `forget_weights`.
        """

    def taps(self) -> NDArray[np.float32]:
        """The `TAP` of each row of the step just collected. It lasts until the model's next."""


class Guessable(Protocol):
    """The runner of a backend with `async_scheduling`. Either call makes it `Guessing`."""

    def guess_by_head(self, *, has_cache: bool, vocabulary: Sequence[int] | None) -> None:
        """`vocabulary` has the token of each of the head's logits, if it has only some."""

    def guess_by_model(self, draft: Runner, agree: Callable[[Any], Any] | None = None) -> None:
        """One of the same backend. It then sleeps, wakes and closes with this one.

        `agree` gives all ranks the same drafts, as their copies of it may round differently.
        """


class Executable(Footprint, Protocol):
    """A graph with a kernel for every node. It has taken no memory yet."""

    def load(
        self,
        source: WeightSource,
        num_pages: int,
        progress: Progress,
        cache: WeightCache | None = None,  # of use to a backend that packs its weights
        link: Link | None = None,  # for a graph with exchanges
        num_slots: int = 0,  # of recurrent state
    ) -> Headed: ...


class Backend(Protocol):
    """A device and its kernels."""

    description: str
    step_tokens: int  # the token budget of a step, unless the user sets one
    async_scheduling: bool  # see `StepLimits`
    drafts_by_default: bool  # since they change no bit, and rule out nothing that is quicker
    selects_queries: bool  # whether it runs the graphs of `select_queries`
    num_gpus: int  # how many are visible; 0 where the model is in the host's memory

    @property
    def device(self) -> Any:
        """As torch names it."""

    def memory(self) -> Memory: ...

    def compile(self, spec: ModelSpec) -> Executable:
        """Raises `StartError` if a node has no kernel."""

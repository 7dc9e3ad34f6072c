"""What the engine and a backend say to each other: a batch goes in, samples come out."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

from stoker.errors import EngineError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from stoker.checkpoint.quantized import Quantized
    from stoker.checkpoint.tensors import Tensor
    from stoker.graph.ops import Weight

PAGE_TOKENS = 16
NO_PAGE = -1  # in a page table, a page that has left the attention window
NO_TOKEN = -1  # sampled when no token is possible: all are masked, or the logits are not finite


@dataclass(frozen=True)
class CacheLayout:
    """One pool of equal pages, numbered from 0. Memory is taken when a page is first written.

    Layers are dealt into groups of one kind. A page holds `PAGE_TOKENS` tokens for all the layers
    of one group, so a sequence has one page table for each group. In a group with a window `w`,
    the token at position `p` reads positions `p - w + 1` to `p`.
    """

    num_pages: int
    windows: tuple[int | None, ...]

    def pages_needed(self, num_tokens: int, max_step_tokens: int) -> int:
        """The most pages that one sequence of this length holds at any moment."""
        whole = -(-num_tokens // PAGE_TOKENS)
        return sum(
            whole
            if window is None
            else min(whole, -(-(window - 1 + max_step_tokens) // PAGE_TOKENS) + 1)
            for window in self.windows
        )


@dataclass(frozen=True)
class StepLimits:
    """What a runner has room for."""

    max_tokens: int  # computed in one step
    max_sequences: int
    max_outputs: int  # rows of logits in one step; at least `max_sequences`
    max_context: int  # tokens in one sequence, the last sampled one included
    stages: int = 1  # of a pipeline: so many steps may be in flight, if none needs another's draws
    looks_ahead: bool = False  # with one stage: a second step may be, with `Span.pending`
    max_adapters: int = 0  # different ones in one step
    max_adapter_rank: int = 0


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one sequence's tokens are drawn. The values are already checked and normalised."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; below the vocabulary size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    logprobs: int | None = None  # how many of the best tokens to report, up to the vocabulary size
    prompt_logprobs: int | None = None


class Medium(Protocol):
    """A picture, a tile or a frame, whose encoder gives the embeddings of `tokens[start:end]`."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def key(self) -> bytes:
        """A digest of the content."""

    @property
    def is_block(self) -> bool:
        """Whether its tokens see each other both ways. If so, a step has the rows for them."""

    @property
    def cost(self) -> int:
        """The encoder's work, in tokens of a step; 0 while its result is cached."""


class Adapter(Protocol):
    @property
    def key(self) -> bytes:
        """A digest of the weights."""


@dataclass(slots=True)
class Span:
    """One sequence's share of a step: compute `tokens[start:end]`.

    Each position from `first_output` up to `end` yields one `Sample` about the token after it. If
    `tokens` has that token, and not as a draft, it is scored (a prompt logprob). Otherwise it is
    drawn, just as if `tokens` ended at that position. The runner reads the arrays only during
    `submit`.
    """

    tokens: array[int]  # type code "i": all known tokens, the prompt first
    num_prompt_tokens: int
    start: int
    end: int
    first_output: int  # `end` for no output
    page_tables: Sequence[array[int]]  # type code "i": one for each group, from position 0
    sampling: Sampling
    banned_token_ids: Sequence[int] = ()  # for all of the span's draws
    # Type code "I", or None: the draw may be token `t` only if bit `t % 32` of word `t // 32` is
    # set. It covers the whole vocabulary, and applies before even the raw logprobs are taken.
    # Each draw has its own `ceil(vocabulary size / 32)` words, one after another.
    mask: array[int] | None = None
    num_drafts: int = 0  # this many at the end of `tokens` are guesses, which the draws check
    # If set, the span is the last of `tokens`, which only holds the place of a token that is still
    # being drawn: this sample's, counted in the step submitted just before. If that is `NO_TOKEN`,
    # any token will do. Such a span has no mask and no drafts.
    pending: int | None = None
    # Runs of positions, as (start, end), that see each other both ways in the layers that allow it.
    # A span may start within one, but never ends within one.
    blocks: Sequence[tuple[int, int]] = ()
    # The engine says which media and adapter the span has. A runner that wraps the backend's turns
    # them into `rows` and `adapter_slot`, which are all that a backend reads.
    media: Sequence[Medium] = ()
    adapter: Adapter | None = None
    # Embeddings that are given, each run as its first position and its [tokens, width] values.
    # They lie within the span.
    rows: Sequence[tuple[int, NDArray[np.float32]]] = ()
    adapter_slot: int = 0  # 0 is the base model


Batch = Sequence[Span]


class TokenLogprobs(NamedTuple):
    """A token's logprob and rank (from 1), and the best tokens at its position, best first."""

    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


class Sample(NamedTuple):
    token_id: int
    logprobs: TokenLogprobs | None
    # From a graph that ends in vectors rather than logits, which draws no token.
    vector: NDArray[np.float32] | None = None


# By a weight of the whole model and its expert (or 0): as a `WeightSource` would read that.
WeightValues = Mapping["tuple[Weight, int]", "Tensor | Quantized"]
Tag = Literal["weights", "kv_cache"]  # a part of a runner's memory


class Runner(Protocol):
    """A loaded model. It keeps nothing between steps but the contents of the pages.

    Each layer writes the keys and values of the whole step before any span reads them, so one span
    may read a page that another is filling. Until its first slot is written, a page holds anything.
    Where `StepLimits` lets several steps be in flight, each layer takes them in the order of their
    submission, so a step may read, or write over, the pages of one that is not yet collected.
    """

    def submit(self, batch: Batch) -> None:
        """Start a step."""

    def collect(self) -> list[Sample]:
        """Wait for the oldest step. Its samples are in the order of spans, then of positions."""

    # The rest are called with no step in flight.

    def write(self, values: WeightValues) -> None:
        """Take this runner's share of them, if it has any, and keep no reference.

        An adapter's slot may be written at any time, and any other weight once after each
        `forget_weights`. The weights are awake.
        """

    def forget_weights(self) -> None:
        """Each weight, and each adapter's slot, holds anything until it is written."""

    def sleep(self, tags: Collection[Tag]) -> None:
        """Give back this memory. Pages are lost. Weights that are not forgotten go to the host."""

    def wake(self, tags: Collection[Tag]) -> None:
        """Take it again. Raises `EngineError`, and sleeps on, if there is not enough."""

    def close(self) -> None:
        """Give back memory and threads."""


@runtime_checkable
class Watched(Protocol):
    """A runner that can fail between steps, as one with processes of its own can."""

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        """Called once. `on_failure` may be called on any thread."""

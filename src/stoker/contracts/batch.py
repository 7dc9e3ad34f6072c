"""The input and the output of one step: a batch of spans goes in, and samples come out."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from stoker.contracts.cache import NO_SLOT
from stoker.records import Record

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    # Values for some of a span's tokens: runs of consecutive ones, each with its first position.
    # A run is float32 [tokens, width] for an input of rows, and int32 [tokens] for one of integers.
    Runs = Sequence[tuple[int, ArrayLike]]


NO_TOKEN = -1  # sampled when no token is possible: all are masked, or the logits are not finite

# The names of inputs and outputs that several families' graphs have.
TOKEN_TYPE_IDS = "token_type_ids"  # in: which text of a pair a token belongs to
LOGITS = "logits"  # out: what tokens are sampled from
HIDDEN_STATES = "hidden_states"  # out: the last layer's, as a head reads them
POOLED = "pooled"  # out: a sequence's embedding, or its classifier's scores
ROUTED_EXPERTS = "routed_experts"  # out: those that a token chose, layer after layer
# Those of a model with a draft head, which `graph/heads.py` explains.
TAP = "tap"  # out, for every token: the row that the head reads
DRAFT_STATE = "draft_state"  # in and out: the row that a draft is made from
DRAFT_POSITIONS = "draft_positions"  # in: the position after the row's own


class Watermark(Record):
    """Noise that comes from a key and the last few tokens of output, in place of the seed.

    The seed still serves where there are too few of those, or where they have been seen before.
    """

    key: int = field(repr=False)  # unsigned, 64 bits
    context_width: int
    history: int  # so many earlier contexts are searched for the same one
    searches_prompt: bool


class Candidates(NamedTuple):
    """The tokens to report at each scored position of a prompt, after the best ones."""

    token_ids: array[int]  # type code "i": a row for each position from `prompt_logprob_start`
    width: int

    def row(self, number: int) -> array[int]:
        """Empty if there is no such row."""
        return self.token_ids[max(0, number * self.width) : max(0, (number + 1) * self.width)]


class Sampling(Record):
    """How one sequence's tokens are sampled. The values are already checked and normalised."""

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
    prompt_logprob_start: int = 0  # the first position whose scores are wanted
    candidates: Candidates | None = None  # only with `prompt_logprobs`
    logprob_token_ids: Sequence[int] = ()  # reported for a sample in place of its `logprobs` best
    watermark: Watermark | None = None  # only the CPU backend follows it
    penalises_prompt: bool = True  # for repetition; not if its tokens only stand for embeddings


class MultimodalItem(Protocol):
    """A picture, a tile or a frame, whose encoder gives the embeddings of `tokens[start:end]`."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def key(self) -> bytes:
        """A digest of the content."""

    @property
    def is_bidirectional(self) -> bool:
        """Whether its tokens attend to each other both ways. If so, they fit in one step."""

    @property
    def cost(self) -> int:
        """The encoder's work, in tokens of a step; 0 while its result is at hand."""

    @property
    def rope_shift(self) -> int:
        """The `Span.rope_shift` of the text after it."""


class Adapter(Protocol):
    """A LoRA adapter, as far as the engine knows it."""

    @property
    def key(self) -> bytes:
        """A digest of the weights."""


@dataclass(slots=True)
class Span:
    """One sequence's share of a step: compute `tokens[start:end]`.

    Each position from `first_output` up to `end` yields one `Sample` about the token after it. If
    `tokens` has that token, and not as a draft, it is scored (a prompt logprob). Otherwise it is
    sampled, just as if `tokens` ended at that position. The runner reads the arrays only during
    `submit`. It may keep a copy of `tokens`: in one array, those before `start` never change.
    """

    tokens: array[int]  # type code "i": all known tokens, the prompt first
    num_prompt_tokens: int
    start: int
    end: int
    first_output: int  # `end` for no output
    page_tables: Sequence[array[int]]  # type code "i": one for each group, from position 0
    sampling: Sampling
    banned_token_ids: Sequence[int] = ()  # for all of the span's samples
    # Type code "I", or None: the sample may be token `t` only if bit `t % 32` of word `t // 32` is
    # set. It covers the whole vocabulary, and applies before even the raw logprobs are taken.
    # Each sample has its own `ceil(vocabulary size / 32)` words, one after another.
    mask: array[int] | None = None
    num_drafts: int = 0  # this many at the end of `tokens` are guesses, which the samples check
    # If set, `tokens[start]` only holds the place of a token that is still being sampled, by this
    # sample of the step submitted just before. If that is `NO_TOKEN`, any token will do. Only
    # drafts follow it. If there are any, or the next field is set, the step is not submitted whole:
    # see `Overlapping`.
    pending: int | None = None
    # So many tokens before a pending one are drafts, which as many samples before `pending` check.
    # For each from the first that is rejected, the span and `pending` are one place earlier.
    num_unsure: int = 0
    # With those and recurrent layers: the slot to read if none is accepted, if one is, and so on.
    unsure_slots: Sequence[int] = ()
    # Runs of positions, as (start, end), that attend to each other in bidirectional layers.
    # A span may start within one, but never ends within one.
    bidirectional_ranges: Sequence[tuple[int, int]] = ()
    # For recurrent layers: the slot that holds the state of `tokens[:start]`, and in ascending
    # order some (position, slot), where the state of `tokens[:position]` is to be written. Those
    # positions are above `start`, and the last is `end`. No span of the step reads a written slot.
    state_slot: int = NO_SLOT
    state_writes: Sequence[tuple[int, int]] = ()
    # The engine says which media and adapter the span has. A runner that wraps the backend's turns
    # them into `inputs` and `adapter_slot`, which are all that a backend reads.
    media: Sequence[MultimodalItem] = ()
    adapter: Adapter | None = None
    # The graph's named inputs, within the span. A token with no value gets the input's default,
    # and a graph ignores the names that it lacks, as one stage of a pipeline may.
    inputs: Mapping[str, Runs] = field(default_factory=dict)
    adapter_slot: int = 0  # 0 is the base model
    # A draft head's `tokens` are the sequence's without so many at the start. Its samples take the
    # noise of their true positions, and so agree with the model's.
    lead: int = 0
    # With M-RoPE, a picture takes fewer rotary positions than tokens. This is the rotary position
    # less the one in the cache, after the span's last picture: see `IntInput`.
    rope_shift: int = 0


Batch = Sequence[Span]


class TokenLogprobs(NamedTuple):
    """A token's logprob and rank (from 1), and the best tokens at its position, best first.

    With `Sampling.logprob_token_ids`, a sample has those instead, in their order.
    At a scored position, any `Sampling.candidates` follow the best.
    """

    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


class Sample(NamedTuple):
    """What a step yields for one output position."""

    token_id: int  # `NO_TOKEN` from a graph without logits
    logprobs: TokenLogprobs | None
    # The position's row of each named output but the logits, if the graph has any.
    outputs: Mapping[str, NDArray[np.float32]] | None = None


def last_visible(span: Span) -> list[int]:
    """For each row, the last position that it attends to in a bidirectional layer."""
    last = list(range(span.start, span.end))
    for start, end in span.bidirectional_ranges:
        first = max(start, span.start)
        if first < end:
            last[first - span.start : end - span.start] = [end - 1] * (end - first)
    return last


def state_writes_by_row(batch: Batch) -> array[int]:
    """For each row, the slot that takes the state after it. Empty with no recurrent layers."""
    slots = array("i")
    if batch[0].state_writes:
        for span in batch:
            before = len(slots) - span.start - 1
            slots.extend([NO_SLOT] * (span.end - span.start))
            for position, slot in span.state_writes:
                slots[before + position] = slot
    return slots

"""A loaded model as the engine drives it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from stoker.contracts.batch import Batch, MultimodalItem, Sample
from stoker.errors import EngineError
from stoker.records import Record


class StepLimits(Record):
    """What a runner has room for."""

    max_tokens: int  # computed in one step
    max_sequences: int
    max_outputs: int  # rows of logits in one step; at least `max_sequences`
    max_context: int  # tokens in one sequence, the last sampled one included
    stages: int = 1  # of a pipeline: so many steps may be in flight, if none needs another's tokens
    async_scheduling: bool = False  # with one stage: a second may be, with `Span.pending`
    max_adapters: int = 0  # different ones in one step
    max_adapter_rank: int = 0
    adapter_targets: tuple[str, ...] = ()  # the layers that have slots for them
    has_dora: bool = False
    max_tile_tokens: int = 0  # of a picture, where memory allows fewer than its processor; else 0


Tag = Literal["weights", "kv_cache"]  # a part of a runner's memory


class Block(NamedTuple):
    """A page of a runner's cache, or a slot."""

    is_slot: bool
    number: int


class Runner(Protocol):
    """A loaded model. It keeps nothing between steps but the contents of its pages and slots.

    Each layer writes the keys and values of the whole step before any span reads them, so one span
    may read a page that another is filling. Until its first slot is written, a page holds anything.
    Where `StepLimits` lets several steps be in flight, each layer takes them in the order of their
    submission, so a step may read, or write over, the state of one that is not yet collected.
    """

    def submit(self, batch: Batch) -> None:
        """Start a step."""

    def collect(self) -> list[Sample]:
        """Wait for the oldest step. Its samples are in the order of spans, then of positions."""

    # The rest are called with no step in flight.

    def write(self, values: Mapping[Any, Any]) -> None:
        """Take this runner's share of these `WeightValues`, if any, and keep no reference.

        An adapter's slot may be written at any time, and any other weight once after each
        `forget_weights`. The weights are awake.
        """

    def forget_weights(self) -> None:
        """Zero the weights, if they are awake. Each adapter's slot then holds anything."""

    def checksums(self) -> list[dict[str, str]]:
        """For each rank, the SHA-256 of the memory that each weight is computed from, by name.

        They cover what an update writes, and so no adapter and no draft. The weights are awake.
        """

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        """Their contents, which mean something only to a runner like this one."""

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None: ...

    def sleep(self, tags: Collection[Tag]) -> None:
        """Give back this memory. Pages are lost. Weights that are not forgotten go to the host."""

    def wake(self, tags: Collection[Tag]) -> None:
        """Take it again. Raises `EngineError`, and sleeps on, if there is not enough."""

    def close(self) -> None:
        """Give back memory and threads."""


class Overlapping(Runner, Protocol):
    """A runner with `async_scheduling`, which can also take a step in two halves.

    The first half computes, behind the step before. Meanwhile that one is collected, and its tokens
    settle all that sampling depends on. No other step comes between the halves.
    """

    def begin(self, batch: Batch) -> None:
        """Start all but the sampling. What the pending spans say about that is not yet true."""

    def finish(self, batch: Batch) -> None:
        """Sample for the same spans, where they have turned out to be and with their true tokens.

        Some may have lost their last drafts, or all their outputs. If it raises, the step is gone.
        """


class Guessing(Overlapping, Protocol):
    """An `Overlapping` runner that drafts for its next step, behind the one in flight.

    A round is `guess`, `begin`, `collect`, `guesses` and `finish`. In `begin`, a span with the same
    `pending` as one that was guessed for has those drafts, whatever holds their places.
    """

    def guess(self, batch: Batch, counts: Sequence[int]) -> None:
        """Start on so many drafts for each of the last spans, which are pending ones of one row.

        Their pages reach as far as the drafts, and a recurrent state goes back and forth between
        `state_slot` and the written slot, once it has been read from `unsure_slots`. Any spans
        before them have no outputs, and first bring a draft model's cache up to date.
        """

    def guesses(self) -> list[list[int]]:
        """Wait for those drafts. A span may have got fewer."""


class Drafting(Runner, Protocol):
    """The runner of a model with a draft head, where scheduling is not async.

    Of a span's samples, the last that its drafts leave valid has a `DRAFT_STATE` in its outputs.
    """

    def draft(self, batch: Batch) -> list[list[int]]:
        """For each span, guesses at the tokens after `tokens`: up to one for each position.

        A span starts at the last position that was computed, which is the last token but one, and
        has that position's `DRAFT_STATE` as an input. Its pages reach to its end, and may be
        written from its start on. No step is in flight.
        """


class Encoding(Runner, Protocol):
    """The runner of a model with a vision tower, which a step runs for any media that need it."""

    def encode(self, item: MultimodalItem, tokens: int) -> None:
        """Between steps, spend about so much of an item's `cost`, which is 0 once it is done.

        The work on an unfinished item is lost if another one is encoded.
        """


@runtime_checkable
class Watched(Protocol):
    """A runner that can fail between steps, as one with processes of its own can."""

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        """Called once. `on_failure` may be called on any thread."""

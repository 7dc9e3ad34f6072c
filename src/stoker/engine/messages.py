"""The plain messages that pass between a front end and the engine's thread."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from stoker.contracts.batch import Adapter, MultimodalItem, Sampling, TokenLogprobs
from stoker.errors import StokerError
from stoker.records import Record

if TYPE_CHECKING:
    from stoker.contracts.batch import Runs

FinishReason = Literal["stop", "length", "abort", "error"]


class Constraint(Protocol):
    """What the engine knows of a request's grammar: which tokens may come next.

    It follows one sequence's output. Masks are laid out as `Span.mask`, and are never changed.
    """

    @property
    def mask(self) -> array[int] | None:
        """For the next token. None while the output is free, as it is before a tool call."""

    @property
    def must_end(self) -> bool:
        """Whether `mask` allows nothing but an end."""

    def advance(self, token_ids: Sequence[int]) -> None:
        """Move past tokens that the masks allowed. Raises `RequestError` if it cannot go on."""

    def look_ahead(self, token_ids: Sequence[int]) -> list[array[int]]:
        """The mask after each of these tokens, without moving past them.

        It stops short of a token that is not allowed, or after which the output must end.
        Once the output has ignored its end, more ends may be drafted.
        While `mask` is None only their number counts: it stops short of a token that may bind.
        """


class Markers(NamedTuple):
    """The tokens that give a chat its structure. Snapshots of recurrent state go by them."""

    turn_ends: frozenset[int] = frozenset()
    reasoning: tuple[int, int] | None = None  # what opens it, and what closes it


class Beams(NamedTuple):
    """Makes the samples of one prompt the results of a beam search.

    Their `sampling` then reports the candidates for each token, and must leave enough of them.
    """

    length_penalty: float  # an output's logprob is divided by its length to this power
    logprobs: int | None  # how many of the best candidates to report at each position


class Request(Record):
    """One sequence to generate, already checked: prompt plus `max_tokens` fits the context."""

    id: int
    prompt_token_ids: Sequence[int]
    sampling: Sampling
    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # each ends the sequence
    early_banned_token_ids: frozenset[int] = frozenset()  # masked until `min_tokens`
    bad_words: Sequence[Sequence[int]] = ()  # token runs that the output may not complete
    constrain: Callable[[], Constraint] | None = None  # called once, on the engine's thread
    priority: int = 0  # low goes first
    cache_salt: str | None = None
    reads_cache: bool = True  # if not, it computes all its tokens, and others may still find them
    replica: int | None = None  # the one that must run it; by default the router chooses
    parent_id: int | None = None  # one prompt's samples share pages, even with no prefix cache
    beams: Beams | None = None  # those of one parent must be added together
    markers: Markers = Markers()
    media: Sequence[MultimodalItem] = ()  # in order, within the prompt
    adapter: Adapter | None = None
    routes_from: int | None = None  # the first position whose `ROUTED_EXPERTS` it wants, if any
    pools: bool = False  # with no `max_tokens`: wants the vector of the prompt's last position
    pools_all: bool = False  # or rather those of all positions. It must be bidirectional.
    # The whole prompt attends to itself, so it runs in one step and never comes from the cache.
    is_bidirectional: bool = False
    # `Span.inputs` of the prompt. The prefix cache knows nothing of them, so unless it is
    # bidirectional they are one run from its start, and the keys of `media` stand for them.
    inputs: Mapping[str, Runs] = field(default_factory=dict)


@dataclass(slots=True)
class Update:
    """What one step did for one request. A request's last update has a `finish_reason`."""

    id: int
    token_ids: list[int]  # a stopping token is included
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`
    # In the first update only: one for each prompt token after `Sampling.prompt_logprob_start`.
    prompt_logprobs: list[TokenLogprobs] | None = None
    num_cached_tokens: int = 0  # of the prompt, when it was first scheduled
    scheduled_at: float = 0.0  # `time.monotonic()` when it was first scheduled
    num_preemptions: int = 0  # so far
    finish_reason: FinishReason | None = None
    error: str | None = None
    is_invalid: bool = False  # with an error: the request has asked for the impossible
    vector: Any = None  # of a request that pools: its `POOLED` output, or a list of them
    routes: list[Any] | None = None  # the `ROUTED_EXPERTS` of the positions since the last update
    candidate_scores: array[float] | None = None  # with `prompt_logprobs`, row after row


@dataclass(slots=True)
class EngineStats:
    """The queue and the cache now, and totals since the start."""

    num_running: int = 0
    num_waiting: int = 0
    num_deferred: int = 0  # those of them that wait for a snapshot or for the disk, not for room
    kv_cache_usage: float = 0.0  # 0 to 1; pages that only the prefix cache holds count as free
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    mm_cache_queries: int = 0  # in tiles of pictures and videos
    mm_cache_hits: int = 0
    num_restored_tokens: int = 0  # whose pages were read from the disk
    num_snapshots: int = 0  # of recurrent state, now
    snapshot_misses: int = 0  # tokens whose pages were cached, computed again for want of a state
    num_preemptions: int = 0
    num_drafts: int = 0  # times that a sequence's span ended in draft tokens
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_step_tokens: int = 0  # those of prompts that steps have computed, and those generated
    steps_by_size: tuple[int, ...] = (0,) * 16  # of up to 1, 2, 4 ... 16,384 such tokens, or more

    def __add__(self, other: EngineStats) -> EngineStats:
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__match_args__)
        sums: Any = (tuple(map(add, a, b)) if isinstance(a, tuple) else a + b for a, b in pairs)
        return EngineStats(*sums)

    def count_step(self, num_tokens: int) -> None:
        counts = list(self.steps_by_size)  # a new tuple, as reports share the old one
        counts[min(max(num_tokens - 1, 0).bit_length(), len(counts) - 1)] += 1
        self.steps_by_size = tuple(counts)
        self.num_step_tokens += num_tokens


@dataclass(slots=True)
class Report:
    """An engine's updates and stats, sent after every step and when an abort changes them."""

    updates: list[Update] = field(default_factory=list)
    stats: EngineStats = field(default_factory=EngineStats)


def request_error(work: str, fault: BaseException) -> str:
    """The error of a request whose own work has raised. An unforeseen one is logged too.

    Callers catch `BaseException`, since that is what a panic in a Rust library is.
    """
    if isinstance(fault, StokerError):
        return str(fault)
    logging.getLogger("stoker").error("A request has failed in %s.", work, exc_info=fault)
    return f"The request has failed in {work}: {fault!r:.400}"

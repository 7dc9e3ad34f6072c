"""What a request gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from stoker.lora.request import LoRARequest

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LateChunk",
    "LateChunkingMetadata",
    "Logprob",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestMetrics",
    "RequestOutput",
    "SamplingMask",
    "ScoringOutput",
    "ScoringRequestOutput",
]


@dataclass(slots=True)
class Logprob:
    """A token's log probability at one position, and its rank there."""

    logprob: float
    rank: int | None  # 1 is the likeliest token; None for one of `logprob_token_ids` not sampled
    decoded_token: str | None = None  # None without `detokenize`


# By token id: the token that stands at the position, then the best others or those asked for.
PositionLogprobs = dict[int, Logprob]


@dataclass(slots=True)
class SamplingMask:
    """For each token of a sample, those that top-k, top-p and min-p left to be drawn from."""

    token_ids: list[list[int]]  # the likeliest first


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` samples. As a delta, `text`, `token_ids` and `logprobs` are new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None  # of all tokens so far; None without `logprobs`
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop token or string; None for the tokenizer's EOS
    # Once it has finished: [tokens but the last, layers, experts for each], the prompt's first.
    routed_experts: NDArray[np.unsignedinteger] | None = field(default=None, compare=False)
    sampling_mask: SamplingMask | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """When a request reached each stage, by `time.monotonic()`. None until it has."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None


@dataclass(slots=True)
class RequestOutput:
    """The samples of one prompt: all that they have so far, or as a delta what is new."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    # None up to and at `prompt_logprob_start`. Among deltas, only the first output has the list.
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]  # among deltas, only the samples that have news
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    weight_version: str | None = None  # of the weights that made all of it
    lora_request: LoRARequest | None = None
    # Those of `prompt_logprob_token_ids`, in its shape. Among deltas, only in the first.
    prompt_token_id_logprobs: NDArray[np.float32] | None = field(default=None, compare=False)


@dataclass(slots=True)
class BeamSearchSequence:
    """One beam. Its tokens and its text begin with the prompt's."""

    tokens: list[int]
    text: str
    logprobs: list[PositionLogprobs]  # of the tokens after the prompt
    cum_logprob: float
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass(slots=True)
class BeamSearchOutput:
    """The beams of one prompt, the best first."""

    sequences: list[BeamSearchSequence]


@dataclass(slots=True, eq=False)
class PoolingOutput:
    """The pooled values of one input."""

    data: NDArray[np.float32]


@dataclass(slots=True)
class LateChunk:
    """What one row of a late-chunked result stands for. The ranges leave out their ends."""

    token_range: tuple[int, int]
    char_range: tuple[int, int] | None  # None if it has only special tokens, or the model's prompt


@dataclass(slots=True)
class LateChunkingMetadata:
    """How late chunking divided one input."""

    chunk_size: int
    input_tokens: int
    chunks: list[LateChunk]
    strategy: str = "fixed_tokens"


@dataclass(slots=True)
class EmbeddingOutput:
    """The embedding of one input."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    """The probability of each class for one input."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    """The score of one pair of texts."""

    score: float


_Result = TypeVar("_Result")


@dataclass
class PoolingRequestOutput(Generic[_Result]):
    """The result of one input to a pooling model."""

    request_id: str
    outputs: _Result
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    weight_version: str | None = None
    late_chunking: LateChunkingMetadata | None = None


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `embed` returns for each input."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `classify` returns for each input."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `score` returns for each pair."""

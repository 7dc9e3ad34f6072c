"""Inputs that have passed every check, on their way through the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.engine.messages import Update
from stoker.errors import EngineError
from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.outputs import PoolingOutput, PoolingRequestOutput
from stoker.records import Record

Output = PoolingRequestOutput[PoolingOutput]
Vector = NDArray[np.float32]

# Higher is more alike. A cosine is the dot product of normalised vectors.
SIMILARITIES: dict[str, Callable[[Vector, Vector], Vector]] = {
    "dot": lambda a, b: (a * b).sum(keepdims=True),
    "euclidean": lambda a, b: -np.sqrt(np.square(a - b).sum(keepdims=True)),
    "manhattan": lambda a, b: -np.abs(a - b).sum(keepdims=True),
}


class PoolingState(RequestState):
    """A running request that generates no token, and ends with a vector, or one for each token."""

    vector: Vector | None = None

    def apply(self, update: Update, now: float) -> bool:
        self.vector = None if update.vector is None else np.asarray(update.vector)
        return super().apply(update, now)

    @property
    def is_aborted(self) -> bool:
        return self.vector is None and self.error is None


class PoolingBatch(Record):
    """The prepared inputs of one call, with what to do with their vectors. It runs once."""

    inputs: list[PreparedRequest]
    finishes: list[Callable[[Vector], Vector]]  # for each input
    # If given, the results are the similarities of these pairs of the inputs' own.
    pairs: list[tuple[int, int]] | None = None
    similarity: str = "dot"

    def outputs(self, states: Sequence[PoolingState]) -> list[Output]:
        """The results, from the inputs' finished states. Raises `EngineError` if one has none."""
        own = [_output(state, finish) for state, finish in zip(states, self.finishes, strict=True)]
        if self.pairs is None:
            return own
        return [_compared(own[a], own[b], self.similarity) for a, b in self.pairs]


def _output(state: PoolingState, finish: Callable[[Vector], Vector]) -> Output:
    if state.vector is None:
        raise state.error or EngineError("The request was aborted before it had a result.")
    if not np.isfinite(state.vector).all():
        raise EngineError(
            "The model's output is not finite: its weights are damaged, or --dtype float16 "
            "is too narrow for it."
        )
    found = state.vector
    result = PoolingOutput(finish(found) if found.ndim == 1 else np.stack([*map(finish, found)]))
    return PoolingRequestOutput(
        state.request_id,
        result,
        state.prepared.prompt_token_ids,
        state.num_cached_tokens,
        weight_version=state.weight_version,
    )


def _compared(first: Output, second: Output, similarity: str) -> Output:
    score = SIMILARITIES[similarity](first.outputs.data, second.outputs.data)
    return PoolingRequestOutput(
        f"{first.request_id}_{second.request_id}",
        PoolingOutput(score),
        first.prompt_token_ids + second.prompt_token_ids,
        first.num_cached_tokens + second.num_cached_tokens,
        weight_version=first.weight_version,
    )

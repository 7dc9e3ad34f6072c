"""Inputs that have passed every check, on their way through the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from stoker.engine.messages import Update
from stoker.errors import EngineError
from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.outputs import LateChunkingMetadata, PoolingOutput, PoolingRequestOutput
from stoker.records import Record

Output = PoolingRequestOutput[PoolingOutput]
Vector = NDArray[np.float32]


def _maxsim(query: Vector, document: Vector) -> Vector:
    """The sum of each query row's best product. It goes by rows, to need no matrix and no BLAS."""
    best = np.array([np.einsum("td,d->t", document, row).max() for row in query])
    total: Vector = best.sum(keepdims=True)
    return total


# Higher is more alike. A cosine is the dot product of normalised vectors.
SIMILARITIES: dict[str, Callable[[Vector, Vector], Vector]] = {
    "dot": lambda a, b: (a * b).sum(keepdims=True),
    "euclidean": lambda a, b: -np.sqrt(np.square(a - b).sum(keepdims=True)),
    "manhattan": lambda a, b: -np.abs(a - b).sum(keepdims=True),
    "maxsim": _maxsim,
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


class Readout(Record):
    """How the engine's vectors for one prompt become its result."""

    token_ids: list[int]  # of the whole prompt
    finish: Callable[[Vector], Vector]  # the model's head
    num_inputs: int = 1  # more if it is longer than the context, and runs in chunks
    late_chunking: LateChunkingMetadata | None = None

    def output(self, states: Sequence[PoolingState]) -> Output:
        """Means are taken before the head, so that it sees what pooling would have given it."""
        found, *others = map(_checked_vector, states)
        if others:
            lengths = [len(state.prepared.prompt_token_ids) for state in states]
            found = np.average([found, *others], axis=0, weights=lengths).astype(np.float32)
        if late := self.late_chunking:
            found = np.stack([found[slice(*x.token_range)].mean(0) for x in late.chunks])
        data = self.finish(found) if found.ndim == 1 else np.stack([*map(self.finish, found)])
        return PoolingRequestOutput(
            states[0].request_id,
            PoolingOutput(data),
            self.token_ids,
            min(sum(state.num_cached_tokens for state in states), len(self.token_ids)),
            weight_version=states[0].weight_version,
            late_chunking=late,
        )


class PoolingBatch(Record):
    """The prepared inputs of one call, with what to do with their vectors. It runs once."""

    inputs: list[PreparedRequest]
    readouts: list[Readout]  # for each prompt, whose inputs are side by side
    # If given, the results are the similarities of these pairs of the prompts' own.
    pairs: list[tuple[int, int]] | None = None
    similarity: str = "dot"

    def outputs(self, states: Sequence[PoolingState]) -> list[Output]:
        """The results, from the inputs' finished states. Raises `EngineError` if one has none."""
        unread = iter(states)
        own = [each.output([*islice(unread, each.num_inputs)]) for each in self.readouts]
        if self.pairs is None:
            return own
        return [_compared(own[a], own[b], self.similarity) for a, b in self.pairs]


def _checked_vector(state: PoolingState) -> Vector:
    if state.vector is None:
        raise state.error or EngineError("The request was aborted before it had a result.")
    if not np.isfinite(state.vector).all():
        raise EngineError(
            "The model's output is not finite: its weights are damaged, or --dtype float16 "
            "is too narrow for it."
        )
    return state.vector


def _compared(first: Output, second: Output, similarity: str) -> Output:
    score = SIMILARITIES[similarity](first.outputs.data, second.outputs.data)
    return PoolingRequestOutput(
        f"{first.request_id}_{second.request_id}",
        PoolingOutput(score),
        first.prompt_token_ids + second.prompt_token_ids,
        first.num_cached_tokens + second.num_cached_tokens,
        weight_version=first.weight_version,
    )

"""Min-p, top-k and top-p as one threshold for each row of scores, found without sorting.

All chunks first put the scores that can matter on a shortlist, which a model's peaked distribution
keeps short. One program then searches it. The list's order varies from run to run, so probabilities
are summed as integers, whose sum does not depend on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import SamplerInputs
from stoker.backends.torch.triton.launching import kernel, padded

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
CHUNK = tl.constexpr(4096)  # tokens
CLASSES = tl.constexpr(128)  # a token's class is its id modulo this
UNIT = tl.constexpr(2.0**40)  # the mass of a row's best token, which leaves room for 2^23 tokens
SEARCHED = tl.constexpr(4096)  # of the shortlist at a time


@triton.jit
def row_best(chunk_bests, row, num_chunks, CHUNKS: tl.constexpr):
    chunks = tl.arange(0, CHUNKS)
    return tl.max(tl.load(chunk_bests + row * num_chunks + chunks, chunks < num_chunks, -INFINITY))


@triton.jit
def _mass(scores, best):
    return (tl.exp(scores - best) * UNIT).to(tl.int64)


@triton.jit
def _min_p_threshold(best, min_p):
    return tl.where(min_p > 0, best + tl.log(min_p), -INFINITY)


@triton.jit
def _searches(temperature, top_k, top_p, best):
    return (temperature > 0) & ((top_k > 0) | (top_p < 1)) & (tl.abs(best) < INFINITY)


@kernel(varying="temperatures top_ks top_ps min_ps")
def _shortlist(
    all_scores, chunk_bests, class_bests, shortlists, sizes, chunk_masses,
    temperatures, top_ks, top_ps, min_ps, vocabulary, CHUNKS: tl.constexpr,
):  # fmt: skip
    row, chunk, num_chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    best = row_best(chunk_bests, row, num_chunks, CHUNKS)
    if not _searches(tl.load(temperatures + row), top_k, top_p, best):
        return
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(all_scores + row * vocabulary + tokens, tokens < vocabulary, -INFINITY)
    bound = tl.maximum(_min_p_threshold(best, tl.load(min_ps + row)), LOWEST)
    if top_k == 0:
        mass = tl.sum(tl.where(scores >= bound, _mass(scores, best), 0))
        tl.store(chunk_masses + row * num_chunks + chunk, mass)
        # All the tokens below this have less than half of what top-p leaves out.
        bound = tl.maximum(bound, best + tl.log((1 - top_p) * 0.5 / vocabulary))
    elif top_k <= CLASSES:
        # Each class has a token that is as good as the worst of the classes' bests.
        chunks = tl.arange(0, CHUNKS)[:, None]
        places = (row * num_chunks + chunks) * CLASSES + tl.arange(0, CLASSES)[None, :]
        bests = tl.load(class_bests + places, chunks < num_chunks, -INFINITY)
        bound = tl.maximum(bound, tl.min(tl.max(bests, 0)))
    kept = (scores >= bound).to(tl.int32)
    count = tl.sum(kept)
    if count > 0:
        first = tl.atomic_add(sizes + row, count, sem="relaxed")
        tl.store(shortlists + row * vocabulary + first + tl.cumsum(kept, 0) - 1, scores, kept != 0)


@triton.jit
def _weights(scores, best, BY_MASS: tl.constexpr):
    return _mass(scores, best) if BY_MASS else tl.full(scores.shape, 1, tl.int32)


@triton.jit
def _cut(threshold, head, head_weights, shortlist, size, best, BY_MASS: tl.constexpr):
    """The count or mass of the scores from `threshold` up, their worst, and the best of the rest.

    The head of the list stays in registers.
    """
    sums = tl.where(head >= threshold, head_weights, 0)
    above, below = (
        tl.where(head >= threshold, head, INFINITY),
        tl.where(head < threshold, head, -INFINITY),
    )
    for first in range(SEARCHED, size, SEARCHED):
        places = first + tl.arange(0, SEARCHED)
        scores = tl.load(shortlist + places, places < size, -INFINITY)
        sums += tl.where(scores >= threshold, _weights(scores, best, BY_MASS), 0)
        above = tl.where(scores >= threshold, tl.minimum(above, scores), above)
        below = tl.where(scores < threshold, tl.maximum(below, scores), below)
    return tl.sum(sums), tl.min(above), tl.max(below)


@triton.jit
def _highest_threshold(needed, threshold, head, shortlist, size, best, BY_MASS: tl.constexpr):
    """The highest that leaves the count or mass `needed`, or else `threshold`.

    It bisects, and moves each new bound on to the nearest score, so a dozen rounds are typical.
    """
    weights = _weights(head, best, BY_MASS)
    low, high = tl.maximum(threshold, LOWEST), best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)
        weight, above, below = _cut(middle, head, weights, shortlist, size, best, BY_MASS)
        low, high = tl.where(weight >= needed, above, low), tl.where(weight >= needed, high, below)
    return low


@kernel(varying="temperatures top_ks top_ps min_ps")
def _search(
    chunk_bests, shortlists, sizes, chunk_masses, thresholds,
    temperatures, top_ks, top_ps, min_ps, vocabulary, num_chunks, CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    best = row_best(chunk_bests, row, num_chunks, CHUNKS)
    threshold = tl.where(temperature > 0, _min_p_threshold(best, tl.load(min_ps + row)), -INFINITY)
    if _searches(temperature, top_k, top_p, best):
        shortlist, size = shortlists + row * vocabulary, tl.load(sizes + row)
        places = tl.arange(0, SEARCHED)
        head = tl.load(shortlist + places, places < size, -INFINITY)
        if top_k > 0:
            threshold = _highest_threshold(top_k, threshold, head, shortlist, size, best, False)
        if top_p < 1:
            if top_k > 0:
                total = _cut(threshold, head, _mass(head, best), shortlist, size, best, True)[0]
            else:
                chunks = tl.arange(0, CHUNKS)
                total = tl.sum(
                    tl.load(chunk_masses + row * num_chunks + chunks, chunks < num_chunks, 0)
                )
            needed = tl.ceil(total.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
            threshold = _highest_threshold(needed, threshold, head, shortlist, size, best, True)
    tl.store(thresholds + row, threshold)


def find_thresholds(
    scores: Tensor,
    chunk_bests: Tensor,
    class_bests: Tensor,
    shortlists: Tensor,
    sizes: Tensor,
    params: SamplerInputs,
) -> Tensor:
    """`shortlists` is room of the scores' shape, and `sizes` has a zero for each row."""
    (rows, chunks), vocabulary = chunk_bests.shape, scores.shape[1]
    masses, thresholds = scores.new_empty((rows, chunks), dtype=torch.int64), scores.new_empty(rows)
    settings = params.temperature, params.top_k, params.top_p, params.min_p
    _shortlist[(rows, chunks)](
        scores, chunk_bests, class_bests, shortlists, sizes, masses, *settings, vocabulary,
        padded(chunks), num_warps=8,
    )  # fmt: skip
    _search[(rows,)](
        chunk_bests, shortlists, sizes, masses, thresholds, *settings, vocabulary, chunks,
        padded(chunks), num_warps=16,
    )  # fmt: skip
    return thresholds

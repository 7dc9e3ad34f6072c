"""The parts of attention that is split among programs, and merging them.

A part is a sum of values, each weighed by `2^(score - best)`, with two statistics: that best score,
and the total of the weights.
"""

import triton
import triton.language as tl

from stoker.backends.torch.triton import work
from stoker.backends.torch.triton.launching import kernel

MERGED_VALUES = 512  # of each part, in one program
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet makes no NaN
PARTS_AT_ONCE = tl.constexpr(8)  # whose loads are under way together


@triton.jit
def empty_part(LANES: tl.constexpr, DIMS: tl.constexpr):
    sums, total = tl.zeros([LANES, DIMS], tl.float32), tl.zeros([LANES], tl.float32)
    return sums, tl.full([LANES], NO_SCORE, tl.float32), total


@triton.jit
def merged(sums, best, total, other_sums, other_best, other_total):
    """One part from two. If either is empty, it is exactly the other."""
    new_best = tl.maximum(best, other_best)
    decay, other_decay = tl.exp2(best - new_best), tl.exp2(other_best - new_best)
    sums = sums * decay[:, None] + other_sums * other_decay[:, None]
    return sums, new_best, total * decay + other_total * other_decay


@triton.jit
def _store_rows(target, places, x, real, SIZE: tl.constexpr):
    dims = tl.arange(0, x.shape[1])[None, :]
    tl.store(target + places[:, None] * SIZE + dims, x, real[:, None] & (dims < SIZE))


@triton.jit
def store_part(parts, statistics, places, sums, best, total, real, SIZE: tl.constexpr):
    _store_rows(parts, places, sums, real, SIZE)
    tl.store(statistics + 2 * places, best, real)
    tl.store(statistics + 2 * places + 1, total, real)


@triton.jit
def store_result(out, places, sums, best, total, sinks, heads, real, SIZE: tl.constexpr):
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * LOG2_E - best)
    _store_rows(out, places.to(tl.int64), sums / total[:, None], real, SIZE)


@kernel()
def merge(
    parts, statistics, sinks, out, splits, counts,
    NUM_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """A program takes the same few lanes of some of the split tiles, and their parts in order."""
    lanes, dims = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.arange(0, DIMS)[None, :]
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        split = splits + index * work.SPLIT
        num_lanes = tl.load(split + work.SPLIT_ROWS) * NUM_HEADS
        first_lane = tl.load(split + work.SPLIT_PLACE) * NUM_HEADS
        num_parts = tl.load(split + work.SPLIT_PARTS)
        if tl.program_id(0) * LANES < num_lanes:
            sums, best, total = empty_part(LANES, DIMS)
            for first in range(0, num_parts, PARTS_AT_ONCE):
                for offset in tl.static_range(PARTS_AT_ONCE):
                    places = first_lane + (first + offset) * num_lanes + lanes
                    exists = (lanes < num_lanes) & (first + offset < num_parts)
                    inside = exists[:, None] & (dims < HEAD_SIZE)
                    sums, best, total = merged(
                        sums, best, total,
                        tl.load(parts + places[:, None] * HEAD_SIZE + dims, inside, 0.0),
                        tl.load(statistics + 2 * places, exists, NO_SCORE),
                        tl.load(statistics + 2 * places + 1, exists, 0.0),
                    )  # fmt: skip
            store_result(
                out, tl.load(split + work.SPLIT_TOP) * NUM_HEADS + lanes, sums, best, total,
                sinks, lanes % NUM_HEADS, lanes < num_lanes, HEAD_SIZE,
            )  # fmt: skip

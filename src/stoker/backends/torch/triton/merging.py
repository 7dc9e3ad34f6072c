"""Joins the parts of attention whose context was split between programs.

A part is a sum of values, each weighed by `2^(score - best)`, with two statistics: that best score,
and the total of the weights. Where the total is zero, the sum may not have been written.
"""

import triton
import triton.language as tl

from stoker.backends.torch.triton.launching import kernel

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet makes no NaN
MAX_SPLITS = tl.constexpr(32)


@triton.jit
def normalised(sums, best, total, sinks, heads):
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * LOG2_E - best)
    return sums / total


@kernel(varying="row_starts num_splits")
def merge(
    parts, statistics, sinks, out, row_starts, num_splits,
    HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    sequence, token, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    few_rows, num_heads = tl.num_programs(1), tl.num_programs(2)
    first_row = tl.load(row_starts + sequence)
    num_rows = tl.load(row_starts + sequence + 1) - first_row
    if (token >= num_rows) | (num_rows > few_rows):
        return
    splits, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, DIMS)
    places = ((sequence * few_rows + token).to(tl.int64) * num_heads + head) * num_splits + splits
    bests = tl.load(statistics + 2 * places, splits < num_splits, NO_SCORE)
    totals = tl.load(statistics + 2 * places + 1, splits < num_splits, 0.0)
    written = (totals != 0)[:, None] & (dims < HEAD_SIZE)[None, :]
    sums = tl.load(parts + places[:, None] * HEAD_SIZE + dims[None, :], written, 0.0)
    best = tl.max(bests)
    decays = tl.exp2(bests - best)
    merged = normalised(
        tl.sum(sums * decays[:, None], 0), best, tl.sum(totals * decays), sinks, head
    )
    place = (first_row + token).to(tl.int64) * num_heads + head
    tl.store(out + place * HEAD_SIZE + dims, merged, dims < HEAD_SIZE)

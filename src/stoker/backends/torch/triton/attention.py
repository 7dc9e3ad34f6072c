"""Paged attention: one kernel for prompts, decoding and the checking of drafts.

The query heads that share a KV head are rows of one product, so keys and values are read once for
all of them. A *lane* is a token and one of those heads, and a program takes a tile of one
sequence's lanes. A step launches the kernel twice at most:

- Sequences with few rows get low tiles, and each one's context is split between programs, so that
  even a single sequence fills the GPU. A second kernel merges the parts, if there are several.
- The others get high tiles, which keep the tensor cores busy.

A part is a sum of values, each weighed by `2^(score - best)`, with two statistics: that best score,
and the total of the weights. Where the total is zero, the sum may not have been written.

Invariant attention uses one kind of tile for all, and no splits. Blocks of keys start at multiples
of their size and a key that a row cannot see adds an exact zero, so its tile mates do not matter.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Cache, Sequences
from stoker.backends.torch.triton import fp8
from stoker.backends.torch.triton.launching import blocks, gpu_properties, kernel, padded
from stoker.contracts import cache as contract

PAGE_TOKENS = tl.constexpr(contract.PAGE_TOKENS)
SEARCHED = tl.constexpr(256)  # sequences at a time
MIN_SPLIT_KEYS = tl.constexpr(128)
NO_WINDOW = 1 << 30
LOW_TILE = 16  # lanes: the fewest that tensor cores take
MAX_FEW_ROWS = 8
PROGRAMS_PER_MULTIPROCESSOR = 8  # to aim for: two waves or more even out ragged lengths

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


@triton.jit
def _find_tile(row_starts, num_sequences, GROUP: tl.constexpr, LANES: tl.constexpr):
    """Sequence `i` has the programs from `row_starts[i] * GROUP // LANES + i`, which are enough."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take the longest
    sequence = -1
    for first in range(0, num_sequences, SEARCHED):
        ids = first + tl.arange(0, SEARCHED)
        starts = tl.load(row_starts + ids, ids < num_sequences, 0) * GROUP // LANES + ids
        sequence += tl.sum(((starts <= program) & (ids < num_sequences)).to(tl.int32))
    return sequence, program - tl.load(row_starts + sequence) * GROUP // LANES - sequence


@triton.jit
def _entries(pointers, inside, dtype: tl.constexpr, FP8: tl.constexpr):
    x = tl.load(pointers, inside, 0.0)
    if FP8 is not None:
        x = fp8.widen(x, FP8)
    return x.to(dtype)


@kernel(
    varying="row_starts positions last_visible page_table table_starts num_sequences few_rows "
    "window"
)
def _attend(
    queries, cache, scales, sinks, out, parts, statistics,
    row_starts, positions, last_visible, page_table, table_starts, num_sequences, few_rows, window,
    query_stride, page_stride, token_stride, side_stride, head_stride, scale, soft_cap,
    GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, FP8: tl.constexpr, PASSES: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """With `parts`, it takes the sequences of up to `few_rows`, and otherwise the rest."""
    SPLIT: tl.constexpr = parts is not None
    if SPLIT:
        tiles = tl.cdiv(few_rows * GROUP, LANES)
        sequence, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    else:
        sequence, tile = _find_tile(row_starts, num_sequences, GROUP, LANES)
    first_row = tl.load(row_starts + sequence)
    num_rows = tl.load(row_starts + sequence + 1) - first_row
    page_table += tl.load(table_starts + sequence)
    if (tile * LANES >= num_rows * GROUP) | ((num_rows <= few_rows) != SPLIT):
        return

    # Spare lanes repeat the last real one, so they need no masks until the end.
    kv_head, num_heads = tl.program_id(1), tl.num_programs(1) * GROUP
    lanes = tile * LANES + tl.arange(0, LANES)
    real = lanes < num_rows * GROUP
    lanes = tl.minimum(lanes, num_rows * GROUP - 1)
    rows, heads = first_row + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    top = first_row + tile * LANES // GROUP
    bottom = first_row + tl.minimum((tile * LANES + LANES - 1) // GROUP, num_rows - 1)
    lows, highs = tl.load(positions + rows) - window + 1, tl.load(last_visible + rows)
    # Some lane sees each key from `low` to `high`, and all see those between the common bounds.
    low, high = tl.maximum(tl.load(positions + top) - window + 1, 0), tl.load(last_visible + bottom)
    common_low, common_high = tl.load(positions + bottom) - window + 1, tl.load(last_visible + top)
    start, end = low // KEYS * KEYS, high + 1
    if SPLIT:
        share = tl.maximum(tl.cdiv(end - start, tl.num_programs(2)), MIN_SPLIT_KEYS)
        share = tl.cdiv(share, KEYS) * KEYS
        start += tl.program_id(2) * share
        end = tl.minimum(end, start + share)

    dims = tl.arange(0, DIMS)[None, :]
    in_head = dims < HEAD_SIZE
    q = queries + (rows.to(tl.int64) * query_stride + heads * HEAD_SIZE)[:, None] + dims
    q = tl.load(q, in_head, 0.0)
    ENTRY_BITS: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth
    if ENTRY_BITS == 8 and q.dtype == tl.bfloat16:
        # 8-bit entries widen to float16 far quicker.
        q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    key_factor = scale
    value_factor = 1.0
    if FP8 == "e4m3":
        key_factor *= fp8.E4M3_FACTOR
        value_factor *= fp8.E4M3_FACTOR
    if scales is not None:
        key_factor *= tl.load(scales)
        value_factor *= tl.load(scales + 1)
    factor = (key_factor if soft_cap is None else soft_cap) * LOG2_E

    cache += kv_head * head_stride
    best = tl.full([LANES], NO_SCORE, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    sums = tl.zeros([LANES, DIMS], tl.float32)
    # Of two passes, the first takes the blocks that every lane sees whole, and needs no masks.
    whole_start = tl.cdiv(tl.maximum(common_low, 0), KEYS) * KEYS
    whole_size = tl.maximum((common_high + 1) // KEYS * KEYS - whole_start, 0) * (PASSES - 1)
    for MASKED in tl.static_range(2 - PASSES, 2):
        for offset in range(0, end - start - whole_size if MASKED else whole_size, KEYS):
            if MASKED:
                first = start + offset + tl.where(start + offset < whole_start, 0, whole_size)
                keys = first + tl.arange(0, KEYS)
                needed = (keys >= low) & (keys <= high)
            else:
                keys = whole_start + offset + tl.arange(0, KEYS)
                needed = tl.full([KEYS], True, tl.int1)
            pages = tl.load(page_table + keys // PAGE_TOKENS, needed, 0).to(tl.int64)
            slots = pages * page_stride + tl.arange(0, KEYS) % PAGE_TOKENS * token_stride
            entries, inside = cache + slots[:, None] + dims, needed[:, None] & in_head
            k = _entries(entries, inside, q.dtype, FP8)
            v = _entries(entries + side_stride, inside, q.dtype, FP8)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if soft_cap is not None:
                scores = 1 - 2 / (tl.exp(scores * (2 * key_factor / soft_cap)) + 1)
            if MASKED:
                seen = (keys[None, :] >= lows[:, None]) & (keys[None, :] <= highs[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, 1) * factor)
            shares, decay = tl.exp2(scores * factor - new_best[:, None]), tl.exp2(best - new_best)
            total = total * decay + tl.sum(shares, 1)
            sums = tl.dot(shares.to(q.dtype), v, sums * decay[:, None], input_precision="ieee")
            best = new_best
    sums *= value_factor

    wanted = real[:, None] & in_head
    if (tl.num_programs(2) == 1) if SPLIT else True:  # the only part is the result
        places = rows.to(tl.int64) * num_heads + heads
        result = normalised(sums, best[:, None], total[:, None], sinks, heads[:, None])
        tl.store(out + places[:, None] * HEAD_SIZE + dims, result, wanted)
    else:
        places = (sequence * few_rows + rows - first_row).to(tl.int64) * num_heads + heads
        places = places * tl.num_programs(2) + tl.program_id(2)
        tl.store(statistics + 2 * places, best, real)
        tl.store(statistics + 2 * places + 1, total, real)
        tl.store(parts + places[:, None] * HEAD_SIZE + dims, sums, wanted & (start < end))


class Tile(NamedTuple):
    """The block sizes and launch settings of the attention kernel."""

    lanes: int
    keys: int
    warps: int
    stages: int = 3  # of the pipeline: page numbers, then keys and values, then arithmetic


def _tile(lanes: int, dims: int, itemsize: int, shared_bytes: int) -> Tile:
    """The nearest to `lanes` by 64 keys that fits in registers and shared memory."""
    if itemsize == 4:  # multiplied without tensor cores
        warps = 4 if shared_bytes <= 64 << 10 else 8  # AMD's have twice as many threads
        return Tile(LOW_TILE, 16 if dims > 64 else 32, warps, 1)
    # A thread holds `lanes * dims / (32 * warps)` sums, and on most GPUs half as much of queries.
    roomy = shared_bytes > 200 << 10  # Hopper, whose tensor cores read queries from shared memory
    lanes = min(lanes, 128 if dims <= 128 else 64 if dims == 256 and roomy else 32)
    keys = min(64, 8192 // dims)
    while keys > 16 and (lanes + 4 * keys) * dims * itemsize > shared_bytes:
        keys //= 2
    return Tile(lanes, keys, 8 if lanes == 128 or dims == 512 else 4)


def attend(
    queries: Tensor,
    cache: Cache,
    sequences: Sequences,
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    invariant: bool = False,
) -> Tensor:
    entries, kind = fp8.readable(cache.entries)
    num_kv_heads, head_size = entries.shape[3:]
    rows, num_heads = queries.shape[0], queries.shape[1] // head_size
    group, dims = num_heads // num_kv_heads, max(padded(head_size), 16)
    row_starts, positions, last_visible, page_table, table_starts, max_rows, max_context, _ = sequences
    num_sequences, reach = len(row_starts) - 1, min(window or max_context, max_context)
    multiprocessors, shared_bytes, _ = gpu_properties(queries.device)
    out = queries.new_empty(queries.shape)

    def launch(
        tile: Tile, programs: int, splits: int, parts: Tensor | None, statistics: Tensor | None
    ) -> None:
        passes = 1 if invariant or tile.lanes == LOW_TILE else 2
        _attend[(programs, num_kv_heads, splits)](
            queries, entries, cache.scales, sinks, out, parts, statistics,
            row_starts, positions, last_visible, page_table, table_starts,
            num_sequences, few_rows, min(window or NO_WINDOW, NO_WINDOW),
            queries.stride(0), *entries.stride()[:4], float(scale),
            float(soft_cap) if soft_cap else None,
            group, head_size, kind, passes, tile.lanes, tile.keys, dims,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=not invariant,
        )  # fmt: skip

    # Many sequences fill the GPU unsplit, and then only those that fit one low tile have few rows.
    few_rows = min(max(LOW_TILE // group, multiprocessors // num_sequences, 1), MAX_FEW_ROWS)
    few_rows = 0 if invariant else min(few_rows, max_rows)
    if few_rows:
        programs = num_sequences * blocks(few_rows * group, LOW_TILE)
        wanted = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // (programs * num_kv_heads)
        splits = max(min(wanted, blocks(reach, MIN_SPLIT_KEYS.value), MAX_SPLITS.value), 1)
        shape = (num_sequences, few_rows, num_heads)
        parts = out.new_empty((*shape, splits, head_size), dtype=torch.float32)
        statistics = parts.new_empty((*shape, splits, 2))
        launch(
            _tile(LOW_TILE, dims, out.itemsize, shared_bytes), programs, splits, parts, statistics
        )
        if splits > 1:
            merge[shape](parts, statistics, sinks, out, row_starts, splits, head_size, dims)
    if max_rows > few_rows:
        tile = _tile(64 if invariant else 128, dims, out.itemsize, shared_bytes)
        launch(tile, rows * group // tile.lanes + num_sequences, 1, None, None)
    return out

"""Attention in which each row gathers its own keys, so that it costs only those that it sees.

A program takes one row, and some of the query heads of one KV head. It reads the layer's own cache,
and then any further entries. Each is read as a range, or by the row's list. A step of few rows
deals their keys out evenly to several programs, whose parts are merged. An invariant one does not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Cache, PagedRows, Sequences
from stoker.backends.torch.triton import fp8, work
from stoker.backends.torch.triton.attention import load_entries, load_queries
from stoker.backends.torch.triton.attention_tiles import LOW_KEYS, padded_dims, tile_of_one_row
from stoker.backends.torch.triton.entries import row_places, row_tables
from stoker.backends.torch.triton.launching import blocks, gpu_properties, kernel
from stoker.backends.torch.triton.parts import (
    LOG2_E,
    MERGED_VALUES,
    empty_part,
    merge,
    store_part,
    store_result,
)
from stoker.backends.torch.triton.work import NO_LIMIT

PROGRAMS = 4  # to aim for on a multiprocessor


@triton.jit
def _mixed(
    sums, best, total, q, rotary_q, cache, page_table, chosen, low, count, last,
    page_stride, token_stride, side_stride, key_factor, soft_cap,
    KEY_TOKENS: tl.constexpr, RUN: tl.constexpr, HEAD_SIZE: tl.constexpr, ROTARY_SIZE: tl.constexpr,
    FP8: tl.constexpr, KEYS: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """The part, after this program's share of `count` keys: from `low` on, or in listed runs."""
    share = tl.cdiv(count, KEYS * tl.num_programs(1)) * KEYS
    start, end = tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, count)
    factor = (key_factor if soft_cap is None else soft_cap) * LOG2_E
    # Each load that an address waits for takes its own stages of the pipeline.
    for first in tl.range(start, end, KEYS, num_stages=1 + AHEAD * (2 if chosen is None else 3)):
        places = first + tl.arange(0, KEYS)
        if chosen is None:
            keys = low + places
        else:
            keys = tl.load(chosen + places // RUN, places < end, -1) * RUN + places % RUN
        tokens = (keys + 1) * KEY_TOKENS - 1
        needed = (places < end) & (keys >= 0) & (tokens <= last)
        starts = row_places(
            cache, page_table, tokens, needed, page_stride, token_stride, KEY_TOKENS
        )
        k = load_entries(starts, needed, q, HEAD_SIZE, FP8)
        v = k if side_stride is None else load_entries(
            starts + side_stride, needed, q, HEAD_SIZE, FP8
        )  # fmt: skip
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if ROTARY_SIZE:
            rotary_k = load_entries(starts + HEAD_SIZE, needed, rotary_q, ROTARY_SIZE, FP8)
            scores = tl.dot(rotary_q, tl.trans(rotary_k), scores, input_precision="ieee")
        if soft_cap is not None:
            scores = 1 - 2 / (tl.exp(scores * (2 * key_factor / soft_cap)) + 1)
        scores = tl.where(needed[None, :], scores * factor, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(shares, 1)
        sums = tl.dot(shares.to(q.dtype), v, sums * decay[:, None], input_precision="ieee")
        best = new_best
    return sums, best, total


@kernel(varying="num_rows positions page_table tables entry_tables window")
def _attend_chosen(
    queries, cache, scales, entries, choice, sinks, out, parts, statistics, splits, counts,
    num_rows, positions, page_table, tables, entry_tables, window,
    query_stride, page_stride, token_stride, side_stride, head_stride, entry_stride,
    choice_stride, list_stride, list_size, scale, soft_cap,
    NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr, RUN: tl.constexpr, ENTRY_TOKENS: tl.constexpr, FP8: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, ROTARY_DIMS: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    """For `merge`, the first program describes all of the step's rows as one split tile."""
    PER_GROUP: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    PER_ROW: tl.constexpr = NUM_KV_HEADS * PER_GROUP
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    row, kv_head = tl.program_id(0) // PER_ROW, tl.program_id(0) % PER_ROW // PER_GROUP
    step_rows = tl.load(num_rows)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(splits + work.SPLIT_TOP, 0)
        tl.store(splits + work.SPLIT_ROWS, step_rows)
        tl.store(splits + work.SPLIT_PLACE, 0)
        tl.store(splits + work.SPLIT_PARTS, tl.num_programs(1))
        tl.store(counts + 1, 1)
    if row >= step_rows:
        return

    # Spare lanes repeat a real one, so they need no masks until the end.
    heads = tl.program_id(0) % PER_GROUP * HEADS + tl.arange(0, LANES)
    real = (tl.arange(0, LANES) < HEADS) & (heads < GROUP)
    heads, last = kv_head * GROUP + tl.minimum(heads, GROUP - 1), tl.load(positions + row)
    queries += row.to(tl.int64) * query_stride + heads * (HEAD_SIZE + ROTARY_SIZE)
    q = load_queries(queries, cache, HEAD_SIZE, DIMS)
    rotary_q = (
        load_queries(queries + HEAD_SIZE, cache, ROTARY_SIZE, ROTARY_DIMS) if ROTARY_SIZE else q
    )
    key_factor = scale
    value_factor = 1.0
    if FP8 == "e4m3":
        key_factor *= fp8.E4M3_FACTOR
        value_factor *= fp8.E4M3_FACTOR
    if scales is not None:
        key_factor *= tl.load(scales)
        value_factor *= tl.load(scales if side_stride is None else scales + 1)

    # A list rises, so it names nothing that the row sees beyond its first `last + 1` keys.
    count = tl.minimum(last + 1, window)
    if choice is not None:
        choice += row.to(tl.int64) * choice_stride + kv_head * list_stride
        if entries is None:
            count = tl.minimum(count, list_size * RUN)
    sums, best, total = empty_part(LANES, DIMS)
    sums, best, total = _mixed(
        sums, best, total, q, rotary_q, cache + kv_head * head_stride,
        page_table + tl.load(tables + row), choice if entries is None else None, last + 1 - count,
        count, last, page_stride, token_stride, side_stride, key_factor, soft_cap,
        1, RUN, HEAD_SIZE, ROTARY_SIZE, FP8, KEYS, AHEAD,
    )  # fmt: skip
    if entries is not None:
        sums, best, total = _mixed(
            sums, best, total, q, q, entries, page_table + tl.load(entry_tables + row), choice, 0,
            tl.minimum((last + 1) // ENTRY_TOKENS, list_size), last, entry_stride, HEAD_SIZE, None,
            key_factor, soft_cap, ENTRY_TOKENS, 1, HEAD_SIZE, 0, None, KEYS, AHEAD,
        )  # fmt: skip
    sums *= value_factor
    places = (tl.program_id(1) * step_rows + row) * NUM_HEADS + heads
    if tl.num_programs(1) == 1:
        store_result(out, places, sums, best, total, sinks, heads, real, HEAD_SIZE)
    else:
        store_part(parts, statistics, places, sums, best, total, real, HEAD_SIZE)


def attend_chosen(
    queries: Tensor,
    cache: Cache,
    sequences: Sequences,
    scale: float,
    *,
    choice: Tensor | None = None,
    choice_group: int = 1,
    entries: PagedRows | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    invariant: bool = False,
) -> Tensor:
    gpu, (own, kind) = gpu_properties(queries.device), fp8.readable(cache.entries)
    (sides, num_kv_heads, key_size), head_size = own.shape[2:], cache.head_size
    page_stride, token_stride, side_stride, head_stride, _ = own.stride()
    rows, num_heads, dims = len(queries), queries.shape[1] // key_size, padded_dims(head_size)
    group, window = num_heads // num_kv_heads, min(window or NO_LIMIT, NO_LIMIT)
    tile = tile_of_one_row(group, cache, queries)
    if entries and dims > 256:  # whose two loops would spill registers
        tile = tile._replace(warps=8)
    heads = blocks(group, blocks(group, tile.lanes))
    programs = rows * num_kv_heads * blocks(group, heads)

    strides, list_size = (0, 0), NO_LIMIT
    if choice is not None:
        strides, list_size = (
            (choice.stride(0), choice.stride(1) * (choice.shape[1] > 1)),
            choice.shape[2],
        )
    most_keys = min(sequences.max_context, window, list_size * choice_group)
    if entries:
        most_keys += min(sequences.max_context // entries.group, list_size)
    wanted = 1 if invariant else PROGRAMS * gpu.multiprocessors
    num_parts = max(min(wanted // programs, blocks(most_keys, LOW_KEYS)), 1)

    out = queries.new_empty((rows, num_heads * head_size))
    parts, statistics = (
        out.new_empty(
            (rows * num_parts if num_parts > 1 else 1, num_heads, size), dtype=torch.float32
        )
        for size in (head_size, 2)
    )
    splits, counts = (sequences.positions.new_empty(size) for size in (work.SPLIT.value, 2))
    _attend_chosen[(programs, num_parts)](
        queries, own, cache.scales, entries and entries.rows, choice, sinks, out, parts, statistics,
        splits, counts, sequences.row_starts[-1:], sequences.positions, sequences.page_table,
        row_tables(sequences), entries and row_tables(entries.sequences), window,
        queries.stride(0), page_stride, token_stride, side_stride if sides == 2 else None,
        head_stride, entries and entries.rows.stride(0), *strides, list_size, float(scale),
        float(soft_cap) if soft_cap else None, num_kv_heads, group, heads, head_size,
        cache.rotary_size, choice_group, entries and entries.group, kind, tile.lanes, tile.keys,
        dims, padded_dims(cache.rotary_size), (tile.stages - 1) // 2, num_warps=tile.warps,
    )  # fmt: skip
    if num_parts > 1:
        lanes = max(MERGED_VALUES // dims, 1)
        merge[(blocks(rows * num_heads, lanes), 1)](
            parts, statistics, sinks, out, splits, counts, num_heads, head_size, lanes, dims
        )
    return out

"""Paged attention: one kernel for prompts, decoding and the checking of drafts.

The query heads that share a KV head are rows of one product, so keys and values are read once for
all of them. A *lane* is a token and one of those heads. A program takes the lanes of one of the
items that `work.py` lists.

Invariant attention makes a part of each *segment* of keys and merges those in order, within the
program if the tile is whole, so it can split a tile and keep its bits. Segments and blocks of keys
start at multiples of their size, and a key that a row cannot see adds an exact zero, so its tile
mates do not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Cache, Sequences
from stoker.backends.torch.triton import fp8, work
from stoker.backends.torch.triton.attention_tiles import LOW_TILE, launches, padded_dims
from stoker.backends.torch.triton.launching import blocks, gpu_properties, kernel
from stoker.backends.torch.triton.parts import (
    LOG2_E,
    MERGED_VALUES,
    empty_part,
    merge,
    merged,
    store_part,
    store_result,
)
from stoker.backends.torch.triton.work import oldest_key
from stoker.contracts import cache as contract

PAGE_TOKENS = tl.constexpr(contract.PAGE_TOKENS)
MERGE_PROGRAMS = 8  # on a multiprocessor


@triton.jit
def load_queries(starts, cache, SIZE: tl.constexpr, DIMS: tl.constexpr):
    dims = tl.arange(0, DIMS)[None, :]
    q = tl.load(starts[:, None] + dims, dims < SIZE, 0.0)
    ENTRY_BITS: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth
    if ENTRY_BITS == 8 and q.dtype == tl.bfloat16:
        # 8-bit entries widen to float16 far quicker.
        q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    return q


@triton.jit
def load_entries(starts, needed, like, SIZE: tl.constexpr, FP8: tl.constexpr):
    """A row for each key, as wide as `like` and of its type."""
    dims = tl.arange(0, like.shape[1])[None, :]
    x = tl.load(starts[:, None] + dims, needed[:, None] & (dims < SIZE), 0.0)
    if FP8 is not None:
        x = fp8.widen(x, FP8)
    return x.to(like.dtype)


@kernel(varying="positions last_visible page_table table_starts window chunk")
def _attend(
    queries, cache, scales, sinks, distance_bias, out, parts, statistics,
    items, counts, positions, last_visible, page_table, table_starts, window, chunk,
    query_stride, page_stride, token_stride, side_stride, head_stride, scale, soft_cap,
    NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr, FP8: tl.constexpr, PASSES: tl.constexpr, SEGMENT: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, ROTARY_DIMS: tl.constexpr,
    REACH: tl.constexpr,
):  # fmt: skip
    """A program has `HEADS` of a group. With no `side_stride`, the keys are the values too."""
    PER_GROUP: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    PER_ITEM: tl.constexpr = NUM_KV_HEADS * PER_GROUP
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    index, kv_head = tl.program_id(0) // PER_ITEM, tl.program_id(0) % PER_ITEM // PER_GROUP
    if index >= tl.load(counts):
        return
    item = items + index * work.ITEM
    top, num_rows = tl.load(item + work.TOP), tl.load(item + work.ROWS)
    low, end = tl.load(item + work.START), tl.load(item + work.END)
    start, place = low // KEYS * KEYS, tl.load(item + work.PLACE)
    page_table += tl.load(table_starts + tl.load(item + work.SEQUENCE))
    cache += kv_head * head_stride

    # Spare lanes repeat a real one, so they need no masks until the end.
    tokens = tl.arange(0, LANES) // HEADS
    heads = tl.program_id(0) % PER_GROUP * HEADS + tl.arange(0, LANES) % HEADS
    real = (tokens < num_rows) & (heads < GROUP)
    tokens, heads = tl.minimum(tokens, num_rows - 1), kv_head * GROUP + tl.minimum(heads, GROUP - 1)
    rows, lanes = top + tokens, tokens * NUM_HEADS + heads
    lows, highs = oldest_key(tl.load(positions + rows), window, chunk), tl.load(last_visible + rows)

    queries += rows.to(tl.int64) * query_stride + heads * (HEAD_SIZE + ROTARY_SIZE)
    q = load_queries(queries, cache, HEAD_SIZE, DIMS)
    if ROTARY_SIZE:
        rotary_q = load_queries(queries + HEAD_SIZE, cache, ROTARY_SIZE, ROTARY_DIMS)
    key_factor = scale
    value_factor = 1.0
    if FP8 == "e4m3":
        key_factor *= fp8.E4M3_FACTOR
        value_factor *= fp8.E4M3_FACTOR
    if scales is not None:
        key_factor *= tl.load(scales)
        value_factor *= tl.load(scales if side_stride is None else scales + 1)
    factor = (key_factor if soft_cap is None else soft_cap) * LOG2_E

    sums, best, total = empty_part(LANES, DIMS)
    if SEGMENT:
        all_sums, all_best, all_total = empty_part(LANES, DIMS)
    # Of two passes, the first takes the blocks that every lane sees whole, and needs no masks.
    common_low = oldest_key(tl.load(positions + top + num_rows - 1), window, chunk)
    common_end = tl.minimum(tl.load(last_visible + top) + 1, end)
    whole_start = tl.cdiv(tl.maximum(common_low, low), KEYS) * KEYS
    whole_size = tl.maximum(common_end // KEYS * KEYS - whole_start, 0) * (PASSES - 1)
    for MASKED in tl.static_range(2 - PASSES, 2):
        for offset in range(0, end - start - whole_size if MASKED else whole_size, KEYS):
            if MASKED:
                first = start + offset + tl.where(start + offset < whole_start, 0, whole_size)
                keys = first + tl.arange(0, KEYS)
                needed = (keys >= low) & (keys < end)
            else:
                keys = whole_start + offset + tl.arange(0, KEYS)
                needed = tl.full([KEYS], True, tl.int1)
            pages = tl.load(page_table + keys // PAGE_TOKENS, needed, 0).to(tl.int64)
            entries = cache + pages * page_stride + tl.arange(0, KEYS) % PAGE_TOKENS * token_stride
            k = load_entries(entries, needed, q, HEAD_SIZE, FP8)
            v = k if side_stride is None else load_entries(
                entries + side_stride, needed, q, HEAD_SIZE, FP8
            )  # fmt: skip
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if ROTARY_SIZE:
                rotary_k = load_entries(entries + HEAD_SIZE, needed, rotary_q, ROTARY_SIZE, FP8)
                scores = tl.dot(rotary_q, tl.trans(rotary_k), scores, input_precision="ieee")
            if soft_cap is not None:
                scores = 1 - 2 / (tl.exp(scores * (2 * key_factor / soft_cap)) + 1)
            if distance_bias is not None:
                middles = distance_bias + heads * (2 * REACH + 1) + REACH
                distances = keys[None, :] - tl.load(positions + rows)[:, None]
                distances = tl.minimum(tl.maximum(distances, -REACH), REACH)
                scores += tl.load(middles[:, None] + distances) * (LOG2_E / factor)
            if MASKED:
                seen = (keys[None, :] >= lows[:, None]) & (keys[None, :] <= highs[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, 1) * factor)
            shares, decay = tl.exp2(scores * factor - new_best[:, None]), tl.exp2(best - new_best)
            total = total * decay + tl.sum(shares, 1)
            sums = tl.dot(shares.to(q.dtype), v, sums * decay[:, None], input_precision="ieee")
            best = new_best
            if SEGMENT:  # noqa: SIM102 - it is known when compiling, and the next is not
                if ((first + KEYS) % SEGMENT == 0) | (first + KEYS >= end):
                    sums *= value_factor
                    if place == work.WHOLE:
                        all_sums, all_best, all_total = merged(
                            all_sums, all_best, all_total, sums, best, total
                        )
                    else:
                        places = place * NUM_HEADS + lanes
                        store_part(parts, statistics, places, sums, best, total, real, HEAD_SIZE)
                        place += num_rows
                    sums, best, total = empty_part(LANES, DIMS)

    if SEGMENT:
        sums, best, total = all_sums, all_best, all_total
    else:
        sums *= value_factor
    if place == work.WHOLE:
        store_result(out, top * NUM_HEADS + lanes, sums, best, total, sinks, heads, real, HEAD_SIZE)
    elif not SEGMENT:
        store_part(parts, statistics, place * NUM_HEADS + lanes, sums, best, total, real, HEAD_SIZE)


def attend(
    queries: Tensor,
    cache: Cache,
    sequences: Sequences,
    scale: float,
    *,
    window: int | None = None,
    chunked: bool = False,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    distance_bias: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    entries, kind = fp8.readable(cache.entries)
    (sides, num_kv_heads, key_size), head_size = entries.shape[2:], cache.head_size
    page_stride, token_stride, side_stride, head_stride, _ = entries.stride()
    num_heads, dims = queries.shape[1] // key_size, padded_dims(head_size)
    group, out = num_heads // num_kv_heads, queries.new_empty((len(queries), num_heads * head_size))
    for tile, heads, division in launches(
        queries, cache, sequences.max_rows, window, chunked=chunked, invariant=invariant
    ):
        items, splits, counts, part_rows = work.divide(sequences, division)
        parts, statistics = (
            out.new_empty((max(part_rows, 1), num_heads, size), dtype=torch.float32)
            for size in (head_size, 2)
        )
        passes = 1 if invariant or tile.lanes == LOW_TILE else 2
        _attend[(len(items) * num_kv_heads * blocks(group, heads),)](
            queries, entries, cache.scales, sinks, distance_bias, out, parts, statistics,
            items, counts, sequences.positions, sequences.last_visible, sequences.page_table,
            sequences.table_starts, division.window, division.chunk,
            queries.stride(0), page_stride, token_stride, side_stride if sides == 2 else None,
            head_stride, float(scale), float(soft_cap) if soft_cap else None,
            num_kv_heads, group, heads, head_size, cache.rotary_size, kind, passes,
            division.unit * invariant, tile.lanes, tile.keys, dims, padded_dims(cache.rotary_size),
            0 if distance_bias is None else len(distance_bias) // num_heads // 2,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=not invariant,
        )  # fmt: skip
        if part_rows:
            lanes = max(MERGED_VALUES // dims, 1)
            strips = blocks(min(division.tile_rows, sequences.max_rows) * num_heads, lanes)
            programs = MERGE_PROGRAMS * gpu_properties(out.device).multiprocessors
            merge[(strips, min(blocks(programs, strips), len(splits)))](
                parts, statistics, sinks, out, splits, counts, num_heads, head_size, lanes, dims,
                enable_fp_fusion=not invariant,
            )  # fmt: skip
    return out


attend_latents = attend

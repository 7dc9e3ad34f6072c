"""What makes an indexer's keys and compressed entries: RoPE by itself, their cache, and pooling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import PagedRows, Sequences
from stoker.backends.torch.triton.launching import blocks, kernel, padded
from stoker.contracts import cache as contract

PAGE_TOKENS = tl.constexpr(contract.PAGE_TOKENS)
ROW_BLOCK = 1024  # columns in one program
POOLED_VALUES = 4096  # in one program


def row_tables(sequences: Sequences) -> Tensor:
    """`tables_by_row`, once a step for each cache group."""
    return sequences.planned(sequences.table_starts.data_ptr(), sequences.tables_by_row)


@triton.jit
def row_places(cache, page_table, tokens, needed, page_stride, row_stride, GROUP: tl.constexpr):
    """Where the rows are that these tokens wrote to a cache with one for each `GROUP`."""
    pages = tl.load(page_table + tokens // PAGE_TOKENS, needed, 0).to(tl.int64)
    return cache + pages * page_stride + tokens % PAGE_TOKENS // GROUP * row_stride


@kernel()
def _rotate(
    x, angles, out, stride, angle_stride, width, sign,
    SIZE: tl.constexpr, START: tl.constexpr, TURNED: tl.constexpr, ADJACENT: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Each column of the `TURNED` pairs fetches the other of its pair."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dims = columns % SIZE - START
    turns = (dims >= 0) & (dims < 2 * TURNED) & (columns < width)
    pairs, is_first = (dims // 2, dims % 2 == 0) if ADJACENT else (dims % TURNED, dims < TURNED)
    others = columns + tl.where(is_first, 1, -1) * (1 if ADJACENT else TURNED)
    own = tl.load(x + row * stride + columns, columns < width).to(tl.float32)
    other = tl.load(x + row * stride + others, turns, 0.0).to(tl.float32)
    cos = tl.load(angles + row * angle_stride + pairs, turns, 1.0).to(tl.float32)
    sin = tl.load(angles + row * angle_stride + TURNED + pairs, turns, 0.0).to(tl.float32)
    turned = own * cos + other * sin * tl.where(is_first, -sign, sign)
    tl.store(out + row * width + columns, turned, columns < width)


def rotate(
    x: Tensor,
    rope: Tensor,
    head_size: int,
    start: int = 0,
    *,
    adjacent: bool = False,
    backwards: bool = False,
) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    _rotate[(rows, blocks(width, ROW_BLOCK))](
        x, rope, out, x.stride(0), rope.stride(0), width, -1.0 if backwards else 1.0,
        head_size, start, rope.shape[1] // 2, adjacent, ROW_BLOCK,
    )  # fmt: skip
    return out


@kernel(varying="slots positions")
def _cache_rows(
    x, cache, slots, positions, stride, page_stride, width, largest,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    if (slot >= 0) & ((tl.load(positions + row) + 1) % GROUP == 0):
        values = tl.load(x + row * stride + columns, columns < width).to(tl.float32)
        values = tl.clamp(values, -largest, largest, propagate_nan=tl.PropagateNan.ALL)
        cache += slot // PAGE_TOKENS * page_stride + slot % PAGE_TOKENS // GROUP * width
        tl.store(cache + columns, values, columns < width)


def cache_rows(x: Tensor, cache: PagedRows, slots: Tensor) -> None:
    rows, width = x.shape
    _cache_rows[(rows, blocks(width, ROW_BLOCK))](
        x, cache.rows, slots, cache.sequences.positions, x.stride(0), cache.rows.stride(0), width,
        torch.finfo(cache.rows.dtype).max, cache.group, ROW_BLOCK,
    )  # fmt: skip


@kernel(varying="positions page_table tables")
def _compress(
    cache, bias, out, positions, page_table, tables, page_stride, row_stride, width, out_width,
    GROUP: tl.constexpr, GATED: tl.constexpr, HALVES: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`HALVES` is 2 where groups overlap. A carried column is pooled too, from its one token."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    table, end = tl.load(tables + row), tl.load(positions + row) + 1
    result = tl.zeros([COLUMNS], tl.float32)
    if (table >= 0) & (end % GROUP == 0):
        numbers, pooled_width = tl.arange(0, TOKENS)[:, None], width // HALVES
        tokens, is_pooled = end - HALVES * GROUP + numbers, columns[None, :] < pooled_width
        exists = (tokens >= 0) & (tokens < end)
        taken = exists & (is_pooled | ((tokens == end - GROUP) & (columns[None, :] < out_width)))
        shift = tl.where(
            is_pooled, numbers // GROUP * pooled_width, (1 + GATED) * width - pooled_width
        )
        sources = columns[None, :] + shift
        starts = row_places(cache, page_table + table, tokens, exists, page_stride, row_stride, 1)
        gates = tl.where(taken, 0.0, -float("inf"))
        if GATED:
            gates += tl.load(starts + width + sources, taken & is_pooled, 0.0).to(tl.float32)
        if bias is not None:
            gates += tl.load(bias + numbers % GROUP * width + sources, taken & is_pooled, 0.0)
        shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        values = tl.load(starts + sources, taken, 0.0).to(tl.float32)
        result = tl.sum(shares * values, 0) / tl.sum(shares, 0)
    tl.store(out + row * out_width + columns, result, columns < out_width)


def compress(
    cache: PagedRows,
    group: int,
    width: int,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    overlaps: bool = False,
) -> Tensor:
    (rows, _, sequences), halves = cache, 1 + overlaps
    out_width = width // halves + rows.shape[2] - width * (1 + gated)
    out = rows.new_empty((len(sequences.positions), out_width), dtype=torch.float32)
    tokens = padded(halves * group)
    columns = min(max(POOLED_VALUES // tokens, 1), padded(out_width))
    _compress[(len(out), blocks(out_width, columns))](
        rows, bias, out, sequences.positions, sequences.page_table, row_tables(sequences),
        *rows.stride()[:2], width, out_width, group, int(gated), halves, tokens, columns,
    )  # fmt: skip
    return out

"""One matrix product for every format, for one matrix or a stack of experts.

It computes the transposed product, weights by inputs. Tensor cores take their left operand from
registers, which is where codes are decoded, and their right operand may be as narrow as a batch.

A program adds its products in order. With few rows, the inputs are split between programs to fill
the card, and a second kernel adds the parts. An invariant product has one tile and no splits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels.activate import activated
from stoker.backends.torch.kernels.decoding import decode, operands, scaled
from stoker.backends.torch.kernels.interface import Groups, Packed
from stoker.backends.torch.kernels.launching import blocks, card, kernel, padded
from stoker.graph.ops import Activation

BAND = tl.constexpr(8)  # tiles of rows that take turns at the same weights while L2 has them
PROGRAMS_PER_MULTIPROCESSOR = 3  # to aim for by splitting
MIN_SPLIT_INPUTS = 256
MAX_SPLITS = 16
FINISHED = 512  # outputs in one program of the second kernel


@triton.jit
def _find_group(starts, tile, num_pairs, num_experts, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """A tile's expert and range of pairs. The pairs without an expert follow the last expert's."""
    ids = tl.arange(0, EXPERTS)
    firsts = tl.load(starts + ids, ids <= num_experts, num_pairs)
    ends = tl.load(starts + ids + 1, ids < num_experts, num_pairs)
    tiles = tl.cdiv(ends - firsts, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(own, ids, 0))
    return expert, tl.sum(tl.where(own, firsts + within * ROWS, 0)), tl.sum(tl.where(own, ends, 0))


@triton.jit
def _matrix_rows(tile, width, GATED: tl.constexpr, OUTPUTS: tl.constexpr):
    """Those of a tile, with each gate beside its value. Spare ones repeat the last."""
    ids = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    if GATED:
        ids = tl.minimum(ids // 2, width - 1) + ids % 2 * width
    else:
        ids = tl.minimum(ids, width - 1)
    return ids


@triton.jit
def _store(
    sums, out, rows, real, tile, width, alpha, limit, ACTIVATION: tl.constexpr, GATED: tl.constexpr
):
    """`sums` is [rows, the tile's matrix rows]."""
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        result = activated(gate, up, ACTIVATION, alpha, limit)
    elif ACTIVATION is not None:
        result = activated(sums, None, ACTIVATION, alpha, limit)
    else:
        result = sums
    columns = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + rows.to(tl.int64) * width + columns, result, real & (columns < width))


@triton.jit
def _group_values(base, first, num_inputs, stride, GROUP: tl.constexpr, INPUTS: tl.constexpr,
                  RUN: tl.constexpr):  # fmt: skip
    """The scales or zeros of a block of inputs: one for each `RUN` of them."""
    inputs = tl.minimum(first + tl.arange(0, INPUTS // RUN) * RUN, num_inputs - 1)
    return tl.load(base[:, None] + (inputs // GROUP * stride)[None, :])


@kernel(varying="pairs starts num_rows num_tiles share pairs_per_row")
def _matmul(
    x, weights, scales, zeros, table, order, bias, out, pairs, starts,
    num_rows, num_tiles, share, pairs_per_row, num_experts, width, num_inputs, row_length,
    x_stride, expert_stride, row_stride, scale_expert_stride, scale_row_stride, group_stride,
    bias_stride, alpha, limit,
    CODES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, PER_ITEM: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Each split takes `share` inputs, and has its own `num_rows` rows of `out`."""
    band_size = BAND * (tl.num_programs(0) // num_tiles)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(num_tiles - band * BAND, BAND)
    row_tile, tile = band * BAND + place % height, place // height
    start = tl.program_id(1) * share
    end = tl.minimum(start + share, num_inputs)
    if pairs is None:
        expert = tl.zeros([], tl.int64)
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        real = rows < num_rows
        x_rows = rows
    else:
        expert, first_pair, end_pair = _find_group(
            starts, row_tile, num_rows, num_experts, ROWS, EXPERTS
        )
        if first_pair >= end_pair:
            return
        real = first_pair + tl.arange(0, ROWS) < end_pair
        rows = tl.load(pairs + first_pair + tl.arange(0, ROWS), real, 0)
        x_rows = rows // pairs_per_row
        has_expert = expert < num_experts
        end = tl.where(has_expert, end, start)
        expert = tl.where(has_expert, expert, 0).to(tl.int64)

    outputs = _matrix_rows(tile, width, GATED, OUTPUTS)
    inputs, items = tl.arange(0, INPUTS), tl.arange(0, INPUTS // PER_ITEM)
    x += x_rows.to(tl.int64)[None, :] * x_stride
    weights += expert * expert_stride + outputs.to(tl.int64)[:, None] * row_stride + items[None, :]
    if CODES is not None:
        # Scales are too small for the pipeliner to fetch ahead, so the loop does that itself.
        scale_rows = expert * scale_expert_stride + outputs * scale_row_stride
        SPAN: tl.constexpr = GROUP if GROUP else 1 << 30
        next_scales = _group_values(
            scales + scale_rows, start, num_inputs, group_stride, SPAN, INPUTS, RUN
        )
        if zeros is not None:
            next_zeros = _group_values(
                zeros + scale_rows, start, num_inputs, group_stride, SPAN, INPUTS, RUN
            )
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for block in range(start // INPUTS, tl.cdiv(end, INPUTS)):
        first, first_item = block * INPUTS, block * (INPUTS // PER_ITEM)
        columns = first + inputs
        inside = columns < num_inputs
        if order is not None:
            columns = tl.load(order + expert * num_inputs + columns, inside, 0)
        right = tl.load(x + columns[:, None], inside[:, None] & real[None, :], 0.0)
        stored = tl.load(weights + first_item, (first_item + items < row_length)[None, :], 0.0)
        if CODES is None:
            left = stored
        else:
            runs = tl.reshape(stored, [OUTPUTS, INPUTS // RUN, RUN // PER_ITEM])
            if zeros is None:
                values = decode(runs, None, table, CODES, right.dtype)
            else:
                values = decode(runs, next_zeros, table, CODES, right.dtype)
            if GROUP:
                values = scaled(values, next_scales[:, :, None], right.dtype)
                next_scales = _group_values(
                    scales + scale_rows, first + INPUTS, num_inputs, group_stride, SPAN, INPUTS, RUN
                )
                if zeros is not None:
                    next_zeros = _group_values(
                        zeros + scale_rows, first + INPUTS, num_inputs, group_stride,
                        SPAN, INPUTS, RUN,
                    )  # fmt: skip
            left = tl.reshape(values.to(right.dtype), [OUTPUTS, INPUTS])
        sums = tl.dot(left, right, sums, input_precision="ieee")

    if CODES is not None and not GROUP:
        sums = scaled(sums, next_scales, tl.float32)
    if bias is not None:
        sums += tl.load(bias + expert * bias_stride + outputs)[:, None]
    if pairs is not None:
        sums = tl.where(has_expert, sums, 0.0)
    rows += tl.program_id(1) * num_rows
    _store(
        tl.trans(sums), out, rows[:, None], real[:, None], tile, width, alpha, limit,
        ACTIVATION, GATED,
    )  # fmt: skip


@kernel(varying="num_splits")
def _finish(
    parts, bias, out, num_splits, width, alpha, limit,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    row, num_rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    splits, inside = tl.arange(0, SPLITS)[:, None], columns < width
    parts += (splits * num_rows + row) * (2 * width if GATED else width) + columns[None, :]
    written = (splits < num_splits) & inside[None, :]
    sums = tl.sum(tl.load(parts, written, 0.0), 0)
    if bias is not None:
        sums += tl.load(bias + columns, inside)
    if GATED:
        up = tl.sum(tl.load(parts + width, written, 0.0), 0)
        if bias is not None:
            up += tl.load(bias + width + columns, inside)
        sums = activated(sums, up, ACTIVATION, alpha, limit)
    elif ACTIVATION is not None:
        sums = activated(sums, None, ACTIVATION, alpha, limit)
    tl.store(out + row * width + columns, sums, inside)


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _tile(x: Tensor, rows: int, invariant: bool) -> Tile:
    """`rows` is how many a matrix is likely to have. Each kind of tile is one more compilation."""
    if x.itemsize == 4:  # multiplied without tensor cores
        return Tile(16, 64, 32, 4, 2)
    if invariant or 16 < rows <= 128:
        tile = Tile(64, 64, 64, 4, 4)
    elif rows <= 16:
        tile = Tile(16, 64, 128, 4, 4)
    else:
        tile = Tile(128, 128, 64, 8, 4)
    stage_bytes = 2 * (tile.rows + tile.outputs) * tile.inputs
    return tile._replace(stages=min(tile.stages, card(x.device).shared_bytes // stage_bytes))


def _launch(
    x: Tensor,
    matrix: Tensor | Packed,
    bias: Tensor | None,
    out: Tensor,
    tile: Tile,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    groups: Groups | None = None,
    share: int = 0,
) -> None:
    """`out` is [rows, width], or with a `share` of the inputs for each split, has splits first."""
    (num_rows, width), num_inputs = out.shape[-2:], x.shape[1]
    share = share or num_inputs
    if isinstance(matrix, Packed):
        weights, kind, table = operands(matrix, x.dtype)
        form, decoding = matrix.quantization, (matrix.scales, matrix.zeros, table)
        group, per_item = form.group_size, 2 if form.codes == "4bit" else 1
        scale_strides = (0, *matrix.scales.stride())[-3:]
    else:
        weights, decoding, scale_strides = matrix, (None, None, None), (0, 0, 0)
        kind, group, per_item = None, 0, 1
    num_experts, num_tiles, order = 0, blocks(num_rows, tile.rows), None
    if groups:
        num_experts = len(weights)
        num_tiles = min(num_rows, num_rows // tile.rows + num_experts + 1)
        order = matrix.order if isinstance(matrix, Packed) else None
    activation_kind = activation.kind if activation else None
    grid = (num_tiles * blocks(weights.shape[-2], tile.outputs), blocks(num_inputs, share))
    _matmul[grid](
        x, weights, *decoding, order, bias, out, *(groups[:2] if groups else (None, None)),
        num_rows, num_tiles, share, num_rows // len(x), num_experts, width, num_inputs,
        weights.shape[-1], x.stride(0), *(0, *weights.stride())[-3:-1], *scale_strides,
        bias.stride(0) if groups and bias is not None else 0, *_parameters(activation),
        kind, group, math.gcd(group, tile.inputs), per_item, activation_kind, gated,
        padded(num_experts + 1), tile.rows, tile.outputs, tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _parameters(activation: Activation | None) -> tuple[float, float]:
    return (float(activation.alpha), float(activation.limit)) if activation else (0.0, 0.0)


def _num_outputs(matrix: Tensor | Packed) -> int:
    return (matrix.codes if isinstance(matrix, Packed) else matrix).shape[-2]


def linear(
    x: Tensor,
    matrix: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    dtype: torch.dtype | None = None,
    invariant: bool = False,
) -> Tensor:
    if isinstance(matrix, Packed) and matrix.order is not None:
        x = x.index_select(1, matrix.order)  # once, where the kernel would gather for every tile
    (rows, num_inputs), num_outputs = x.shape, _num_outputs(matrix)
    out = x.new_empty((rows, num_outputs // (1 + gated)), dtype=dtype)
    tile = _tile(x, rows, invariant)
    programs = blocks(rows, tile.rows) * blocks(num_outputs, tile.outputs)
    wanted = PROGRAMS_PER_MULTIPROCESSOR * card(x.device).multiprocessors // programs
    splits = min(wanted, num_inputs // MIN_SPLIT_INPUTS, MAX_SPLITS)
    if invariant or splits < 2 or tile.rows > 64:
        _launch(x, matrix, bias, out, tile, activation=activation, gated=gated)
        return out
    share = blocks(num_inputs, splits * tile.inputs) * tile.inputs
    parts = x.new_empty((blocks(num_inputs, share), rows, num_outputs), dtype=torch.float32)
    _launch(x, matrix, None, parts, tile, share=share)
    _finish[(rows, blocks(out.shape[1], FINISHED))](
        parts, bias, out, len(parts), out.shape[1], *_parameters(activation),
        activation.kind if activation else None, gated, MAX_SPLITS, FINISHED,
    )  # fmt: skip
    return out


def routed_linear(
    x: Tensor,
    matrices: Tensor | Packed,
    groups: Groups,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    invariant: bool = False,
) -> Tensor:
    num_pairs, num_experts = len(groups.pairs), len(groups.starts) - 1
    out = x.new_empty((num_pairs, _num_outputs(matrices) // (1 + gated)))
    tile = _tile(x, blocks(num_pairs, num_experts), invariant)
    _launch(x, matrices, bias, out, tile, activation=activation, gated=gated, groups=groups)
    return out

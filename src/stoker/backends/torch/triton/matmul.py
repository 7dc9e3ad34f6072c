"""Cuts a matrix product into programs for the kernel in `product.py`.

A program adds its products in order. With few rows, the inputs are split between programs to fill
the GPU, and a second kernel adds the parts. With many, a quantised matrix is decoded only once, for
torch's product. An invariant product does neither, and has one tile.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from stoker.backends.torch import quantization
from stoker.backends.torch.interface import BLOCK_INPUTS, Groups, Packed
from stoker.backends.torch.triton import fp8, ptx
from stoker.backends.torch.triton.activate import activate
from stoker.backends.torch.triton.decoding import codes_of
from stoker.backends.torch.triton.launching import blocks, gpu_properties, padded
from stoker.backends.torch.triton.product import add_parts, expand, multiply
from stoker.graph.ops import Activation

PROGRAMS_PER_MULTIPROCESSOR = 3  # of four warps, to aim for by splitting
MIN_SPLIT_INPUTS = 256
MAX_SPLITS = 16
ADDED = 256  # outputs in one program of the second kernel
EXPANDED = 64  # outputs in one program that only decodes
FEWEST_ROWS = 8 if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6) else 16
FACTORS = "scales", "zeros", "offsets", "super_scales", "super_offsets"


class Tile(NamedTuple):
    """The block sizes and launch settings of a matrix product."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    is_halved: bool = False


def _tile(x: Tensor, matrix: Tensor | Packed, rows: int, num_results: int, invariant: bool) -> Tile:
    """`rows` is how many a matrix is likely to have. Each kind of tile is one more compilation."""
    is_packed = isinstance(matrix, Packed)
    if x.itemsize == 4:  # multiplied without tensor cores
        return Tile(16, 32, BLOCK_INPUTS, 4, 2) if is_packed else Tile(16, 64, 32, 4, 2)
    multiprocessors, shared_bytes, *_ = gpu_properties(x.device)
    is_large = rows > 64 and num_results >= 128 * 128 * multiprocessors // 2 and not invariant
    if not is_packed:
        tile = Tile(16, 64, 128, 4, 4) if rows <= 16 and not invariant else Tile(64, 64, 64, 4, 4)
        tile = Tile(128, 128, 64, 8, 4) if is_large else tile
    elif invariant:
        tile = Tile(64, 64, BLOCK_INPUTS, 4, 4)
    elif rows <= FEWEST_ROWS:
        # Two warps cannot use Hopper's wide instructions, which cost more than they save here.
        tile = Tile(FEWEST_ROWS, 32, 2 * BLOCK_INPUTS, 2, 4)
    elif is_large and (x.itemsize == 1 or shared_bytes > 200 << 10):
        # Before Hopper, and on its smaller successors, four warps would decode the same weights.
        tile = Tile(128, 128, BLOCK_INPUTS, 8, 3)
    else:
        # There, Triton gives each warp weights of its own only in a product of up to 32 rows.
        is_halved = rows > 32 and x.itemsize == 2 and shared_bytes <= 200 << 10
        is_halved &= isinstance(matrix, Packed) and matrix.order is None  # two gathers would spill
        tile = Tile(32 if rows <= 32 else 64, 128, BLOCK_INPUTS, 4, 3, is_halved)
    if is_packed and not ptx.is_spoken():  # tables then go through shared memory
        tile = Tile(max(tile.rows, 16), 64, BLOCK_INPUTS, 4, 2)
    bits = matrix.quantization.bits + 1 if isinstance(matrix, Packed) else 16
    stage_bytes = (x.itemsize * tile.rows + bits * tile.outputs // 8) * tile.inputs
    return tile._replace(stages=min(tile.stages, shared_bytes // stage_bytes))


def _decoding(matrix: Packed, x: Tensor, inputs: int) -> tuple[list[Any], list[Any]]:
    """The arrays and the constants with which a kernel reads a matrix, so many inputs at a time."""
    form, arrays = matrix.quantization, matrix.by_output()
    kind, unit, origin, table = codes_of(form, x.dtype, x.device, ptx.is_spoken())
    codes = matrix.codes.view(torch.uint16 if form.bits == 8 else torch.int32)
    if x.itemsize == 1:
        codes, kind = matrix.codes.view(x.dtype), None
    high = arrays["high"].view(torch.uint16) if form.bits == 6 else matrix.high
    sizes = form.group_size, form.superblock_size, math.gcd(form.group_size, inputs)
    constants = [kind, unit, origin, form.bits, form.scale_dtype, *sizes, ptx.is_spoken()]
    return [codes, table, high, *map(arrays.get, FACTORS)], constants


def _launch(
    x: Tensor,
    x_scales: Tensor | None,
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
    share, order = share or num_inputs, None
    if isinstance(matrix, Packed):
        arrays, constants = _decoding(matrix, x, tile.inputs)
        order = matrix.order if groups else None
    else:
        arrays, constants = [matrix, *[None] * 7], [None] * 9
    num_experts, num_tiles = 0, blocks(num_rows, tile.rows)
    if groups:
        num_experts = len(arrays[0])
        num_tiles = min(num_rows, num_rows // tile.rows + num_experts + 1)
    grid = (num_tiles * blocks(_num_outputs(matrix), tile.outputs), blocks(num_inputs, share))
    multiply[grid](
        x, x_scales, *arrays, order, bias, out, *(groups[:2] if groups else (None, None)),
        num_rows, num_tiles, share, num_rows // len(x), num_experts, width, num_inputs, x.stride(0),
        arrays[0].stride(-2), *_parameters(activation), *constants,
        activation.kind if activation else None, gated, max(padded(num_experts + 1), 256),
        tile.rows, tile.outputs, tile.inputs, num_inputs % tile.inputs == 0, tile.is_halved,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _parameters(activation: Activation | None) -> tuple[float, float]:
    return (float(activation.alpha), float(activation.limit)) if activation else (0.0, 0.0)


def _num_outputs(matrix: Tensor | Packed) -> int:
    return (matrix.codes if isinstance(matrix, Packed) else matrix).shape[-2]


def _inputs(x: Tensor, matrix: Tensor | Packed, rows: int) -> tuple[Tensor, Tensor | None]:
    """As the tensor cores are to take them, and their scales if they are rounded for that."""
    size = quantization.rounding_group(x, matrix, rows)
    return fp8.rounded(x, size) if size else (x, None)


def _expanded_product(x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
    """By torch, on a scratch buffer. That is from its allocator, so a CUDA graph keeps its own."""
    num_outputs, num_inputs = _num_outputs(matrix), matrix.num_inputs
    most = max(1, quantization.EXPANDED_BYTES // (EXPANDED * num_inputs * x.itemsize)) * EXPANDED
    step = min(blocks(num_outputs, blocks(num_outputs, most) * EXPANDED) * EXPANDED, num_outputs)
    scratch, out = x.new_empty((step, num_inputs)), x.new_empty((len(x), num_outputs))
    arrays, constants = _decoding(matrix, x, BLOCK_INPUTS)
    for first in range(0, num_outputs, step):
        part = out[:, first : first + step]
        grid = blocks(part.shape[1], EXPANDED), blocks(num_inputs, BLOCK_INPUTS)
        expand[grid](
            *arrays,
            scratch,
            first // EXPANDED,
            num_outputs,
            num_inputs,
            *constants,
            EXPANDED,
            BLOCK_INPUTS,
        )
        weights = scratch[: part.shape[1]].T
        if bias is None:
            torch.mm(x, weights, out=part)
        else:
            torch.addmm(bias[first : first + step].to(x.dtype), x, weights, out=part)
    return out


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
    (rows, num_inputs), num_outputs, dtype = x.shape, _num_outputs(matrix), dtype or x.dtype
    x, x_scales = _inputs(x, matrix, 0 if invariant else rows)
    has_many = rows >= quantization.MANY_ROWS and not invariant
    if isinstance(matrix, Packed) and has_many and x.dtype == dtype:
        out = _expanded_product(x, matrix, bias)
        gate, up = out.chunk(2, dim=1) if gated else (out, None)
        return activate(gate, activation, up) if activation else out
    out = x.new_empty((rows, num_outputs // (1 + gated)), dtype=dtype)
    tile = _tile(x, matrix, rows, rows * num_outputs, invariant)
    programs = blocks(rows, tile.rows) * blocks(num_outputs, tile.outputs)
    wanted = PROGRAMS_PER_MULTIPROCESSOR * gpu_properties(x.device).multiprocessors * 4
    wanted //= programs * tile.warps
    splits = min(wanted, num_inputs // MIN_SPLIT_INPUTS, MAX_SPLITS)
    if invariant or splits < 2 or tile.rows > 64:
        _launch(x, x_scales, matrix, bias, out, tile, activation=activation, gated=gated)
        return out
    share = blocks(num_inputs, splits * tile.inputs) * tile.inputs
    parts = x.new_empty((blocks(num_inputs, share), rows, num_outputs), dtype=torch.float32)
    _launch(x, x_scales, matrix, None, parts, tile, share=share)
    add_parts[(rows, blocks(out.shape[1], ADDED))](
        parts, bias, out, len(parts), out.shape[1], *_parameters(activation),
        activation.kind if activation else None, gated, MAX_SPLITS, ADDED,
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
    rows = blocks(num_pairs, num_experts)
    x, x_scales = _inputs(x, matrices, 0 if invariant else rows)
    tile = _tile(x, matrices, rows, out.numel() * (1 + gated), invariant)
    _launch(
        x, x_scales, matrices, bias, out, tile, activation=activation, gated=gated, groups=groups
    )
    return out

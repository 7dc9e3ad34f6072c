"""One matrix product for every format, for one matrix or a stack of experts.

It computes the transposed product, weights by inputs. Tensor cores take their left operand from
registers, which is where codes are decoded, and their right operand may be as narrow as a batch.
"""

import triton
import triton.language as tl

from stoker.backends.torch.triton.activate import activated
from stoker.backends.torch.triton.decoding import factors, weights_of, whole_rows
from stoker.backends.torch.triton.launching import kernel

BAND = tl.constexpr(8)  # tiles of rows that take turns at the same weights while L2 has them
STRIP = tl.constexpr(8)  # a thread has the sums of outputs that are this far apart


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
    """Those of a tile, and which of them exist. Gates and values take turns in strips."""
    ids = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    columns = ids // (2 * STRIP) * STRIP + ids % STRIP if GATED else ids
    return columns + ids // STRIP % 2 * width if GATED else columns, columns < width


@triton.jit
def _store(
    sums, out, rows, real, tile, width, alpha, limit, ACTIVATION: tl.constexpr, GATED: tl.constexpr
):
    """`sums` is [rows, the tile's matrix rows]."""
    if GATED:
        strips = tl.reshape(sums, [sums.shape[0], sums.shape[1] // (2 * STRIP), 2, STRIP])
        gate, up = tl.split(tl.permute(strips, [0, 1, 3, 2]))
        result = activated(gate, up, ACTIVATION, alpha, limit)
        result = tl.reshape(result, [sums.shape[0], sums.shape[1] // 2])
    elif ACTIVATION is not None:
        result = activated(sums, None, ACTIVATION, alpha, limit)
    else:
        result = sums
    columns = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + rows.to(tl.int64) * width + columns, result, real & (columns < width))


@triton.jit
def _halves(rows):
    return tl.split(tl.trans(tl.reshape(rows, [2, rows.shape[0] // 2])))


@triton.jit
def _inputs(x, x_stride, rows, real, columns, inside):
    """[inputs, rows]"""
    x += rows.to(tl.int64)[None, :] * x_stride
    return tl.load(x + columns[:, None], inside[:, None] & real[None, :], 0.0)


@kernel(varying="pairs starts num_rows num_tiles share pairs_per_row")
def multiply(
    x, x_scales, weights, table, high, scales, zeros, offsets, super_scales, super_offsets, order,
    bias, out, pairs, starts, num_rows, num_tiles, share, pairs_per_row, num_experts, width,
    num_inputs, x_stride, row_stride, alpha, limit,
    CODES: tl.constexpr, UNIT: tl.constexpr, ORIGIN: tl.constexpr, BITS: tl.constexpr,
    SCALES: tl.constexpr, GROUP: tl.constexpr, SUPER: tl.constexpr, RUN: tl.constexpr,
    PTX: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr,
    HALVED: tl.constexpr,
):  # fmt: skip
    """Each split takes `share` inputs, and has its own `num_rows` rows of `out`.

    Without `CODES`, the tensor cores take the weights as they are. Those and `x` may then be FP8,
    with scales for the same groups. If the inputs are `WHOLE` tiles, they need no mask.
    `HALVED` rows are two products with the same weights.
    """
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

    num_outputs = 2 * width if GATED else width
    outputs, exist = _matrix_rows(tile, width, GATED, OUTPUTS)
    stack = expert, outputs, exist, num_outputs, num_inputs
    sums = tl.zeros([OUTPUTS, ROWS // 2 if HALVED else ROWS], tl.float32)
    own_rows, own_real = x_rows, real
    if HALVED:
        own_rows, later_rows = _halves(x_rows)
        own_real, later_real = _halves(real)
        later_sums = tl.zeros_like(sums)
    for block in range(start // INPUTS, tl.cdiv(end, INPUTS)):
        first = block * INPUTS
        columns = first + tl.arange(0, INPUTS)
        inside = (columns < num_inputs) | WHOLE
        if order is not None:
            columns = tl.load(order + expert * num_inputs + columns, inside, 0)
        right = _inputs(x, x_stride, own_rows, own_real, columns, inside)
        if CODES is None:
            places = (expert * num_outputs + outputs)[:, None] * row_stride + columns[None, :]
            left = tl.load(weights + places, exist[:, None] & inside[None, :], 0.0)
        else:
            left = weights_of(
                weights, table, high, scales, zeros, offsets, super_scales, super_offsets, stack,
                first, CODES, UNIT, ORIGIN, BITS, SCALES, GROUP, SUPER, RUN, PTX, INPUTS, WHOLE,
                right.dtype,
            )  # fmt: skip
        if x_scales is not None and GROUP:
            places = x_rows * tl.cdiv(num_inputs, GROUP) + first // GROUP
            both = tl.load(x_scales + places, real, 0.0)[None, :]
            sums += tl.dot(left, right) * factors(scales, stack, first, GROUP, 1, 1, SCALES, both)
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        if HALVED:
            right = _inputs(x, x_stride, later_rows, later_real, columns, inside)
            later_sums = tl.dot(left, right, later_sums)

    if HALVED:
        sums = tl.reshape(tl.permute(tl.join(sums, later_sums), [0, 2, 1]), [OUTPUTS, ROWS])
    if scales is not None:
        sums = whole_rows(
            sums, scales, offsets, super_scales, stack, CODES, SCALES, GROUP, SUPER,
            x.dtype.element_ty,
        )  # fmt: skip
    if x_scales is not None and not GROUP:
        sums *= tl.load(x_scales + x_rows, real, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + expert * num_outputs + outputs, exist)[:, None]
    if pairs is not None:
        sums = tl.where(has_expert, sums, 0.0)
    rows += tl.program_id(1) * num_rows
    _store(
        tl.trans(sums), out, rows[:, None], real[:, None], tile, width, alpha, limit,
        ACTIVATION, GATED,
    )  # fmt: skip


@kernel(varying="first_tile")
def expand(
    weights, table, high, scales, zeros, offsets, super_scales, super_offsets, out,
    first_tile, num_outputs, num_inputs,
    CODES: tl.constexpr, UNIT: tl.constexpr, ORIGIN: tl.constexpr, BITS: tl.constexpr,
    SCALES: tl.constexpr, GROUP: tl.constexpr, SUPER: tl.constexpr, RUN: tl.constexpr,
    PTX: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Only decodes the weights, from the outputs of `first_tile` on."""
    dtype: tl.constexpr = out.dtype.element_ty
    rows, first = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * INPUTS
    outputs, columns = first_tile * OUTPUTS + rows, first + tl.arange(0, INPUTS)[None, :]
    exist = outputs < num_outputs
    stack = tl.zeros([], tl.int64), outputs, exist, num_outputs, num_inputs
    tile = weights_of(
        weights, table, high, scales, zeros, offsets, super_scales, super_offsets, stack,
        first, CODES, UNIT, ORIGIN, BITS, SCALES, GROUP, SUPER, RUN, PTX, INPUTS, True, dtype,
    ).to(tl.float32)  # fmt: skip
    tile = whole_rows(
        tile, scales, offsets, super_scales, stack, CODES, SCALES, GROUP, SUPER, dtype
    )
    tl.store(
        out + rows[:, None] * num_inputs + columns, tile, exist[:, None] & (columns < num_inputs)
    )


@kernel(varying="num_splits")
def add_parts(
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

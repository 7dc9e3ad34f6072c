"""One matrix product for every format, for one matrix or a stack of experts.

It computes the transposed product, weights by inputs. Tensor cores take their left operand from
registers, which is where codes are decoded, and their right operand may be as narrow as a batch.
"""

import triton
import triton.language as tl

from stoker.backends.torch.triton.activate import activated
from stoker.backends.torch.triton.decoding import decode, scaled
from stoker.backends.torch.triton.launching import kernel

BAND = tl.constexpr(8)  # tiles of rows that take turns at the same weights while L2 has them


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
    HALVES: tl.constexpr = 2 if GATED else 1
    return tl.minimum(ids // HALVES, width - 1) + ids % HALVES * width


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
def _of_groups(rows, first, num_inputs, stride, GROUP: tl.constexpr, runs):
    """The scales or zeros for the runs of inputs that start `runs` after `first`."""
    groups = tl.minimum(first + runs, num_inputs - 1) // GROUP if GROUP else 0 * runs
    return tl.load(rows[:, None] + (groups * stride)[None, :])


@kernel(varying="pairs starts num_rows num_tiles share pairs_per_row")
def multiply(
    x, weights, scales, zeros, table, order, bias, out, pairs, starts,
    num_rows, num_tiles, share, pairs_per_row, num_experts, width, num_inputs, row_length,
    x_stride, expert_stride, row_stride, scale_expert_stride, scale_row_stride, group_stride,
    bias_stride, alpha, limit,
    CODES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, PER_ITEM: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Each split takes `share` inputs, and has its own `num_rows` rows of `out`.

    A row of `weights` has `row_length` items of `PER_ITEM` weights. A `RUN` of inputs is the most
    that always lies within one group and one block.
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

    outputs = _matrix_rows(tile, width, GATED, OUTPUTS)
    inputs, items = tl.arange(0, INPUTS), tl.arange(0, INPUTS // PER_ITEM)
    x += x_rows.to(tl.int64)[None, :] * x_stride
    weights += expert * expert_stride + outputs.to(tl.int64)[:, None] * row_stride + items[None, :]
    if CODES is not None:
        # Scales are too small for the pipeliner to fetch ahead, so the loop does that itself.
        scale_rows = expert * scale_expert_stride + outputs * scale_row_stride
        runs = tl.arange(0, INPUTS // RUN) * RUN
        scales += scale_rows
        next_scales = _of_groups(scales, start, num_inputs, group_stride, GROUP, runs)
        if zeros is not None:
            zeros += scale_rows
            next_zeros = _of_groups(zeros, start, num_inputs, group_stride, GROUP, runs)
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
            codes = tl.reshape(stored, [OUTPUTS, INPUTS // RUN, RUN // PER_ITEM])
            values = decode(codes, None if zeros is None else next_zeros, table, CODES, right.dtype)
            if GROUP:
                values = scaled(values, next_scales[:, :, None], right.dtype)
                ahead = first + INPUTS
                next_scales = _of_groups(scales, ahead, num_inputs, group_stride, GROUP, runs)
                if zeros is not None:
                    next_zeros = _of_groups(zeros, ahead, num_inputs, group_stride, GROUP, runs)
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

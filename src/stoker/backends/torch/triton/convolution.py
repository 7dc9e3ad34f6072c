"""The short convolution of recurrent layers.

A row needs only the `K - 1` before it, which are in the step or else in the state that its sequence
reads. So all rows run side by side, whatever sequences they belong to.
"""

import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import StateSlots
from stoker.backends.torch.triton.activate import activated
from stoker.backends.torch.triton.launching import blocks, kernel
from stoker.graph.ops import Activation

ROWS, COLUMNS = 4, 512


@kernel(varying="earlier_rows reads writes num_rows")
def _convolve(
    x, states, weight, bias, out, earlier_rows, reads, writes,
    num_rows, width, x_stride, slot_stride, channel_stride, tap_stride,
    K: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Each thread has the same four columns of every operand, whatever its type.
    columns = tl.max_contiguous(tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), 4)[None, :]
    real, in_row = rows < num_rows, columns < width
    earlier = tl.load(earlier_rows + rows, real, 0)
    read = tl.load(reads + rows, real, -1).to(tl.int64)
    write = tl.load(writes + rows, real, -1).to(tl.int64)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(K):
        back = K - 1 - tap
        in_step = back <= earlier
        source = x + (rows - back) * x_stride + columns
        seen = tl.load(source, in_step & real & in_row, 0.0).to(tl.float32)
        if tap < K - 1:
            kept = states + read * slot_stride + (tap + earlier) * width + columns
            seen = tl.where(in_step, seen, tl.load(kept, ~in_step & (read >= 0) & in_row, 0.0))
        if tap > 0:
            target = states + write * slot_stride + (tap - 1) * width + columns
            tl.store(target, seen, (write >= 0) & in_row)
        factors = tl.load(weight + columns * channel_stride + tap * tap_stride, in_row)
        total = tl.fma(seen, factors, total)
    if bias is not None:
        total += tl.load(bias + columns, in_row)
    if ACTIVATION is not None:
        total = activated(total, None, ACTIVATION, 0.0, 0.0)
    tl.store(out + rows * width + columns, total, real & in_row)


def convolve(
    x: Tensor,
    states: Tensor,
    slots: StateSlots,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    _convolve[(blocks(rows, ROWS), blocks(width, COLUMNS))](
        x, states, weight, bias, out, slots.earlier_rows, slots.reads, slots.writes,
        rows, width, x.stride(0), states.stride(0), *weight.stride(),
        weight.shape[1], activation.kind if activation else None, ROWS, COLUMNS,
    )  # fmt: skip
    return out

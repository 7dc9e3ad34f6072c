"""Residual streams. A program takes some columns of all the streams of one token."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton.activate import sigmoid
from stoker.backends.torch.triton.launching import blocks, kernel, padded

BLOCK = 1024


@kernel()
def _read_streams(
    streams, gates, scale, bias, out, stream_stride, gate_stride, width, eps,
    COUNT: tl.constexpr, BY_COLUMN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(COUNT):
        own = stream * width + columns
        if BY_COLUMN:
            logits = tl.load(gates + row * gate_stride + own, inside, 0.0).to(tl.float32)
        else:
            logits = tl.load(gates + row * gate_stride + stream).to(tl.float32)
        if scale is not None:
            logits *= tl.load(scale)
        if bias is not None:
            logits += tl.load(bias + stream)
        values = tl.load(streams + row * stream_stride + own, inside).to(tl.float32)
        total += (sigmoid(logits) + eps) * values
    tl.store(out + row * width + columns, total, inside)


def read_streams(
    streams: Tensor,
    gates: Tensor,
    count: int,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    rows, width = len(streams), streams.shape[1] // count
    out = streams.new_empty((rows, width))
    _read_streams[(rows, blocks(width, BLOCK))](
        streams, gates, scale, bias, out, streams.stride(0), gates.stride(0), width, float(eps),
        count, gates.shape[1] > count, BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def _logits(gates, scales, bias, places, real, PART: tl.constexpr):
    logits = tl.load(gates + places, real, 0.0).to(tl.float32)
    if scales is not None:
        logits *= tl.load(scales + PART)
    if bias is not None:
        logits += tl.load(bias + places, real, 0.0)
    return logits


@triton.jit
def _divided_by_sums(mix, real, eps, AXIS: tl.constexpr):
    return tl.where(real, mix / (tl.sum(mix, AXIS, keep_dims=True) + eps), 0.0)


@kernel()
def _write_streams(
    streams, branch, gates, scales, bias, out, stream_stride, branch_stride, gate_stride, width,
    eps, COUNT: tl.constexpr, ROUNDS: tl.constexpr, STREAMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    down, across, inside = numbers[:, None], numbers[None, :], columns < width
    streams, gates = streams + row * stream_stride, gates + row * gate_stride
    places, in_streams = down * width + columns, (down < COUNT) & inside

    gains = 2 * sigmoid(_logits(gates, scales, bias, down, down < COUNT, 0))
    total = gains * tl.load(branch + row * branch_stride + columns, inside).to(tl.float32)
    if ROUNDS == 0:
        total += tl.load(streams + places, in_streams).to(tl.float32)
    else:  # M is held transposed, so that a column of it lies as the new streams do
        real = (down < COUNT) & (across < COUNT)
        logits = _logits(gates, scales, bias, (across + 1) * COUNT + down, real, 1)
        logits = tl.where(down < COUNT, logits, -float("inf"))
        mix = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
        mix = tl.where(real, _divided_by_sums(mix, real, 0.0, 0) + eps, 0.0)
        mix = _divided_by_sums(mix, real, eps, 1)
        for _ in range(ROUNDS - 1):
            mix = _divided_by_sums(_divided_by_sums(mix, real, eps, 0), real, eps, 1)
        for stream in tl.static_range(COUNT):
            shares = tl.sum(tl.where(across == stream, mix, 0.0), 1, keep_dims=True)
            total += shares * tl.load(streams + stream * width + columns, inside).to(tl.float32)
    tl.store(out + row * COUNT * width + places, total, in_streams)


def write_streams(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    rounds: int = 0,
    eps: float = 0.0,
) -> Tensor:
    (rows, width), out = branch.shape, streams.new_empty(streams.shape)
    count = streams.shape[1] // width
    _write_streams[(rows, blocks(width, BLOCK))](
        streams, branch, gates, scales, bias, out, *(x.stride(0) for x in (streams, branch, gates)),
        width, float(eps), count, rounds, padded(count), BLOCK,
    )  # fmt: skip
    return out

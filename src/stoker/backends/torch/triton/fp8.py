"""8-bit floats, by integer arithmetic since sm_80 has no instructions for them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton import launching
from stoker.backends.torch.triton.launching import blocks, kernel, padded

E4M3_FACTOR = tl.constexpr(256.0)
KINDS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def as_codes(x: Tensor) -> tuple[Tensor, str | None]:
    """The bytes of an 8-bit tensor and their kind, or any other tensor as it is."""
    kind = KINDS.get(x.dtype)
    return x.view(torch.uint8) if kind else x, kind


def readable(x: Tensor) -> tuple[Tensor, str | None]:
    """`as_codes`, unless the GPU can widen 8-bit floats by itself."""
    return (x, None) if launching.gpu_properties(x.device).has_fp8 else as_codes(x)


@triton.jit
def widen(codes, KIND: tl.constexpr):
    """Exactly, to float16. An e4m3 value comes out `E4M3_FACTOR` times too small."""
    if KIND == "e4m3":
        # Extending the sign leaves a copy of it in the exponent's top bit, which is cleared.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    else:
        bits = codes.to(tl.uint16) << 8
    return bits.to(tl.float16, bitcast=True)


@triton.jit
def narrow(x, KIND: tl.constexpr):
    """The nearest code to a float32, ties to even, and the largest for what is out of range."""
    FRACTION: tl.constexpr = 3 if KIND == "e4m3" else 2
    BIAS: tl.constexpr = 7 if KIND == "e4m3" else 15
    DROPPED: tl.constexpr = 23 - FRACTION
    size = tl.minimum(tl.abs(x), 448.0 if KIND == "e4m3" else 57344.0)
    bits = size.to(tl.int32, bitcast=True)
    nearest = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = nearest - ((127 - BIAS) << FRACTION)
    # Adding a number whose last bit is worth the smallest code makes the processor round to it.
    subnormal = (size + 1.0 * (1 << (DROPPED + 1 - BIAS))).to(tl.int32, bitcast=True) & 15
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@kernel()
def _round(
    x, codes, scales, stride, width, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr
):
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * SIZE + tl.arange(0, BLOCK)[None, :]
    inside = (columns < width) & (tl.arange(0, BLOCK) < SIZE)[None, :]
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    # No code is NaN, so a group that is not all finite passes that on through its scale.
    scale = tl.max(tl.abs(values), 1) / 448 + tl.sum(values * 0, 1)
    tl.store(scales + row * tl.cdiv(width, SIZE) + groups, scale, groups * SIZE < width)
    values /= tl.where(scale == 0, 1.0, scale)[:, None]
    tl.store(codes + row * width + columns, narrow(values, "e4m3"), inside)


def rounded(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Rows in e4m3, and a scale for each `size` of their values: see `quantization.rounded`."""
    (rows, width), groups = x.shape, max(1, 1024 // padded(size))
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((rows, blocks(width, size)), dtype=torch.float32)
    _round[rows, blocks(width, size * groups)](
        x, codes, scales, x.stride(0), width, size, groups, padded(size),
        num_warps=4 if size <= 4096 else 16,
    )  # fmt: skip
    return codes.view(torch.float8_e4m3fn), scales

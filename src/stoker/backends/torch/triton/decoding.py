"""From a tile of codes to a tile of weights, in registers.

A GPU can spend about four instructions on a 4-bit weight before they, and not memory, set the
pace. So a byte's two codes become two 16-bit floats in one register, by operations on its bits.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Packed
from stoker.backends.torch.triton import fp8
from stoker.checkpoint.quantized import E2M1, INT4, UINT4

COMPUTED = {UINT4: "uint4", INT4: "int4", E2M1: "e2m1"}  # any other table is looked up


def operands(matrix: Packed, dtype: torch.dtype) -> tuple[Tensor, str, Tensor | None]:
    """The codes, their kind and their table, as `decode` takes them."""
    form, codes = matrix.quantization, matrix.codes
    if form.codes == "e4m3":
        return fp8.readable(codes.view(torch.float8_e4m3fn))[0], form.codes, None
    if form.codes == "int8":
        return codes, form.codes, None
    if form.table in COMPUTED:
        return codes, COMPUTED[form.table], None
    # The pipeliner would give each lookup of 32 bits its own place in shared memory.
    entry = dtype if dtype == torch.float32 else torch.float16
    return codes, "table", _table(form.table, entry, codes.device)


@functools.cache
def _table(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@triton.jit
def _halves(words, dtype: tl.constexpr):
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return tl.interleave(low.to(dtype, bitcast=True), high.to(dtype, bitcast=True))


@triton.jit
def _nibbles(codes, zeros, CODES: tl.constexpr, dtype: tl.constexpr):
    """Exactly, in a 16-bit type."""
    BRAIN: tl.constexpr = dtype == tl.bfloat16
    pairs = (codes.to(tl.uint32) * 0x1001) & 0x000F000F
    if CODES == "e2m1":
        # The sign goes to the top, and the rest to where the exponent meets the fraction.
        SHIFT: tl.constexpr = 6 if BRAIN else 9
        words = ((pairs << SHIFT) | (pairs << 12)) & ((0x8000 | 7 << SHIFT) * 0x10001)
        values = _halves(words, dtype) * tl.full([], 2.0**126 if BRAIN else 2.0**14, dtype)
    else:
        # The code becomes the last bits of a float whose last bit is worth one.
        BASE: tl.constexpr = 0x4300 if BRAIN else 0x6400
        if zeros is None:
            offsets = tl.full([], BASE + (8 if CODES == "int4" else 0), tl.int16)
        else:
            offsets = (zeros.to(tl.int16) | BASE)[:, :, None]
        values = _halves(pairs | BASE * 0x10001, dtype) - offsets.to(dtype, bitcast=True)
    return values


@triton.jit
def decode(codes, zeros, table, CODES: tl.constexpr, dtype: tl.constexpr):
    """The values of [outputs, groups, bytes] codes less their zeros, in some float type."""
    if CODES == "e4m3":
        if codes.dtype == tl.uint8:
            values = fp8.widen(codes, CODES) * tl.full([], fp8.E4M3_FACTOR, tl.float16)
        else:
            values = codes.to(tl.float16)
    elif CODES == "int8":  # converting an integer would run at an eighth of the speed
        values = (codes.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif CODES == "table":
        wide = codes.to(tl.int32)
        values = tl.interleave(tl.load(table + (wide & 15)), tl.load(table + (wide >> 4)))
    else:
        values = _nibbles(codes, zeros, CODES, tl.bfloat16 if dtype == tl.bfloat16 else tl.float16)
    return values


@triton.jit
def scaled(values, scales, dtype: tl.constexpr):
    """The product, rounded once to `dtype`."""
    if scales.dtype == tl.uint8:  # e8m0, whose smallest is a subnormal
        factors = (
            tl.maximum(scales.to(tl.int16) << 7, 64).to(tl.int16).to(tl.bfloat16, bitcast=True)
        )
    else:
        factors = scales
    if dtype == values.dtype and dtype == factors.dtype:  # Triton 3.2 needs the constant first
        product = values * factors
    else:
        product = (values.to(tl.float32) * factors.to(tl.float32)).to(dtype)
    return product

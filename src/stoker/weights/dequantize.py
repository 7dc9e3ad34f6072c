"""Quantised matrices as floats, for the few that no kernel can take as they are stored."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import Tensor

Floats = NDArray[np.float32]


def dequantize(matrix: Quantized, form: Quantization, num_inputs: int) -> Floats:
    """[outputs, inputs], by the formula of `Quantization`."""
    inputs = np.arange(num_inputs)
    group, superblock = (
        inputs // (size or num_inputs) for size in (form.group_size, form.superblock_size)
    )

    def factors(own: Tensor, supers: Tensor | None) -> Floats:
        values = floats(own)[:, group]
        return values if supers is None else values * supers.float32()[:, superblock]

    if form.bits == 8:
        values = floats(Tensor(form.codes, matrix.codes))
    else:
        codes = _fields(matrix.codes, 4, inputs)
        if matrix.high is not None:
            codes |= _fields(matrix.high, form.bits - 4, inputs) << 4
        values = np.array(form.table, np.float32)[codes]
    if matrix.zeros is not None:
        values -= matrix.zeros[:, group]
    values *= factors(matrix.scales, matrix.super_scales)
    if matrix.offsets:
        values -= factors(matrix.offsets, matrix.super_offsets)
    return values if matrix.order is None else values[:, matrix.order.argsort()]


def _fields(packed: NDArray[np.uint8], bits: int, indices: NDArray[Any]) -> NDArray[Any]:
    """These of each row's fields of so many bits, the lowest of a byte first."""
    byte, shift = np.divmod(indices * bits, 8)
    return np.asarray(packed[:, byte] >> shift & (1 << bits) - 1)


def floats(tensor: Tensor) -> Floats:
    match tensor.dtype:
        case "int8":
            return tensor.array.view(np.int8).astype(np.float32)
        case "e8m0":
            return np.asarray(np.ldexp(np.float32(1), tensor.array.astype(np.int32) - 127))
        case "e4m3":  # the same bits in a float16, whose exponent has a bias larger by 8
            bits = tensor.array.astype(np.uint16)
            halves = (bits & 0x80) << 8 | (bits & 0x7F) << 7
            return np.asarray(halves.view(np.float16).astype(np.float32) * 256)
    return tensor.float32()

"""The few forms in which kernels take quantised matrices. Every checkpoint format becomes one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.tensors import Tensor

GROUP_MULTIPLE = 32
SCALE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "e8m0": 1}  # e8m0 is 2^(byte - 127)

UINT4 = tuple(float(code) for code in range(16))
INT4 = tuple(float(code - 8) for code in range(16))
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
NF4 = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0),
)
# For `--quantization int4`: whole numbers, so that integer kernels take them as they are.
LEVELS = (-127, -102, -81, -64, -49, -35, -23, -11, 0, 12, 24, 37, 52, 68, 87, 111)


@dataclass(frozen=True)
class Quantization:
    """A weight is `(value of its code - zero) * scale`. It is known from the headers alone.

    Each output has one scale, and perhaps one zero, for each group of consecutive inputs.
    """

    codes: Literal["e4m3", "int8", "4bit"]
    group_size: int  # a multiple of GROUP_MULTIPLE, or 0 for all the inputs; the last may be short
    scale_dtype: str = "float32"  # a key of SCALE_BYTES
    table: tuple[float, ...] = ()  # the values of the sixteen 4-bit codes
    has_zeros: bool = False  # only with the table UINT4
    reordered: bool = False  # the inputs are stored in an order that makes groups consecutive
    # A backend that quantises on loading maps each group's largest size to the largest value of a
    # code, and takes the nearest codes. With `searched`, it also tries other scales, negative ones
    # among them, and keeps the one with the least squared error.
    searched: bool = False

    def num_groups(self, num_inputs: int) -> int:
        return -(-num_inputs // self.group_size) if self.group_size else 1

    def row_bytes(self, num_inputs: int) -> int:
        """Of the codes alone."""
        return -(-num_inputs // 2) if self.codes == "4bit" else num_inputs

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        """Of all the arrays of a `Quantized`."""
        groups = self.num_groups(num_inputs) * (SCALE_BYTES[self.scale_dtype] + self.has_zeros)
        return num_outputs * (self.row_bytes(num_inputs) + groups) + 4 * num_inputs * self.reordered


@dataclass(frozen=True)
class Quantized:
    """One matrix. A row of `codes` is contiguous; any other stride may be anything."""

    codes: NDArray[np.uint8]  # [out, in], or for 4 bits [out, ceil(in / 2)], low nibble first
    scales: Tensor  # [out, groups]
    zeros: NDArray[np.uint8] | None = None  # [out, groups], from 0 to 15
    order: NDArray[np.int32] | None = None  # [in]: column `i` multiplies input `order[i]`


class Window(NamedTuple):
    """Some of a matrix. If that is quantised, the inputs start where a group does."""

    outputs: range | NDArray[np.intp]  # ascending; a range is read in place, and others are copied
    inputs: range

    @property
    def rows(self) -> slice | NDArray[np.intp]:
        rows = self.outputs
        return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def columns(self, inputs_each: int = 1) -> slice:
        """Of an array that has so many inputs in each element, or with 0, all of them."""
        if not inputs_each:
            return slice(None)
        return slice(self.inputs.start // inputs_each, -(-self.inputs.stop // inputs_each))

    def of(self, array: NDArray[Any], inputs_each: int = 1) -> NDArray[Any]:
        return array[self.rows, self.columns(inputs_each)]

    def with_groups(self, codes: NDArray[Any], whole: Quantized, form: Quantization) -> Quantized:
        """The window's own `codes`, with its part of the scales and zeros of `whole`."""
        scales = Tensor(whole.scales.dtype, self.of(whole.scales.array, form.group_size))
        zeros = None if whole.zeros is None else self.of(whole.zeros, form.group_size)
        return Quantized(codes, scales, zeros, whole.order)

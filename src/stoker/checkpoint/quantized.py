"""The few forms in which kernels take quantised matrices. Every checkpoint format becomes one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.tensors import Tensor
from stoker.records import Record

GROUP_MULTIPLE = 32
CODE_BITS = {"e4m3": 8, "int8": 8, "4bit": 4, "5bit": 5, "6bit": 6}
# e8m0 is 2^(byte - 127). The last two are only found under super-scales.
SCALE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "e8m0": 1, "int8": 1, "e4m3": 1}

UINT4, UINT5 = (tuple(map(float, range(2**bits))) for bits in (4, 5))
INT4, INT5, INT6 = (tuple(map(float, range(-half, half))) for half in (8, 16, 32))
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
NF4 = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0),
)
# Uneven levels that need all of an int8, as IQ4_NL's do. The kernels' self-test uses them.
LEVELS = (-127, -102, -81, -64, -49, -35, -23, -11, 0, 12, 24, 37, 52, 68, 87, 111)


class Quantization(Record):
    """A weight is `(value of its code - zero) * scale - offset`. The headers alone tell the form.

    Each output has one scale, and perhaps a zero or an offset, for each group of consecutive
    inputs. A superblock is a run of groups, whose one-byte scales are multiplied by its
    super-scale, and whose offsets by its super-offset. That product is a float32.
    """

    codes: Literal["e4m3", "int8", "4bit", "5bit", "6bit"]
    # 0 for all the inputs, a multiple of GROUP_MULTIPLE, or below 8 bits 16. The last may be short.
    group_size: int
    scale_dtype: str = "float32"  # a key of SCALE_BYTES; also of the offsets
    table: tuple[float, ...] = ()  # the values of codes below 8 bits; consecutive above 4 bits
    has_zeros: bool = False  # only with the table UINT4, and never with offsets or superblocks
    has_offsets: bool = False  # only with the tables UINT4 and UINT5
    super_dtype: str = ""  # "float16", "bfloat16" or "float32", if it has superblocks
    superblock_size: int = 0  # a multiple of GROUP_MULTIPLE and of the group, or 0 for all inputs
    reordered: bool = False  # the inputs are stored in an order that makes groups consecutive
    # A backend that quantises on loading maps each group's largest size to the largest value of a
    # code, and takes the nearest codes. With `searched`, it also tries other scales, negative ones
    # among them, and keeps the one with the least squared error.
    searched: bool = False
    # The checkpoint was made for inputs in e4m3 too, so a backend may round them. Only with codes
    # in e4m3, whose groups are a multiple of 128 or all the inputs.
    rounds_inputs: bool = False

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def granule(self) -> int:
        """A matrix may be cut at multiples of this many inputs."""
        return math.lcm(GROUP_MULTIPLE, self.group_size or 1, self.superblock_size or 1)

    @property
    def factor_dtypes(self) -> dict[str, str]:
        """Of the `Tensor`s that its `Quantized` has, by name."""
        kinds = ("scales", "offsets") if self.has_offsets else ("scales",)
        supers = {f"super_{kind}": self.super_dtype for kind in kinds if self.super_dtype}
        return dict.fromkeys(kinds, self.scale_dtype) | supers

    def num_groups(self, num_inputs: int) -> int:
        return _count(num_inputs, self.group_size)

    def num_superblocks(self, num_inputs: int) -> int:
        return _count(num_inputs, self.superblock_size) if self.super_dtype else 0

    def row_bytes(self, num_inputs: int) -> int:
        """Of `Quantized.codes` alone."""
        return _count(num_inputs, 1 if self.bits == 8 else 2)

    def high_bytes(self, num_inputs: int) -> int:
        """Of a row of `Quantized.high`."""
        return _count(num_inputs * (self.bits % 4), 8)

    def num_bytes(self, num_outputs: int, num_inputs: int) -> int:
        """Of all the arrays of a `Quantized`."""
        factors = self.num_groups(num_inputs) * SCALE_BYTES[self.scale_dtype]
        factors += self.num_superblocks(num_inputs) * SCALE_BYTES.get(self.super_dtype, 0)
        row = self.row_bytes(num_inputs) + self.high_bytes(num_inputs)
        row += factors * (1 + self.has_offsets) + self.num_groups(num_inputs) * self.has_zeros
        return num_outputs * row + 4 * num_inputs * self.reordered


MXFP4 = Quantization("4bit", 32, "e8m0", E2M1)
NVFP4 = Quantization("4bit", 16, "e4m3", E2M1, super_dtype="float32")


def with_exact_inputs(forms: Mapping[Any, Quantization]) -> dict[Any, Quantization]:
    exact = {form: replace(form, rounds_inputs=False) for form in set(forms.values())}
    return {weight: exact[form] for weight, form in forms.items()}


def _count(num_inputs: int, size: int) -> int:
    return -(-num_inputs // size) if size else 1


class Quantized(Record):
    """One matrix. A row of `codes` or `high` is contiguous; any other stride may be anything.

    Scales in e8m0 and e4m3 are held as uint8.
    """

    codes: NDArray[np.uint8]  # [out, in], or below 8 bits [out, ceil(in / 2)], low nibble first
    scales: Tensor  # [out, groups]
    zeros: NDArray[np.uint8] | None = None  # [out, groups], from 0 to 15
    order: NDArray[np.int32] | None = None  # [in]: column `i` multiplies input `order[i]`
    high: NDArray[np.uint8] | None = None  # the one or two bits above each nibble, lowest first
    offsets: Tensor | None = None  # [out, groups]
    super_scales: Tensor | None = None  # [out, superblocks]
    super_offsets: Tensor | None = None  # [out, superblocks]


class Window(NamedTuple):
    """Some of a matrix. If that is quantised, the inputs start at a multiple of its granule."""

    outputs: range | NDArray[np.intp]  # a range is read in place, and others are copied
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

    def cut(self, whole: Quantized, form: Quantization) -> Quantized:
        """With only the window's part of every array."""
        high = None if whole.high is None else self.of(whole.high, 8 // (form.bits - 4))
        codes = self.of(whole.codes, 1 if form.bits == 8 else 2)
        return self.of_groups(replace(whole, codes=codes, high=high), form)

    def of_groups(self, whole: Quantized, form: Quantization) -> Quantized:
        """With only the window's part of all that is not a code."""

        def part(tensor: Tensor | None, inputs_each: int) -> Tensor | None:
            return tensor and Tensor(tensor.dtype, self.of(tensor.array, inputs_each))

        return replace(
            whole,
            scales=Tensor(whole.scales.dtype, self.of(whole.scales.array, form.group_size)),
            zeros=None if whole.zeros is None else self.of(whole.zeros, form.group_size),
            offsets=part(whole.offsets, form.group_size),
            super_scales=part(whole.super_scales, form.superblock_size),
            super_offsets=part(whole.super_offsets, form.superblock_size),
        )

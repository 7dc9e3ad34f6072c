"""Eight-bit weights beside a grid of scales, as several formats store them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from stoker.checkpoint.quantized import Quantization, Quantized, Window
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.weights.dequantize import floats
from stoker.weights.formats.scheme import Headers, Part, Parts, StoredLayout, float_dtype

STORED_AS = {"e4m3": "float8_e4m3fn", "int8": "int8", "e8m0": "uint8"}
POWERS = "float8_e8m0fnu"  # e8m0 as a type of its own, which may stand for any scale's but e4m3


@dataclass(frozen=True)
class Grid:
    """How many outputs and inputs share a scale. 0 is all of them."""

    outputs: int
    inputs: int
    usual_dtype: str  # any float is accepted for another, but not for e8m0

    def part(self, outputs: int, inputs: int, found: TensorInfo | None) -> Part:
        shape = (-(-outputs // (self.outputs or outputs)), -(-inputs // (self.inputs or inputs)))
        dtype = STORED_AS.get(self.usual_dtype) or float_dtype(found, self.usual_dtype)
        dtype = POWERS if found and found.dtype == POWERS else dtype
        if found and _squeezed(found.shape) == _squeezed(shape):
            return Part(dtype, found.shape)
        return Part(dtype, shape)

    def scales(self, stored: Tensor, outputs: int) -> Tensor:
        """With a row for each output."""
        grid = stored.array.reshape(-(-outputs // (self.outputs or outputs)), -1)
        if len(grid) in (1, outputs):
            return Tensor(stored.dtype, np.broadcast_to(grid, (outputs, grid.shape[1])))
        return Tensor(stored.dtype, grid[np.arange(outputs) // self.outputs])


@dataclass(frozen=True)
class Scaled:
    """The `Scheme` of FP8 or int8 codes with a grid of scales."""

    description: str
    codes: Literal["e4m3", "int8"]
    grid: Grid
    scale_name: str = "weight_scale"
    divides: bool = False  # the stored scales are the inverses
    has_fp8_inputs: bool = False  # the checkpoint asks for them

    def marks(self, headers: Headers) -> bool:
        weight = headers("weight")
        return weight.dtype == STORED_AS[self.codes] if weight else bool(headers(self.scale_name))

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        scale = self.grid.part(outputs, inputs, headers(self.scale_name))
        is_widened = self.divides or (scale.dtype == POWERS and self.grid.usual_dtype != "e8m0")
        dtype = "e8m0" if scale.dtype in (STORED_AS["e8m0"], POWERS) else scale.dtype

        def decode(parts: Parts, window: Window) -> Quantized:
            stored = Tensor(dtype, parts[self.scale_name].array)
            if is_widened:
                values = floats(stored)
                stored = Tensor("float32", np.asarray(1 / values if self.divides else values))
            scales = self.grid.scales(stored, outputs)
            return Quantized(window.of(parts["weight"].array).view(np.uint8), scales)

        form = Quantization(self.codes, self.grid.inputs, "float32" if is_widened else dtype)
        return StoredLayout(
            replace(form, rounds_inputs=self.has_fp8_inputs and form.group_size % 128 == 0),
            {"weight": Part(STORED_AS[self.codes], (outputs, inputs)), self.scale_name: scale},
            decode,
            blanks=("weight_zero_point",),
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]

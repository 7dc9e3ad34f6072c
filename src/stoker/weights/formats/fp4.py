"""NVFP4 and MXFP4 as pairs of codes beside their scales, as several formats store them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.quantized import MXFP4, NVFP4, Quantized, Window
from stoker.checkpoint.tensors import Tensor
from stoker.weights.formats.scaled import POWERS, STORED_AS, Grid
from stoker.weights.formats.scheme import Headers, Part, Parts, StoredLayout, UnusableMatrix

FORMS = {"NVFP4": NVFP4, "MXFP4": MXFP4}


@dataclass(frozen=True)
class Fp4:
    """The `Scheme` of four-bit floats. NVFP4 has one more scale, for the whole matrix."""

    description: str  # a key of FORMS
    codes_name: str
    global_name: str = ""
    divides: bool = False  # the global scale is stored as its inverse
    codes_dtype: str = "uint8"
    scale_name: str = "weight_scale"

    def marks(self, headers: Headers) -> bool:
        codes = headers(self.codes_name)
        return codes is not None and codes.dtype == self.codes_dtype

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        form = FORMS[self.description]
        if inputs % form.group_size:
            raise UnusableMatrix(
                f"has {inputs} inputs, but {self.description} needs a multiple of "
                f"{form.group_size}: check the sizes in config.json"
            )
        found, scale_dtype = headers(self.scale_name), STORED_AS[form.scale_dtype]
        if found and (form.scale_dtype, found.dtype) == ("e8m0", POWERS):
            scale_dtype = POWERS
        parts = {
            self.codes_name: Part(self.codes_dtype, (outputs, inputs // 2)),
            self.scale_name: Part(scale_dtype, (outputs, form.num_groups(inputs))),
        }
        if name := self.global_name:
            parts[name] = Grid(0, 0, "float32").part(outputs, inputs, headers(name))

        def decode(parts: Parts, window: Window) -> Quantized:
            return Quantized(
                window.of(parts[self.codes_name].array, 2).view(np.uint8),
                Tensor(form.scale_dtype, parts[self.scale_name].array),
                super_scales=self._super_scales(parts[name], outputs) if name else None,
            )

        return StoredLayout(form, parts, decode, blanks=("weight_zero_point",))

    def _super_scales(self, stored: Tensor, outputs: int) -> Tensor:
        scale = stored.float32().item()
        if not math.isfinite(scale) or (self.divides and not scale):
            raise UnusableMatrix(f"has a {self.global_name} of {scale}: quantise the model again")
        factor = np.float32(1 / scale if self.divides else scale)
        return Tensor("float32", np.broadcast_to(factor, (outputs, 1)))

"""`bitsandbytes`: the flattened matrix in 4-bit codes, high nibble first, with a scale per block.

With double quantisation the scales are 8-bit codes too, which have scales of their own.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import GROUP_MULTIPLE, NF4, Quantization, Quantized, Window
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor
from stoker.weights.formats.scheme import (
    Format,
    Headers,
    Part,
    Parts,
    StoredLayout,
    UnusableMatrix,
    except_listed,
    float_dtype,
)
from stoker.weights.formats.settings import names, unsupported

FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
TABLES = {"nf4": NF4, "fp4": FP4}
BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)  # the usual one first
NESTED_BLOCK = 256
MAX_STATE_BYTES = 4096


def read(settings: Config, dtype: str) -> Format:
    if settings.flag("load_in_8bit"):
        raise unsupported(settings, "load_in_8bit", "the 4-bit formats of bitsandbytes")
    kind = settings.text("bnb_4bit_quant_type", "fp4")
    if kind not in TABLES:
        raise unsupported(settings, "bnb_4bit_quant_type", " and ".join(TABLES))
    scheme, spared = FourBit(kind), names(settings, "llm_int8_skip_modules")
    return Format(("bitsandbytes",), [scheme], except_listed(scheme, spared))


@dataclass(frozen=True)
class FourBit:
    """The `Scheme` of bitsandbytes' NF4 and FP4."""

    kind: str

    @property
    def description(self) -> str:
        return self.kind.upper()

    def marks(self, headers: Headers) -> bool:
        return bool(headers("weight.absmax") or headers("weight.quant_map"))

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        count, absmax = outputs * inputs, headers("weight.absmax")
        fitting = (size for size in BLOCK_SIZES if absmax and absmax.shape == (-(-count // size),))
        block = next(fitting, BLOCK_SIZES[0])
        group = math.gcd(block, inputs)  # a block may run on into the next row
        if group % GROUP_MULTIPLE:
            raise UnusableMatrix(
                f"has {inputs} inputs, but stored bitsandbytes needs a multiple of "
                f"{GROUP_MULTIPLE}: use the 16-bit checkpoint with --quantization bitsandbytes"
            )
        blocks, storage = -(-count // block), float_dtype(headers("weight"), "uint8")
        nested = absmax is not None and absmax.dtype == "uint8"
        state_name = f"weight.quant_state.bitsandbytes__{self.kind}"
        parts = {
            "weight": Part(storage, (count // 2 // FLOAT_BYTES.get(storage, 1), 1)),
            "weight.absmax": Part("uint8" if nested else "float32", (blocks,)),
            "weight.quant_map": Part("float32", (16,)),
            state_name: Part("uint8", None),
        }
        if nested:
            parts["weight.nested_absmax"] = Part("float32", (-(-blocks // NESTED_BLOCK),))
            parts["weight.nested_quant_map"] = Part("float32", (256,))

        def decode(parts: Parts, window: Window) -> Quantized:
            offset = _check_state(parts[state_name], [outputs, inputs], block)
            if not np.allclose(parts["weight.quant_map"].array, TABLES[self.kind], atol=1e-4):
                raise UnusableMatrix(f"has a quant_map that is not {self.kind}: quantise it again")
            scales = _unnested(parts, offset) if nested else parts["weight.absmax"].array
            scales = scales.repeat(block // group)[: count // group].reshape(outputs, -1)
            pairs = window.of(parts["weight"].array.reshape(outputs, -1).view(np.uint8), 2)
            return Quantized(pairs >> 4 | pairs << 4, Tensor("float32", scales))

        return StoredLayout(
            Quantization("4bit", group, "float32", TABLES[self.kind]), parts, decode
        )


def _check_state(stored: Tensor, shape: list[int], block: int) -> float:
    """Gives the offset of nested scales. The headers know only how many values a matrix has."""
    try:
        state = json.loads(stored.array.reshape(-1)[:MAX_STATE_BYTES].tobytes())
        found, offset = (state["shape"], state["blocksize"]), float(state.get("nested_offset", 0))
        nested_block = state.get("nested_blocksize", NESTED_BLOCK)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise UnusableMatrix("has a damaged quant_state: download the model again") from error
    if found != (shape, block):
        raise UnusableMatrix(
            f"has a quant_state for the shape and block size {found!r:.80} instead of "
            f"{shape, block}: check the sizes in config.json"
        )
    if nested_block != NESTED_BLOCK:
        raise UnusableMatrix(
            f"has a nested_blocksize of {nested_block!r:.80}, but stoker supports only "
            f"{NESTED_BLOCK}: quantise it again"
        )
    return offset


def _unnested(parts: Parts, offset: float) -> NDArray[np.float32]:
    values = parts["weight.nested_quant_map"].array[parts["weight.absmax"].array]
    scales = parts["weight.nested_absmax"].array.repeat(NESTED_BLOCK)[: len(values)]
    return np.asarray(values * scales + np.float32(offset))

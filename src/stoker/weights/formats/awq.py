"""`awq`: 4-bit weights stored as [in, out], with eight outputs shuffled into each word."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import UINT4, Quantization, Quantized, Window
from stoker.checkpoint.tensors import Tensor
from stoker.weights.formats.packing import nibbles, num_words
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
from stoker.weights.formats.settings import ByModule, group_size, names, unsupported

NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)
SWAPS = ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F))  # a side in nibbles, and its mask
CHUNK_INPUTS = 128  # few enough to stay in the cache, and a cache line of each output


def read(settings: Config, dtype: str) -> Format:
    if settings.values.get("backend") == "llm-awq":
        raise unsupported(settings, "backend", "AutoAWQ's packing")
    by_module = ByModule(settings, _scheme)
    usual = except_listed(by_module.usual, names(settings, "modules_to_not_convert"))
    return Format(("awq", "moe_wna16"), by_module.schemes, by_module.foreseeing(usual))


def _scheme(settings: Config) -> Awq:
    if settings.count("bits", 4) != 4:
        raise unsupported(settings, "bits", "4")
    for key in ("version", "format", "checkpoint_format"):
        if settings.text(key, "gemm").lower() != "gemm":
            raise unsupported(settings, key, "gemm")
    if not settings.flag("zero_point", True):
        raise unsupported(settings, "zero_point", "true")
    return Awq(group_size(settings, 128))


@dataclass(frozen=True)
class Awq:
    """The `Scheme` of AWQ's `qweight`, `qzeros` and `scales`."""

    group_size: int
    description = "AWQ"

    def marks(self, headers: Headers) -> bool:
        return bool(headers("qweight") or headers("qzeros"))

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        if outputs % 8 or inputs % 8:
            raise UnusableMatrix(
                f"has the shape {[outputs, inputs]}, which AWQ cannot pack: "
                "check the sizes in config.json"
            )
        scale_dtype = float_dtype(headers("scales"), "float16")
        form = Quantization("4bit", self.group_size, scale_dtype, UINT4, has_zeros=True)
        groups, words = form.num_groups(inputs), num_words(outputs, 4)
        parts = {
            "qweight": Part("int32", (inputs, words)),
            "qzeros": Part("int32", (groups, words)),
            "scales": Part(scale_dtype, (groups, outputs)),
        }
        return StoredLayout(form, parts, _decode)


def _decode(parts: Parts, window: Window) -> Quantized:
    scales = parts["scales"]
    shuffled = nibbles(parts["qzeros"].array).reshape(len(scales.array), -1, 8)
    zeros = shuffled[..., NIBBLE_OF_OUTPUT].reshape(scales.array.shape)
    outputs, words = window.outputs, parts["qweight"].array[window.columns()].view(np.uint32)
    if isinstance(outputs, range):
        codes = _codes(words[:, outputs.start // 8 : outputs[-1] // 8 + 1])
        codes = codes[outputs.start % 8 :: outputs.step][: len(outputs)]
    else:
        needed, place = np.unique(outputs // 8, return_inverse=True)
        codes = _codes(words.take(needed, axis=1))[8 * place + outputs % 8]
    return Quantized(codes, Tensor(scales.dtype, scales.array.T), zeros.T)


def _codes(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """The words of eight inputs are a square of nibbles, which three swaps transpose."""
    inputs, width = words.shape
    result = np.empty((width, 8, inputs // 8), np.uint32)
    for start in range(0, inputs, CHUNK_INPUTS):
        chunk = words[start : start + CHUNK_INPUTS].copy()
        for side, mask in SWAPS:
            upper, lower = chunk.reshape(-1, 2, side * width).swapaxes(0, 1)
            difference = (upper >> 4 * side ^ lower) & mask
            lower ^= difference
            upper ^= difference << 4 * side
        by_output = chunk.reshape(-1, 8, width)[:, NIBBLE_OF_OUTPUT]
        result[..., start // 8 : (start + CHUNK_INPUTS) // 8] = by_output.T
    return result.reshape(8 * width, -1).view(np.uint8)

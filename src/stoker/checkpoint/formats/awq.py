"""`awq`: 4-bit weights stored as [in, out], with eight outputs shuffled into each word."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.formats.packing import nibbles, num_words
from stoker.checkpoint.formats.scheme import (
    Format,
    Headers,
    Layout,
    Part,
    Parts,
    UnusableMatrix,
    except_listed,
    float_dtype,
)
from stoker.checkpoint.formats.settings import group_size, names, unsupported
from stoker.checkpoint.quantized import UINT4, Quantization, Quantized
from stoker.checkpoint.tensors import Tensor, transposed

OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
LOW_NIBBLES = np.uint32(0x0F0F0F0F)


def read(settings: Config, dtype: str) -> Format:
    if settings.count("bits", 4) != 4:
        raise unsupported(settings, "bits", "4")
    for key in ("version", "format"):
        if settings.text(key, "gemm").lower() != "gemm":
            raise unsupported(settings, key, "gemm")
    if not settings.flag("zero_point", True):
        raise unsupported(settings, "zero_point", "true")
    scheme, spared = Awq(group_size(settings, 128)), names(settings, "modules_to_not_convert")
    return Format(("awq",), [scheme], except_listed(scheme, spared))


@dataclass(frozen=True)
class Awq:
    group_size: int
    description = "AWQ"

    def marks(self, headers: Headers) -> bool:
        return bool(headers("qweight") or headers("qzeros"))

    def layout(self, outputs: int, inputs: int, headers: Headers) -> Layout:
        if outputs % 8 or inputs % 2:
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
        return Layout(form, parts, _decode)


def _decode(parts: Parts) -> Quantized:
    scales = parts["scales"]
    shuffled = nibbles(parts["qzeros"].array).reshape(len(scales.array), -1, 8)
    zeros = shuffled[..., np.argsort(OUTPUT_OF_NIBBLE)].reshape(scales.array.shape)
    codes = _codes(parts["qweight"].array.view(np.uint32))
    return Quantized(codes, Tensor(scales.dtype, scales.array.T), zeros.T)


def _codes(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """Pairs up neighbouring inputs a word at a time, so that no nibble is handled alone."""
    even, odd = words[0::2], words[1::2]
    codes = np.empty((words.shape[1], 8, len(even)), np.uint8)
    for high in (0, 1):
        pairs = (even >> 4 * high) & LOW_NIBBLES | ((odd >> 4 * high) & LOW_NIBBLES) << 4
        by_byte = transposed(pairs).view(np.uint8)
        for byte in range(4):
            codes[:, OUTPUT_OF_NIBBLE[2 * byte + high]] = by_byte[:, byte::4]
    return codes.reshape(-1, len(even))

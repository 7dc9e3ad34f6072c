"""An array as the bytes of one of vLLM's `embed_dtype`s. numpy lacks most of those types."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from stoker.llm.pooling.batch import Vector

EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "little", "big"]

_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}


class _Float(NamedTuple):
    bits: int
    fraction_bits: int
    largest: int  # the code of the largest finite value


_NARROW = {
    "float16": _Float(16, 10, 0x7BFF),
    "bfloat16": _Float(16, 7, 0x7F7F),
    "fp8_e4m3": _Float(8, 3, 0x7E),
    "fp8_e5m2": _Float(8, 2, 0x7B),
}


def as_bytes(array: Vector, dtype: EmbedDtype, endianness: Endianness) -> bytes:
    """Rounds to the nearest value, and a tie to the even one. What is too large saturates."""
    order = _BYTE_ORDERS[endianness]
    if dtype == "float32":
        return array.astype(f"{order}f4").tobytes()
    bits, fraction_bits, largest = _NARROW[dtype]
    lowest = 2 - 2 ** (bits - fraction_bits - 2)  # the exponent of the smallest normal value
    sizes = np.abs(array, dtype=np.float64)
    exponents = np.frexp(np.maximum(sizes, 2.0**lowest))[1] - 1
    # The leading one of a normal value, and a carry from rounding, add to the exponent's field.
    steps = np.rint(np.ldexp(sizes, fraction_bits - exponents))
    codes = np.minimum((exponents - lowest) * 2**fraction_bits + steps, largest)
    signed: Vector = codes + np.signbit(array) * 2 ** (bits - 1)
    return signed.astype(f"{order}u{bits // 8}").tobytes()

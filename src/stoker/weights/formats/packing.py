"""Codes that are packed into words, lowest bits first."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized import Quantization

REORDER_ROWS = 64  # at a time, to stay in the cache


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def nibbles(words: NDArray[Any]) -> NDArray[np.uint8]:
    """Each row of words as a row of 4-bit numbers."""
    pairs = words.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1)


def codes_of(words: NDArray[Any], form: Quantization, inputs: int) -> NDArray[np.uint8]:
    """A matrix's codes, in the order that `Quantized` has them.

    From a row of words for each output. Eight-bit codes are packed with 128 added.
    """
    codes = words.view(np.uint8)[:, : form.row_bytes(inputs)]
    return codes if form.codes == "4bit" else codes ^ np.uint8(128)


def reordered(codes: NDArray[np.uint8], form: Quantization, order: NDArray[Any]) -> NDArray[Any]:
    """The codes with each row's inputs in this order."""
    if form.codes != "4bit":
        return codes.take(order, axis=1)
    pairs = np.append(order, order[: len(order) % 2]).reshape(-1, 2)
    (low, high), (low_shift, high_shift) = pairs.T // 2, (pairs.T % 2 * 4).astype(np.uint8, "C")
    result = np.empty_like(codes, order="C")
    for start in range(0, len(codes), REORDER_ROWS):
        rows = codes[start : start + REORDER_ROWS]
        first, second = rows.take(low, axis=1) >> low_shift, rows.take(high, axis=1) >> high_shift
        result[start : start + REORDER_ROWS] = first & 15 | second << 4
    return result


def group_order(groups: NDArray[Any], form: Quantization) -> NDArray[np.int32] | None:
    """The inputs sorted by their groups, or None if the groups are not of the form's size."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    even = np.arange(len(groups)) // (form.group_size or len(groups))
    return order if np.array_equal(groups[order], even) else None

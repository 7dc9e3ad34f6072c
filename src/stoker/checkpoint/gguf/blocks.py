"""Decodes the blocks of ggml's quantised types into the forms that kernels take, without loss.

A decoder gets blocks as the rows of a byte array, and returns the bytes of each `Quantized` array.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.gguf.types import BY_NAME
from stoker.checkpoint.quantized import (
    INT4,
    INT5,
    INT6,
    MXFP4,
    NVFP4,
    UINT4,
    UINT5,
    Quantization,
    Quantized,
)
from stoker.checkpoint.tensors import Tensor

CHUNK = 1 << 20  # weights at a time: few enough for the cache, and enough to hide numpy's calls
STORAGE = {"e8m0": "uint8", "e4m3": "uint8"}  # of the scales that numpy has no type for
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Bytes = NDArray[Any]  # of uint8, which numpy's annotations lose in arithmetic with numbers


class Arrays(NamedTuple):
    """The bytes of the arrays that some blocks give, in order and in any shape."""

    codes: Bytes
    scales: Bytes | None = None
    super_scales: Bytes | None = None
    offsets: Bytes | None = None
    super_offsets: Bytes | None = None
    high: Bytes | None = None


def decoded(tensor: Tensor, scales: NDArray[np.float32] | None = None) -> Quantized:
    """Rows of blocks in their type's form. NVFP4 and F8_E4M3 take a column of `scales`."""
    kind, (form, decode) = BY_NAME[tensor.dtype], DECODERS[tensor.dtype]
    num_rows, row_bytes = tensor.array.shape
    step = max(CHUNK * kind.block_bytes // (row_bytes * kind.block_size), 1)
    arrays: dict[str, Bytes] = {}
    for start in range(0, num_rows, step):
        rows = np.ascontiguousarray(tensor.array[start : start + step])
        for name, part in decode(rows.reshape(-1, kind.block_bytes))._asdict().items():
            if part is not None:
                if not start:
                    arrays[name] = np.empty((num_rows, part.size // len(rows)), np.uint8)
                arrays[name][start : start + step] = part.reshape(len(rows), -1)

    def factors(name: str, dtype: str) -> Tensor:
        if name in arrays:
            return Tensor(dtype, arrays[name].view(STORAGE.get(dtype, dtype)))
        return Tensor(dtype, np.ones((num_rows, 1), np.float32) if scales is None else scales)

    dtypes = form.factor_dtypes.items()
    named: dict[str, Any] = {name: factors(name, dtype) for name, dtype in dtypes}
    return Quantized(arrays["codes"], high=arrays.get("high"), **named)


# Moving bits. numpy is slow over short rows, so a run of bytes is always copied as one element.


def _split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """The members of a block, of these many bytes. Each is a contiguous [blocks, size]."""
    members = blocks.view([(f"m{place}", f"V{size}") for place, size in enumerate(sizes)])
    return [members[name].copy().view(np.uint8) for name in members.dtype.names or ()]


def _interleaved(parts: list[Bytes], run: int) -> Bytes:
    """A run of bytes from each part in turn, with as many rows as the parts have."""
    result = np.empty((parts[0].size // run, len(parts)), f"V{run}")
    for place, part in enumerate(parts):
        result[:, place] = part.reshape(-1).view(f"V{run}")
    return result.view(np.uint8).reshape(len(parts[0]), -1)


def _planes(data: Bytes, bits: int) -> list[Bytes]:
    """The lowest `bits` of each byte, then the next, and so on."""
    return [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]


def _fields(data: Bytes, bits: int, run: int = 1) -> Bytes:
    """A byte for each number of `bits`. Each `run` of bytes holds so many numbers in each plane."""
    return _interleaved(_planes(data, bits), run)


def _packed(numbers: Bytes, bits: int = 4) -> Bytes:
    """Neighbours in one byte, lowest first. A product gathers them in the top byte of a word."""
    count = 8 // bits
    word, top = np.dtype(f"u{count}").type, 8 * (count - 1)
    factor = sum(1 << (top - (8 - bits) * place) for place in range(count))
    words: NDArray[Any] = numbers.view(word) * word(factor)
    words >>= word(top)
    return words.astype(np.uint8)


def _repacked(data: Bytes, bits: int, run: int) -> Bytes:
    """`_packed(_fields(data, bits, run), bits)`, with fewer bytes to move."""
    return _interleaved([_packed(plane, bits) for plane in _planes(data, bits)], run * bits // 8)


# Blocks of one scale.


def _q8_0(blocks: Bytes) -> Arrays:
    scale, codes = _split(blocks, 2, 32)
    return Arrays(codes, scale)


def _q4_0(blocks: Bytes, scale_bytes: int = 2) -> Arrays:
    scale, codes = _split(blocks, scale_bytes, 16)
    return Arrays(_repacked(codes, 4, 16), scale)


def _q4_1(blocks: Bytes) -> Arrays:
    scale, least, codes = _split(blocks, 2, 2, 16)
    return Arrays(_repacked(codes, 4, 16), scale, offsets=_negated(least))


def _q5_0(blocks: Bytes) -> Arrays:
    scale, high, low = _split(blocks, 2, 4, 16)
    return Arrays(_repacked(low, 4, 16), scale, high=high)


def _q5_1(blocks: Bytes) -> Arrays:
    scale, least, high, low = _split(blocks, 2, 2, 4, 16)
    return Arrays(_repacked(low, 4, 16), scale, offsets=_negated(least), high=high)


def _negated(halves: Bytes) -> Bytes:
    return (halves.view(np.uint16) ^ np.uint16(0x8000)).view(np.uint8)


def _nvfp4(blocks: Bytes) -> Arrays:
    scales, codes = _split(blocks, 4, 32)
    scales &= 127  # ggml ignores the sign, and takes NaN as 0
    scales[scales == 127] = 0
    return Arrays(_repacked(codes, 4, 8), scales)


def _q1_0(blocks: Bytes) -> Arrays:
    scale, signs = _split(blocks, 2, 16)
    return Arrays(_packed(np.unpackbits(signs, bitorder="little") * 2 + 7), scale)


def _q2_0(blocks: Bytes) -> Arrays:
    scale, codes = _split(blocks, 2, 16)
    return Arrays(_packed(_fields(codes, 2) + 7), scale)


def _tq1_0(blocks: Bytes) -> Arrays:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    *runs, scale = _split(blocks, 32, 16, 4, 2)
    rests = [run * 3**at for run, n in zip(runs, (5, 5, 4), strict=True) for at in range(n)]
    digits = np.hstack(rests).astype(np.uint16) * 3 >> 8
    return Arrays(_packed(digits.astype(np.uint8) + 7), scale)


def _tq2_0(blocks: Bytes) -> Arrays:
    codes, scale = _split(blocks, 64, 2)
    return Arrays(_packed(_fields(codes, 2, 32) + 7), scale)


# Superblocks of 256. Bytes wrap around, so `scales - 32` has the bits of an int8.


def _q2_k(blocks: Bytes) -> Arrays:
    factors, codes, super_scale, super_offset = _split(blocks, 16, 64, 2, 2)
    scales, offsets = _planes(factors, 4)
    return Arrays(_packed(_fields(codes, 2, 32)), scales, super_scale, offsets, super_offset)


def _q3_k(blocks: Bytes) -> Arrays:
    high, low, low_scales, high_scales, super_scale = _split(blocks, 32, 64, 8, 4, 2)
    codes = _fields(low, 2, 32) + _fields(high, 1, 32) * 4 + 4
    scales = _fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4
    return Arrays(_packed(codes), scales - 32, super_scale)


def _q4_k(blocks: Bytes) -> Arrays:
    super_scale, super_offset, *factors, codes = _split(blocks, 2, 2, 4, 4, 4, 128)
    scales, offsets = _six_bit_factors(*factors)
    return Arrays(_repacked(codes, 4, 32), scales, super_scale, offsets, super_offset)


def _q5_k(blocks: Bytes) -> Arrays:
    super_scale, super_offset, *factors, high, low = _split(blocks, 2, 2, 4, 4, 4, 32, 128)
    scales, offsets = _six_bit_factors(*factors)
    low, high = _repacked(low, 4, 32), _repacked(high, 1, 32)
    return Arrays(low, scales, super_scale, offsets, super_offset, high)


def _six_bit_factors(scales: Bytes, offsets: Bytes, rest: Bytes) -> list[Bytes]:
    """Four groups have a byte each. Its top bits and a nibble of `rest` serve the other four."""
    pairs = zip((scales, offsets), _planes(rest, 4), strict=True)
    return [_interleaved([first & 63, first >> 6 << 4 | low], 4) for first, low in pairs]


def _q6_k(blocks: Bytes) -> Arrays:
    low, high, scales, super_scale = _split(blocks, 128, 64, 16, 2)
    return Arrays(_repacked(low, 4, 64), scales, super_scale, high=_repacked(high, 2, 32))


def _iq4_xs(blocks: Bytes) -> Arrays:
    super_scale, high_scales, low_scales, codes = _split(blocks, 2, 2, 4, 128)
    scales = _fields(low_scales, 4) | _fields(high_scales, 2) << 4
    return Arrays(_repacked(codes, 4, 16), scales - 32, super_scale)


# Grids: an index stands for the sizes of four or eight weights. A code is the place of a size
# among its type's levels, plus 8 if it is negative. A stored scale s means 2s + 1.


def _iq2_xxs(blocks: Bytes) -> Arrays:
    super_scale, groups = _split(blocks, 2, 64)
    indices, words = _split(groups.reshape(-1, 8), 4, 4)
    return _with_words("IQ2_XXS", indices, words, super_scale)


def _iq3_xxs(blocks: Bytes) -> Arrays:
    super_scale, indices, words = _split(blocks, 2, 64, 32)
    return _with_words("IQ3_XXS", indices, words, super_scale)


def _with_words(grid: str, indices: Bytes, words: Bytes, super_scale: Bytes) -> Arrays:
    """A group's word of 32 bits has four times seven signs, and then its scale."""
    *signs, scales = ((words.view(np.uint32) >> at).astype(np.uint8) for at in range(0, 32, 7))
    codes = _signed(grid, indices, _with_parity(_interleaved(signs, 1)))
    return Arrays(codes, scales * 2 + 1, super_scale)


def _iq2_xs(blocks: Bytes) -> Arrays:
    super_scale, pairs, scales = _split(blocks, 2, 64, 8)
    words = pairs.view(np.uint16)
    codes = _signed("IQ2_XS", words & 511, _with_parity((words >> 9).astype(np.uint8)))
    return Arrays(codes, _fields(scales, 4) * 2 + 1, super_scale)


def _iq2_s(blocks: Bytes) -> Arrays:
    super_scale, low, signs, high, scales = _split(blocks, 2, 32, 32, 8, 8)
    codes = _signed("IQ2_S", _joined(low, _fields(high, 2)), signs)
    return Arrays(codes, _fields(scales, 4) * 2 + 1, super_scale)


def _iq3_s(blocks: Bytes) -> Arrays:
    super_scale, low, high, signs, scales = _split(blocks, 2, 64, 8, 32, 4)
    codes = _signed("IQ3_S", _joined(low, _fields(high, 1)), signs)
    return Arrays(codes, _fields(scales, 4) * 2 + 1, super_scale)


def _iq1_s(blocks: Bytes) -> Arrays:
    """In IQ1 the sign is that of an eighth, which is added to -1, 0 or 1."""
    super_scale, low, words = _split(blocks, 2, 32, 16)
    high, tops = _threes(words)
    codes = _signed("IQ1", _joined(low, high), (tops >> 3).repeat(4) * 255)
    return Arrays(codes, (tops & 7) * 2 + 1, super_scale)


def _iq1_m(blocks: Bytes) -> Arrays:
    low, pairs, words = _split(blocks, 32, 16, 8)
    high, (scales, tops) = _fields(pairs, 4), _threes(words)
    codes = _signed("IQ1", _joined(low, high & 7), (high >> 3) * 255)
    return Arrays(codes, scales * 2 + 1, _packed(tops))


def _threes(words: Bytes) -> tuple[Bytes, Bytes]:
    """Of each word of 16 bits: its four numbers of three bits, and its top nibble."""
    *threes, tops = ((words.view(np.uint16) >> at).astype(np.uint8) for at in range(0, 15, 3))
    return _interleaved(threes, 1) & 7, tops


def _joined(low: Bytes, high: Bytes) -> NDArray[Any]:
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _with_parity(signs: Bytes) -> Bytes:
    """The eighth sign makes the number of negative weights even."""
    parity = signs = signs & 127
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return signs | parity << 7


def _signed(grid: str, indices: NDArray[Any], signs: Bytes) -> Bytes:
    """The packed codes. Each byte of `signs` is for eight weights."""
    sizes = _grids()[grid].take(indices.reshape(-1)).view(np.uint8)
    return sizes | _sign_codes().take(signs.reshape(-1)).view(np.uint8)


@cache
def _sign_codes() -> NDArray[np.uint32]:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    return _packed(bits * 8).view(np.uint32)


@cache
def _grids() -> dict[str, NDArray[Any]]:
    """Each entry's packed codes, as one word. `grids.txt` describes its own layout."""
    grids = {}
    _, *records = Path(__file__).with_name("grids.txt").read_text("ascii").split("\n\n")
    for name, levels, size, *lines in map(str.split, records):
        bitmap = np.frombuffer(bytes.fromhex("".join(lines)), np.uint8)
        numbers = np.flatnonzero(np.unpackbits(bitmap))
        digits = numbers[:, None] // int(levels) ** np.arange(int(size)) % int(levels)
        grids[name] = _packed(digits.astype(np.uint8)).view(f"u{int(size) // 2}").reshape(-1)
    return grids


def _levels(unit: int, positive: tuple[int, ...], negative: tuple[int, ...] = ()) -> Quantization:
    """The form of a grid type, whose levels are these multiples of `1 / unit`."""
    halves = (positive, negative or tuple(-level for level in positive))
    table = tuple(level / unit for half in halves for level in (*half, *[0] * (8 - len(half))))
    return _k("4bit", 32, table=table)


class Decoder(NamedTuple):
    """The form that a type becomes, and how."""

    form: Quantization
    decode: Callable[[Bytes], Arrays]


_q = partial(Quantization, scale_dtype="float16")
_k = partial(Quantization, scale_dtype="int8", super_dtype="float16", superblock_size=256)
_IQ1, _IQ2 = _levels(8, (-7, 1, 9), (-9, -1, 7)), _levels(8, (8, 25, 43))

DECODERS = {
    "Q8_0": Decoder(_q("int8", 32), _q8_0),
    "Q4_0": Decoder(_q("4bit", 32, table=INT4), _q4_0),
    "Q4_1": Decoder(_q("4bit", 32, table=UINT4, has_offsets=True), _q4_1),
    "Q5_0": Decoder(_q("5bit", 32, table=INT5), _q5_0),
    "Q5_1": Decoder(_q("5bit", 32, table=UINT5, has_offsets=True), _q5_1),
    "Q2_K": Decoder(_k("4bit", 16, table=UINT4, has_offsets=True), _q2_k),
    "Q3_K": Decoder(_k("4bit", 16, table=INT4), _q3_k),
    "Q4_K": Decoder(_k("4bit", 32, table=UINT4, has_offsets=True), _q4_k),
    "Q5_K": Decoder(_k("5bit", 32, table=UINT5, has_offsets=True), _q5_k),
    "Q6_K": Decoder(_k("6bit", 16, table=INT6), _q6_k),
    "IQ4_NL": Decoder(_q("4bit", 32, table=IQ4), _q4_0),
    "IQ4_XS": Decoder(_k("4bit", 32, table=IQ4), _iq4_xs),
    "IQ3_XXS": Decoder(_levels(4, (4, 12, 20, 28, 36, 44, 52, 62)), _iq3_xxs),
    "IQ3_S": Decoder(_levels(1, (1, 3, 5, 7, 9, 11, 13, 15)), _iq3_s),
    "IQ2_XXS": Decoder(_IQ2, _iq2_xxs),
    "IQ2_XS": Decoder(replace(_IQ2, group_size=16), _iq2_xs),
    "IQ2_S": Decoder(replace(_IQ2, group_size=16), _iq2_s),
    "IQ1_S": Decoder(_IQ1, _iq1_s),
    "IQ1_M": Decoder(replace(_IQ1, group_size=16), _iq1_m),
    "TQ1_0": Decoder(_q("4bit", 256, table=INT4), _tq1_0),
    "TQ2_0": Decoder(_q("4bit", 256, table=INT4), _tq2_0),
    "Q1_0": Decoder(_q("4bit", 128, table=INT4), _q1_0),
    "Q2_0": Decoder(_q("4bit", 64, table=INT4), _q2_0),
    "MXFP4": Decoder(MXFP4, partial(_q4_0, scale_bytes=1)),
    "NVFP4": Decoder(NVFP4, _nvfp4),
    "F8_E4M3": Decoder(Quantization("e4m3", 0), Arrays),
}

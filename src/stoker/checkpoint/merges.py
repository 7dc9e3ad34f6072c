"""The merges of a BPE whose file holds only its tokens, and an order among them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_BASE = 0x9E3779B97F4A7C15  # of a polynomial hash modulo 2**64; odd, so it has an inverse
_BUCKET_BITS = 20


def merges_of(tokens: list[str], order: np.ndarray) -> list[tuple[str, str]]:
    """Every way to cut a token into two others, for the tokens whose indices are in `order`.

    Gemma's tokens can be cut in 1.5 million places, so halves are looked up by their hashes.
    """
    lengths = np.fromiter(map(len, tokens), int)
    ends = np.cumsum(lengths)
    starts = ends - lengths
    hash_of = _hasher("".join(tokens))
    find = _finder(hash_of(starts, ends))

    order = order[lengths[order] > 1]
    counts = lengths[order] - 1
    wholes = np.repeat(order, counts)
    cuts = np.arange(len(wholes)) + np.repeat(ends[order] - np.cumsum(counts), counts)
    rights = find(hash_of(cuts, ends[wholes]))
    wholes, cuts, rights = (each[rights >= 0] for each in (wholes, cuts, rights))
    lefts = find(hash_of(starts[wholes], cuts))
    halves = (np.array(tokens, object)[each[lefts >= 0]] for each in (lefts, rights))
    return list(zip(*halves, strict=True))


def _hasher(text: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function from the starts and the ends of slices of a text to their hashes."""
    letters = np.frombuffer(f"\0{text}".encode("utf-32-le"), "<u4") + 1
    powers, inverses = (
        np.full(len(letters), pow(_BASE, x, 2**64), "u8").cumprod() for x in (1, -1)
    )
    sums = np.cumsum(letters * powers)
    return lambda starts, ends: (sums[ends] - sums[starts]) * inverses[starts]


def _finder(keys: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from hashes to their places in `keys`, or to -1."""
    order = np.argsort(keys)
    keys, shift = keys[order], 64 - _BUCKET_BITS
    firsts = np.searchsorted(keys, np.arange(2**_BUCKET_BITS, dtype="u8") << shift)

    def find(hashes: np.ndarray) -> np.ndarray:
        places = firsts[(hashes >> shift).astype(int)].clip(max=len(keys) - 1)
        behind = np.flatnonzero(keys[places] < hashes)  # a binary search is slow, so it comes last
        places[behind] = np.searchsorted(keys[:-1], hashes[behind])
        return np.where(keys[places] == hashes, order[places], -1)

    return find

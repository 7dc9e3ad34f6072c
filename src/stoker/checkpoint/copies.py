"""Whether one matrix is a copy of another, as a tied head often is of the table of tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from stoker.checkpoint.base import WeightFiles
from stoker.checkpoint.tensors import Tensor
from stoker.checkpoint.weight_cache import SMALLEST_BYTES, cache_folder, identify

VERSION = 1
BLOCK_VALUES = 1 << 18  # at a time, to stay in the processor's cache


def is_copy(files: WeightFiles, name: str, original: str, *, remember: bool) -> bool:
    """Whether two float matrices of one shape are equal in every row.

    The result is remembered as the name of an empty file, and later starts read neither matrix.
    """
    ours, theirs = files.read(name), files.read(original)  # mapped, and not yet touched
    remember = remember and ours.array.nbytes >= SMALLEST_BYTES
    identity = VERSION, identify({files.tensors[each].path for each in (name, original)}), name
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    known = _recall(key) if remember else None
    is_same = all(map(_are_equal, _blocks(ours), _blocks(theirs))) if known is None else known
    files.release()
    if remember and known is None:
        with suppress(OSError):  # the packed weights' own warning says that nothing can be kept
            (path := _record(key, is_same)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    return is_same


def fingerprint(matrix: Tensor) -> bytes:
    """A fast hash of a matrix, equal in any float type. It finds changes, not forgery."""
    if row_sums := getattr(matrix.array, "row_sums", None):  # of a `GpuArray`
        return hashlib.sha256(row_sums().tobytes()).digest()
    digest = hashlib.sha256()
    for block in _blocks(matrix):
        if block.dtype == "bfloat16":
            sums = block.array.sum(axis=1, dtype=np.uint64) << np.uint64(16)
        else:
            sums = block.array.astype(np.float32, copy=False).view(np.uint32).sum(1, np.uint64)
        digest.update(sums.tobytes())
    return digest.digest()


def _record(key: str, is_same: bool) -> Path:
    return cache_folder().with_name("heads") / f"{key}.{'same' if is_same else 'different'}"


def _recall(key: str) -> bool | None:
    with suppress(OSError):
        return next((each for each in (True, False) if _record(key, each).exists()), None)
    return None


def _blocks(matrix: Tensor) -> Iterator[Tensor]:
    rows = max(1, BLOCK_VALUES // matrix.array.shape[1])
    for start in range(0, len(matrix.array), rows):
        yield Tensor(matrix.dtype, matrix.array[start : start + rows])


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.dtype != other.dtype:
        return np.array_equal(one.float32(), other.float32())
    return np.array_equal(one.array.view(np.uint16), other.array.view(np.uint16))

"""Named tensors, wherever they come from."""

from __future__ import annotations

import math
from mmap import mmap
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.records import Record

FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
TRANSPOSE_ROWS = 64  # at a time, so that the lines being read stay in the cache


class TensorInfo(Record):
    """A tensor's type and shape."""

    dtype: str  # as torch names it
    shape: tuple[int, ...]


class StoredTensor(TensorInfo):
    """A tensor's type and shape, and where its bytes lie in a file."""

    path: Path
    offset: int
    storage: str  # the numpy type that holds the bits

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape in items of `storage`."""
        return self.shape

    @property
    def num_bytes(self) -> int:
        return math.prod(self.array_shape) * np.dtype(self.storage).itemsize

    def within(self, content: bytes | mmap, offset: int) -> Tensor:
        """The values, as a view of `content`."""
        array = np.frombuffer(content, self.storage, math.prod(self.array_shape), offset)
        return Tensor(self.dtype, array.reshape(self.array_shape))


class Tensor(Record):
    """A tensor's values. numpy has no bfloat16, so `dtype` says what the bits of `array` mean."""

    dtype: str
    array: NDArray[Any]

    def float32(self) -> NDArray[np.float32]:
        if self.dtype == "bfloat16":
            return (self.array.astype(np.uint32) << 16).view(np.float32)
        return self.array.astype(np.float32)


class TensorSource(Protocol):
    """Anything that gives tensors by name."""

    def read(self, name: str) -> Tensor: ...

    def release(self) -> None:
        """Says that the tensors read so far have been used, and need not stay in memory."""


def transposed(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy of `array.T`, or of a `GpuArray`, a view."""
    if not isinstance(array, np.ndarray):
        return array.T
    result = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), TRANSPOSE_ROWS):
        result[:, start : start + TRANSPOSE_ROWS] = array[start : start + TRANSPOSE_ROWS].T
    return result

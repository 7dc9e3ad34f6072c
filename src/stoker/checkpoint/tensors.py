"""Named tensors, wherever they come from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # as torch names it
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """numpy has no bfloat16, so `dtype` says what the bits of `array` mean."""

    dtype: str
    array: NDArray[Any]

    def float32(self) -> NDArray[np.float32]:
        if self.dtype == "bfloat16":
            return (self.array.astype(np.uint32) << 16).view(np.float32)
        return self.array.astype(np.float32)


class TensorSource(Protocol):
    def read(self, name: str) -> Tensor: ...

    def release(self) -> None:
        """Says that the tensors read so far have been used, and need not stay in memory."""

"""The safetensors format: a JSON header after its length, then the tensors' bytes.

The format's own library cannot give bfloat16 to numpy without a slow import and a copy.
"""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.errors import StartError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LFS_POINTER = b"version https://git-lfs"

# The header's name: ours, and the numpy type that holds the bits.
DTYPES = {
    "BF16": ("bfloat16", "<u2"),
    "F16": ("float16", "<f2"),
    "F32": ("float32", "<f4"),
    "F64": ("float64", "<f8"),
    "F8_E4M3": ("float8_e4m3fn", "u1"),
    "F8_E5M2": ("float8_e5m2", "u1"),
    "BOOL": ("bool", "?"),
    "U8": ("uint8", "u1"),
    "I8": ("int8", "i1"),
    "I16": ("int16", "<i2"),
    "I32": ("int32", "<i4"),
    "I64": ("int64", "<i8"),
}


@dataclass(frozen=True)
class StoredTensor(TensorInfo):
    path: Path
    offset: int
    storage: str


class Safetensors:
    """The tensors of one or more files. Only the headers are read until a tensor is asked for."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._maps: dict[Path, mmap.mmap] = {}
        for path in paths:
            header = read_header(path)
            for name in header.keys() & self.tensors.keys():
                raise StartError(
                    f"The tensor {name!r} is in both {self.tensors[name].path} and {path.name}: "
                    "remove the file that does not belong to this model."
                )
            self.tensors |= header

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        if stored.path not in self._maps:
            with stored.path.open("rb") as file:
                self._maps[stored.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        size = math.prod(stored.shape)
        array = np.frombuffer(self._maps[stored.path], stored.storage, size, stored.offset)
        return Tensor(stored.dtype, array.reshape(stored.shape))

    def release(self) -> None:
        self._maps.clear()  # a file is unmapped once its last array is gone


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                raise StartError(
                    f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` there."
                )
            length = int.from_bytes(start[:8], "little")
            if length > min(MAX_HEADER_BYTES, size - 8):
                raise ValueError("its header does not fit in it")
            file.seek(8)
            header = json.loads(file.read(length))
        entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
        tensors = {name: _parse(path, name, entry, 8 + length) for name, entry in entries.items()}
    except StartError:
        raise
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StartError(
            f"{path} is not a valid safetensors file ({error}): download it again."
        ) from error
    expected = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if size < expected:
        raise StartError(
            f"{path} is cut short, at {size:,} of {expected:,} bytes: download it again."
        )
    return tensors


def _parse(path: Path, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
    """Kernels read as many bytes as the shape says, so nothing here is taken on trust."""
    if entry["dtype"] not in DTYPES:
        raise StartError(f"{path} stores {name!r} as {entry['dtype']!r}, which is not supported.")
    dtype, storage = DTYPES[entry["dtype"]]
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError(f"the shape or place of {name!r} is not made of whole numbers")
    if end - begin != math.prod(shape) * np.dtype(storage).itemsize:
        raise ValueError(f"the size of {name!r} does not match its shape")
    return StoredTensor(dtype, shape, path, data_start + begin, storage)

"""The safetensors format: a JSON header after its length, then the tensors' bytes.

The format's own library cannot give bfloat16 to numpy without a slow import and a copy.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.checkpoint.reading import refuse_lfs_pointer, unreadable
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.errors import StartError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
USUAL_HEADER_BYTES = 128 << 10  # few are longer, so most take one request

# The header's name: ours, and the numpy type that holds the bits.
DTYPES = {
    "BF16": ("bfloat16", "<u2"),
    "F16": ("float16", "<f2"),
    "F32": ("float32", "<f4"),
    "F64": ("float64", "<f8"),
    "F8_E4M3": ("float8_e4m3fn", "u1"),
    "F8_E5M2": ("float8_e5m2", "u1"),
    "F8_E8M0": ("float8_e8m0fnu", "u1"),
    "BOOL": ("bool", "?"),
    "U8": ("uint8", "u1"),
    "U16": ("uint16", "<u2"),
    "U32": ("uint32", "<u4"),
    "U64": ("uint64", "<u8"),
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

    def __init__(self, headers: Iterable[Header]) -> None:
        self.tensors, problems = merge_headers(headers)
        if problems:
            raise StartError(*problems)
        self.paths = {tensor.path for tensor in self.tensors.values()}
        self._maps: dict[Path, mmap.mmap] = {}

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


class Header(NamedTuple):
    path: Path
    tensors: dict[str, StoredTensor]  # empty if the header itself is damaged
    problem: str | None = None


class Origin(Protocol):
    """Where a file is."""

    name: str  # for the user
    fix: str  # for damage

    def peek(self, count: int) -> tuple[bytes, int]:
        """Up to `count` bytes from the start, and the file's length."""


class _OnDisk:
    fix = "download it again"

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def peek(self, count: int) -> tuple[bytes, int]:
        try:
            with self._path.open("rb") as file:
                start, size = file.read(count), os.fstat(file.fileno()).st_size
        except OSError as error:
            if os.path.lexists(self._path):
                raise unreadable(self._path, error) from None
            raise StartError(f"{self.name} is missing: {self.fix}.") from None
        refuse_lfs_pointer(self._path, start)
        return start, size


def read_header(path: Path, origin: Origin | None = None) -> Header:
    """`origin` is for a file that is not at `path` yet."""
    origin = origin or _OnDisk(path)
    try:
        start, size = origin.peek(USUAL_HEADER_BYTES)
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(MAX_HEADER_BYTES, size):
            raise ValueError("its header does not fit in it")
        if data_start > len(start):
            start, _ = origin.peek(data_start)
        entries = json.loads(start[8:data_start])
        entries.pop("__metadata__", None)
        tensors = {name: _parse(path, name, entry, data_start) for name, entry in entries.items()}
    except StartError as error:
        return Header(path, {}, str(error))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"{origin.name} is not a valid safetensors file ({error}): {origin.fix}."
        return Header(path, {}, problem)
    expected = data_start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if size == expected:
        return Header(path, tensors)
    fault = f"is cut short, at {size:,} of {expected:,} bytes"
    if size > expected:
        fault = f"is too long, at {size:,} bytes where its header says {expected:,}"
    return Header(path, tensors, f"{origin.name} {fault}: {origin.fix}.")


def merge_headers(headers: Iterable[Header]) -> tuple[dict[str, StoredTensor], list[str]]:
    """All the tensors, and a sentence for each kind of fault, however many files have it."""
    tensors: dict[str, StoredTensor] = {}
    alike: dict[str, tuple[str, list[str]]] = {}
    for path, found, problem in headers:
        if not problem and (twice := found.keys() & tensors.keys()):
            name = min(twice)
            problem = (
                f"The tensor {name!r} is in both {tensors[name].path} and {path.name}: "
                "remove the file that does not belong to this model."
            )
        if problem:
            kind = re.sub(r"[\d,]", "", problem.replace(path.name, ""))
            alike.setdefault(kind, (problem, []))[1].append(path.name)
        tensors |= found
    return tensors, [first + _likewise(names[1:]) for first, names in alike.values()]


def _likewise(names: list[str]) -> str:
    more = f" and {len(names) - 2} more" if names[2:] else ""
    return f" The same goes for {', '.join(names[:2])}{more}." if names else ""


def _parse(path: Path, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
    """Kernels read as many bytes as the shape says, so nothing here is taken on trust."""
    if entry["dtype"] not in DTYPES:
        raise StartError(
            f"{path.name} stores {name!r} as {entry['dtype']!r}, which is not supported: "
            "use a checkpoint in another format."
        )
    dtype, storage = DTYPES[entry["dtype"]]
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError(f"the shape or place of {name!r} is not made of whole numbers")
    if end - begin != math.prod(shape) * np.dtype(storage).itemsize:
        raise ValueError(f"the size of {name!r} does not match its shape")
    return StoredTensor(dtype, shape, path, data_start + begin, storage)

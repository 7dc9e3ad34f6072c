"""The safetensors format: a JSON header after its length, then the tensors' bytes.

The format's own library cannot give bfloat16 to numpy without a slow import and a copy.
"""

from __future__ import annotations

import errno
import json
import math
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.checkpoint.mapped import Stamp, map_for_reading
from stoker.checkpoint.reading import open_regular, refuse_lfs_pointer, unreadable
from stoker.checkpoint.tensors import StoredTensor, Tensor
from stoker.errors import StartError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
USUAL_HEADER_BYTES = 128 << 10  # few are longer, so most take one request
MAX_AXES = 32  # as in numpy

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


class Header(NamedTuple):
    """The tensors that one file declares, or the problem with it."""

    path: Path
    tensors: dict[str, StoredTensor]  # empty if the header itself is damaged
    problem: str | None = None
    length: int = 0  # of the header, in bytes
    stamp: Stamp | None = None  # of a file on disk, from just before its header was read

    def check_unchanged(self) -> None:
        try:
            if Stamp.of(self.path) == self.stamp:
                return
        except OSError as error:
            raise unreadable(self.path, error) from None
        raise self.changed()

    def changed(self) -> StartError:
        return StartError(f"{self.path} changed while it was read: try again once it is written.")


class Safetensors:
    """The tensors of one or more files. Only the headers are read until a tensor is asked for.

    What was read can be trusted once `release` has returned.
    """

    def __init__(self, headers: Iterable[Header]) -> None:
        self._headers = {header.path: header for header in headers}
        self.tensors, problems = merge_headers(self._headers.values())
        if problems:
            raise StartError(*problems)
        self.paths = {tensor.path for tensor in self.tensors.values()}
        self._maps: dict[Path, mmap.mmap] = {}

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        if stored.path not in self._maps:
            self._maps[stored.path] = _map(self._headers[stored.path])
        size = math.prod(stored.shape)
        array = np.frombuffer(self._maps[stored.path], stored.storage, size, stored.offset)
        return Tensor(stored.dtype, array.reshape(stored.shape))

    def release(self) -> None:
        used, self._maps = list(self._maps), {}  # a file is unmapped once its last array is gone
        for path in used:
            self._headers[path].check_unchanged()


def _map(header: Header) -> mmap.mmap:
    try:
        with open_regular(header.path) as file:
            if (stamp := Stamp.of(file.fileno())) != header.stamp:
                raise header.changed()
            return map_for_reading(file, stamp.size, header.path, mmap.MAP_SHARED)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise StartError(
                f"There is no address space left to map {header.path} beside the packed weights: "
                "raise `ulimit -v`."
            ) from None
        raise unreadable(header.path, error) from None
    except ValueError:  # it has just become shorter
        raise header.changed() from None


class HeaderSource(Protocol):
    """Where the start of a file comes from: the disk, the hub or a request's body."""

    name: str  # for the user
    fix: str  # for damage

    def peek(self, count: int) -> tuple[bytes, int]:
        """Up to `count` bytes from the start, and the file's length."""


class _OnDisk:
    """The `HeaderSource` of a local file."""

    fix = "download it again"

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self.stamp: Stamp | None = None

    def peek(self, count: int) -> tuple[bytes, int]:
        try:
            with open_regular(self._path) as file:
                self.stamp = self.stamp or Stamp.of(file.fileno())
                start, size = file.read(count), self.stamp.size
        except OSError as error:
            if os.path.lexists(self._path):
                raise unreadable(self._path, error) from None
            raise StartError(f"{self.name} is missing: {self.fix}.") from None
        refuse_lfs_pointer(self._path, start)
        return start, size


def read_header(path: Path, source: HeaderSource | None = None) -> Header:
    """Reads and checks a header. `source` is for a file that is not at `path` yet."""
    source, length = source or _OnDisk(path), 0
    try:
        start, size = source.peek(USUAL_HEADER_BYTES)
        data_start = 8 + int.from_bytes(start[:8], "little")
        if data_start > min(MAX_HEADER_BYTES, size):
            raise ValueError("its header does not fit in it")
        if (length := data_start) > len(start):
            start, _ = source.peek(data_start)
        entries = json.loads(start[8:data_start].decode())
        if not isinstance(entries, dict):
            raise ValueError("its header is not a JSON object")
        entries.pop("__metadata__", None)
        tensors = {name: _parse(path, name, entry, data_start) for name, entry in entries.items()}
        expected = data_start + _data_bytes(entries)
    except StartError as error:
        return Header(path, {}, str(error), length)
    except (ValueError, RecursionError) as error:
        problem = f"{source.name} is not a valid safetensors file ({error}): {source.fix}."
        return Header(path, {}, problem, length)
    if size == expected:
        stamp = source.stamp if isinstance(source, _OnDisk) else None
        return Header(path, tensors, None, length, stamp)
    fault = f"is cut short, at {size:,} of {expected:,} bytes"
    if size > expected:
        fault = f"is too long, at {size:,} bytes where its header says {expected:,}"
    return Header(path, tensors, f"{source.name} {fault}: {source.fix}.", length)


def merge_headers(headers: Iterable[Header]) -> tuple[dict[str, StoredTensor], list[str]]:
    """All the tensors, and a sentence for each kind of fault, however many files have it."""
    tensors: dict[str, StoredTensor] = {}
    alike: dict[str, tuple[str, list[str]]] = {}
    for path, found, problem, *_ in headers:
        if not problem and (twice := found.keys() & tensors.keys()):
            name = min(twice)
            problem = (
                f"The tensor {name!r:.200} is in both {tensors[name].path} and {path.name}: "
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


def _parse(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    """Checks one entry of a header. Kernels read as many bytes as its shape says."""
    try:
        kind, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (TypeError, KeyError, ValueError):
        raise ValueError(f"{name!r:.200} lacks its dtype, shape or data_offsets") from None
    if not isinstance(kind, str) or kind not in DTYPES:
        raise StartError(
            f"{path.name} stores {name!r:.200} as {kind!r:.40}, which is not supported: "
            "use a checkpoint in another format."
        )
    dtype, storage = DTYPES[kind]
    if not isinstance(shape, list) or not all(
        type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
    ):
        raise ValueError(f"the shape or place of {name!r:.200} is not made of whole numbers")
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) >= 2**60:  # even if it is empty
        raise ValueError(f"the shape of {name!r:.200} is too large")
    if end - begin != math.prod(shape) * np.dtype(storage).itemsize:
        raise ValueError(f"the size of {name!r:.200} does not match its shape")
    return StoredTensor(dtype, tuple(shape), path, data_start + begin, storage)


def _data_bytes(entries: dict[str, Any]) -> int:
    """The length of the data, each byte of which must belong to exactly one tensor."""
    total = 0
    for (begin, end), name in sorted(
        (each["data_offsets"], name) for name, each in entries.items()
    ):
        if begin != total:
            raise ValueError(f"there is a gap or an overlap before {name!r:.200}")
        total = end
    return total

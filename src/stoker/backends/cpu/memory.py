"""Address space that becomes memory only where it is written."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.checkpoint.weight_cache import NO_RESERVE, CacheFile
from stoker.errors import EngineError, StartError
from stoker.machine import describe_bytes

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
FIXED, POPULATE_WRITE = 0x10, 23  # which `mmap` does not name
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Region:
    """Bytes that are given back to the system when the last reference goes."""

    def __init__(self, contents: NDArray[np.uint8]) -> None:
        self.bytes = self._owner = contents
        self.address: int = contents.ctypes.data
        self.file: CacheFile | None = None  # which at least some of the bytes come from
        self._is_cache_file = False

    @staticmethod
    def of(mapping: mmap.mmap) -> Region:
        return Region(np.frombuffer(mapping, np.uint8))

    @staticmethod
    def of_cache_file(file: CacheFile) -> Region:
        """The mapping is private and read-only, so no write can ever reach the file."""
        region = Region.of(file.mapping)
        region.file, region._is_cache_file = file, True
        return region

    @staticmethod
    def zeros(size: int) -> Region:
        try:
            mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | NO_RESERVE)
        except OSError as error:
            raise StartError(
                f"The system refused {describe_bytes(size)} of address space ({error.strerror}): "
                "check `ulimit -v`, or lower --kv-cache-memory-bytes."
            ) from error
        # Huge pages take a fraction of the faults to fill, and of the TLB to read.
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = Region.of(mapping)
        return Region(whole.bytes[-whole.address % HUGE_PAGE :][:size])

    def view(self, address: int, dtype: DTypeLike) -> NDArray[Any]:
        """From `address` to the end."""
        return self.bytes[address - self.address :].view(dtype)

    def clear(self) -> None:
        """Gives the memory back. Zeros take its place, at the same address."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE | FIXED
        if len(self.bytes):
            self._check(_libc().mmap(*self._extent, READ_WRITE, flags, -1, ctypes.c_int64(0)))
            if advice := getattr(mmap, "MADV_HUGEPAGE", None):
                _libc().madvise(*self._extent, advice)
            self._leave_file()
            self.file = None

    def release(self, begin: int, end: int) -> None:
        """Gives back the huge pages within these bytes, which nothing will read."""
        part = Region(self.bytes[round_up(begin, HUGE_PAGE) : end - end % HUGE_PAGE])
        _libc().madvise(*part._extent, mmap.MADV_DONTNEED)

    def populate(self, threads: int, extents: Iterable[range]) -> None:
        """Takes these bytes' memory now. Threads that write side by side would meet in faults."""
        pages = {
            page
            for extent in extents
            for page in range(extent.start // HUGE_PAGE, -(-extent.stop // HUGE_PAGE))
        }

        def take(share: NDArray[np.intp]) -> None:
            for run in np.split(share * HUGE_PAGE, np.flatnonzero(np.diff(share) > 1) + 1):
                part = Region(self.bytes[run[0] : run[-1] + HUGE_PAGE])
                _libc().madvise(*part._extent, POPULATE_WRITE)

        if sys.platform == "linux" and len(pages) > threads:
            with ThreadPoolExecutor(threads, "stoker-memory") as pool:
                list(pool.map(take, np.array_split(sorted(pages), threads)))

    def make_writable(self) -> None:
        """Each page of a cache file is then copied when it is first written."""
        if self._is_cache_file:
            self._check(_libc().mprotect(*self._extent, READ_WRITE))
            self._leave_file()

    def leave_to_file(self) -> None:
        """If a cache file has the same bytes, holds none of them until they are next read."""
        if self._is_cache_file:
            _libc().madvise(*self._extent, mmap.MADV_DONTNEED)

    @property
    def _extent(self) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(self.address), ctypes.c_size_t(len(self.bytes))

    def _leave_file(self) -> None:
        if self._is_cache_file:
            self._is_cache_file = False
            writable = (ctypes.c_uint8 * len(self.bytes)).from_address(self.address)
            self.bytes = np.ctypeslib.as_array(writable)

    def _check(self, result: int) -> None:
        if result == -1:
            raise EngineError(
                f"The system refused {describe_bytes(len(self.bytes))} of memory "
                f"({os.strerror(ctypes.get_errno())}): check `ulimit -v` and vm.overcommit_memory."
            )


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    return library


class Arena:
    """Deals out a region that starts at `address`. With a made-up address it only measures."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.size = 0

    def take(self, size: int) -> int:
        start = self.address + self.size
        self.size += round_up(size, CACHE_LINE)
        return start

"""Address space that becomes memory only where it is written."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.errors import StartError
from stoker.machine import describe_bytes

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it only from Python 3.13


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Region:
    """Bytes that are given back to the system when the last reference goes."""

    def __init__(self, contents: NDArray[np.uint8]) -> None:
        self.bytes = contents
        self.address: int = contents.ctypes.data

    @staticmethod
    def of(mapping: mmap.mmap) -> Region:
        return Region(np.frombuffer(mapping, np.uint8))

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


class Arena:
    """Deals out a region that starts at `address`. With a made-up address it only measures."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.size = 0

    def take(self, size: int) -> int:
        start = self.address + self.size
        self.size += round_up(size, CACHE_LINE)
        return start

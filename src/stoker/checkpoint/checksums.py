"""Checksums of mapped weights, which find damage but not forgery."""

from __future__ import annotations

import mmap
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from stoker.machine import usable_cores

SUM_BYTES = 16 << 10  # a whole one is a CRC of the sums of such blocks, which is as fast as memory
SMALLEST_GAP = 4 << 20  # that it skips: each takes the GIL, and the system reads ahead anyway
THREAD_BYTES = 1 << 30  # one thread sums this much while the rest of the start goes on
NUM_SAMPLES, SAMPLE_BYTES = 32, 64 << 10

Gaps = list[tuple[int, int]]  # where each begins and ends, in bytes


class Checksum(NamedTuple):
    """A checksum, with what it covers. As JSON, it is a list."""

    value: int
    gaps: Gaps | None  # it covers all but these; with None, only samples

    @staticmethod
    def of_whole(mapping: mmap.mmap, gaps: Gaps) -> Checksum:
        """Skips the gaps that nothing reads, so that they take no memory."""
        gaps = sorted((begin, end) for begin, end in gaps if end - begin >= SMALLEST_GAP)
        return Checksum(_sum_whole(mapping, gaps), gaps)

    @staticmethod
    def of_samples(mapping: mmap.mmap) -> Checksum:
        """For weights that exceed the memory, and would have to come from the disk."""
        return Checksum(_sum_samples(mapping), None)

    @property
    def is_sampled(self) -> bool:
        return self.gaps is None

    def matches(self, mapping: mmap.mmap) -> bool:
        found = _sum_samples(mapping) if self.gaps is None else _sum_whole(mapping, self.gaps)
        return found == self.value


def _sum_whole(mapping: mmap.mmap, gaps: Gaps) -> int:
    """Reads the weights once, as one token does, without the GIL."""
    whole = len(mapping) // SUM_BYTES * SUM_BYTES
    blocks = np.frombuffer(mapping, np.uint64, whole // 8).reshape(-1, SUM_BYTES // 8)
    edges = [edge for begin, end in gaps for edge in (begin // SUM_BYTES + 1, end // SUM_BYTES)]
    threads = min(1 + whole // THREAD_BYTES, usable_cores())
    runs = np.split(blocks, edges)[::2]
    parts = [part for run in runs for part in np.array_split(run, 1 + run.nbytes // THREAD_BYTES)]
    with ThreadPoolExecutor(threads, "stoker-checksum") as pool:
        sums = pool.map(lambda part: part.sum(axis=1).tobytes(), parts)
        return zlib.crc32(b"".join(sums) + mapping[whole:])


def _sum_samples(mapping: mmap.mmap) -> int:
    """Reads evenly spread pieces, the first and the last among them."""
    starts = np.linspace(0, max(0, len(mapping) - SAMPLE_BYTES), NUM_SAMPLES, dtype=np.int64)
    return zlib.crc32(b"".join(mapping[at : at + SAMPLE_BYTES] for at in starts))

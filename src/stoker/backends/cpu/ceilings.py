"""Measures what bounds any engine on this machine: memory bandwidth and multiplication rate."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.backends.cpu import abi
from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.library import ELEMENTS, ThreadPool, new_program
from stoker.backends.cpu.memory import Region

MIB = 1 << 20
READ_BYTES = 1024 * MIB  # several times the largest caches
MULTIPLY_ROUNDS = 10_000_000
SECONDS_EACH = 0.8


class Ceilings(NamedTuple):
    """The machine's memory bandwidth and rate of arithmetic."""

    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(
    isa: str, dtype: str, threads: int | None, pick: Callable[[list[float]], float] = min
) -> Ceilings:
    """Measures both with the threads and the instruction that a model of this dtype would use."""
    backend = CpuBackend(isa, dtype, threads)
    thread_pool = ThreadPool(backend.kernels, backend.threads)
    results, flops = (ctypes.c_float * backend.threads)(), ctypes.c_int64()
    region = Region.zeros(min(READ_BYTES, backend.memory().available // 2 // MIB * MIB))
    region.bytes[::1024] = 1  # until it is written, every page is the same page of zeros

    read = abi.ReadProbeOp(region.address, len(region.bytes), ctypes.addressof(results))
    multiply = abi.MultiplyProbeOp(
        ELEMENTS[dtype], MULTIPLY_ROUNDS, ctypes.addressof(results), ctypes.addressof(flops)
    )
    read_seconds, multiply_seconds = (
        pick(_times(thread_pool, read)),
        pick(_times(thread_pool, multiply)),
    )
    thread_pool.close()
    return Ceilings(read.bytes / read_seconds, flops.value * backend.threads / multiply_seconds)


def _times(thread_pool: ThreadPool, op: Any) -> list[float]:
    program = new_program([op])
    times: list[float] = []
    while sum(times) < SECONDS_EACH:
        began = time.perf_counter()
        thread_pool.run(program)
        times.append(time.perf_counter() - began)
    return times

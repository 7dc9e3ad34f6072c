"""Measures what bounds any engine on this machine: memory bandwidth and multiplication rate."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stoker.backends.cpu import abi
from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.library import ThreadPool, new_program
from stoker.backends.cpu.memory import Region
from stoker.backends.cpu.packing import write_constants
from stoker.backends.cpu.weights import CHUNK, PANEL, PackedWeights
from stoker.checkpoint.quantized import Quantization
from stoker.graph.ops import Weight

MIB = 1 << 20
READ_BYTES = 1024 * MIB  # several times the largest caches
MULTIPLY_ROUNDS = 10_000_000
SECONDS_EACH = 0.8


class Ceilings(NamedTuple):
    """The machine's memory bandwidth and rate of arithmetic."""

    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(
    isa: str,
    dtype: str,
    threads: int | None,
    flops: Mapping[Quantization | None, int],
    pick: Callable[[list[float]], float] = min,
) -> Ceilings:
    """Measures both with the threads and the instructions that a model would use.

    `flops` is its arithmetic by the form of the weights. The rate is that of all of it, were each
    part to run at the peak of its own product's instructions.
    """
    backend = CpuBackend(isa, dtype, threads)
    thread_pool = ThreadPool(backend.kernels, backend.threads)
    results = (ctypes.c_float * backend.threads)()
    region = Region.zeros(min(READ_BYTES, backend.memory().available // 2 // MIB * MIB))
    region.bytes[::1024] = 1  # until it is written, every page is the same page of zeros

    def peak(form: Quantization | None) -> float:
        like, count = Weight("probe", (PANEL, CHUNK)), ctypes.c_int64()
        weights = PackedWeights(region.address, dtype, {like: form} if form else {}, compress=False)
        matrix = weights.matrix([like]).matrix
        write_constants(weights, region)
        outputs = ctypes.addressof(results), ctypes.addressof(count)
        probe = abi.MultiplyProbeOp(matrix, dtype == "float32", MULTIPLY_ROUNDS, *outputs)
        seconds = pick(_times(thread_pool, probe))
        return count.value * backend.threads / seconds

    seconds = sum(amount / peak(form) for form, amount in flops.items())
    read = abi.ReadProbeOp(region.address, len(region.bytes), ctypes.addressof(results))
    bandwidth = read.bytes / pick(_times(thread_pool, read))  # last, since it drifts
    thread_pool.close()
    return Ceilings(bandwidth, sum(flops.values()) / seconds)


def _times(thread_pool: ThreadPool, op: Any) -> list[float]:
    program = new_program([op])
    times: list[float] = []
    while sum(times) < SECONDS_EACH:
        began = time.perf_counter()
        thread_pool.run(program)
        times.append(time.perf_counter() - began)
    return times

"""Measures what bounds any engine on a device: memory bandwidth and multiplication rate."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch

from stoker.backends.torch.hardware import open_hardware

READ_BYTES = 2 << 30  # many times the largest caches
SIDE = 8192  # of the matrices
ROUNDS = 10


def measure_ceilings(name: str, dtype: str) -> tuple[float, float]:
    """Bytes read, and floating-point operations, in a second."""

    def rate(amount: int, work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(3):  # the first also loads the kernel
            began = time.perf_counter()
            for _ in range(ROUNDS):
                result = work()
            result.flatten()[0].item()
            times.append(time.perf_counter() - began)
        return amount * ROUNDS / min(times)

    hardware = open_hardware(name)
    count, device = min(READ_BYTES, hardware.memory().available // 4) // 4, hardware.device
    with hardware.running():
        bandwidth = rate(4 * count, torch.ones(count, device=device).sum)
        matrix = torch.randn(SIDE, SIDE, dtype=getattr(torch, dtype), device=device)
        flops = rate(2 * SIDE**3, functools.partial(torch.mm, matrix, matrix.T))
        del matrix
    hardware.trim()
    return bandwidth, flops

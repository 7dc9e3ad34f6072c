"""What all launchers share.

Triton compiles a kernel again when an integer is 1 or a multiple of 16, or an address is aligned,
and was not before. That is wanted for widths and strides, where it allows wide loads. Whatever
changes from step to step is listed as `varying`, so a step of a new size compiles nothing.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETED:
    from stoker.backends.torch.triton.interpreter import mend

    mend()


class GpuProperties(NamedTuple):
    """What the launchers choose their tiles by."""

    multiprocessors: int
    shared_bytes: int  # the most that one program may have
    has_fp8: bool = False  # instructions that convert it


class Kernel:
    """A Triton kernel, compiled when it is first launched.

    It asks for fused multiply-adds, as Triton's default changes in 3.10 and warns in 3.9.
    """

    def __init__(self, function: Callable[..., Any], varying: str) -> None:
        self._function = triton.jit(function, do_not_specialize=varying.split())

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return functools.partial(self._function[grid], enable_fp_fusion=True)


def kernel(varying: str = "") -> Callable[[Callable[..., Any]], Kernel]:
    """`triton.jit`, with the names of the parameters not to specialise on."""
    return lambda function: Kernel(function, varying)


@functools.cache
def gpu_properties(device: torch.device) -> GpuProperties:
    if INTERPRETED:
        return GpuProperties(2, 227 << 10)  # programs run in turn, so work is split only a little
    driver = triton.runtime.driver.active
    target, sizes = driver.get_current_target(), driver.utils.get_device_properties(device.index)
    has_fp8 = target.backend == "cuda" and target.arch >= 89
    return GpuProperties(sizes["multiprocessor_count"], sizes["max_shared_mem"], has_fp8)


# Triton's own two go through its compiler's wrappers, which costs microseconds at each launch.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()

"""The least that Triton must be able to compile and launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _double(source, destination, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, SIZE)
    tl.store(destination + offsets, 2 * tl.load(source + offsets))


def double(x: Tensor) -> Tensor:
    result = torch.empty_like(x)
    _double[(1,)](x, result, SIZE=x.numel())
    return result

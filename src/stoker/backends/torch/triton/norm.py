"""A residual sum and the norm after it, in one pass. A program holds one whole row."""

import torch
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton.launching import kernel, padded


@kernel()
def _norm(
    x, residual, weight, bias, normed, summed, x_stride, residual_stride, width, eps,
    CENTERED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        factors = tl.load(weight + columns, inside)  # early, so that the two waits overlap
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
        rounded = values.to(summed.dtype.element_ty)
        tl.store(summed + row * width + columns, rounded, inside)
        values = rounded.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    if weight is not None:
        values *= factors
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(normed + row * width + columns, values, inside)


def norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    bias: Tensor | None = None,
    centered: bool = False,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    normed = x.new_empty((rows, width), dtype=dtype)
    summed = x if residual is None else residual.new_empty((rows, width))
    block = padded(width)
    _norm[(rows,)](
        x, residual, weight, bias, normed, summed,
        x.stride(0), 0 if residual is None else residual.stride(0), width, float(eps),
        centered, block, num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return normed, summed

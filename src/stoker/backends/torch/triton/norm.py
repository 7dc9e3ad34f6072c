"""Norms: of a whole row, in one pass with the residual sum before it, and of groups of columns."""

import torch
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton.launching import blocks, kernel, padded

GROUPED_COLUMNS = 1024  # in one program, unless one group has more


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
        centered, block, num_warps=_warps(block),
    )  # fmt: skip
    return normed, summed


@kernel()
def _group_norm(
    x, weight, out, x_stride, weight_stride, num_groups, eps,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (groups < num_groups) & (columns < SIZE)
    values = tl.load(x + row * x_stride + groups * SIZE + columns, inside, 0.0).to(tl.float32)
    factors = 1.0 if weight is None else tl.load(weight + groups * weight_stride + columns, inside)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + (row * num_groups + groups) * SIZE + columns, values * factors, inside)


def group_norm(x: Tensor, group_size: int, weight: Tensor | None, eps: float) -> Tensor:
    rows, num_groups, block = len(x), x.shape[1] // group_size, padded(group_size)
    groups = min(max(GROUPED_COLUMNS // block, 1), padded(num_groups))
    out, is_shared = x.new_empty(x.shape), weight is None or len(weight) == group_size
    _group_norm[(rows, blocks(num_groups, groups))](
        x, weight, out, x.stride(0), 0 if is_shared else group_size, num_groups,
        float(eps), group_size, groups, block, num_warps=_warps(groups * block),
    )  # fmt: skip
    return out


def _warps(columns: int) -> int:
    return min(max(columns // 256, 1), 16)

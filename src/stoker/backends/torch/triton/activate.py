"""Activations, gated or not: as a kernel, and as the end of a matrix product."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton.launching import blocks, kernel
from stoker.graph.ops import Activation

BLOCK = 1024


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x):
    """The factor beside the logarithm undoes the rounding of `1 + small`."""
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    return tl.maximum(x, 0.0) + tl.where(total == 1, small, tl.log(total) * (small / (total - 1)))


@triton.jit
def activated(x, up, ACTIVATION: tl.constexpr, alpha, limit):
    """`up` is None unless `x` is a gate."""
    if ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "clamped":
        x = tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)
        x *= sigmoid(alpha * x)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL) + 1
    elif ACTIVATION == "clamped_silu":
        x = tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)
        x *= sigmoid(x)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # that is sqrt(8 / pi)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "relu2":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        x *= x
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "tanh", "this activation has no kernel")
        x = 2 * sigmoid(2 * x) - 1
    if up is not None:
        x *= up
    return x


@kernel()
def _activate(
    x, up, out, x_stride, up_stride, width, alpha, limit,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside).to(tl.float32)
    if up is None:
        values = activated(values, None, ACTIVATION, alpha, limit)
    else:
        ups = tl.load(up + row * up_stride + columns, inside).to(tl.float32)
        values = activated(values, ups, ACTIVATION, alpha, limit)
    tl.store(out + row * width + columns, values, inside)


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    rows, width = x.shape
    out = x.new_empty((rows, width))
    _activate[(rows, blocks(width, BLOCK))](
        x, up, out, x.stride(0), 0 if up is None else up.stride(0), width,
        float(activation.alpha), float(activation.limit), activation.kind, BLOCK,
    )  # fmt: skip
    return out

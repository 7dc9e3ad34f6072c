"""Functions of single rows that several plain ops share."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from stoker.graph.ops import Activation


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    """With `up`, a GLU whose gate is `x`."""
    gate, limit = x.float(), activation.limit
    if activation.kind.startswith("clamped"):
        assert up is not None
        gate, up = gate.clamp(max=limit), up.float().clamp(-limit, limit)
        if activation.kind == "clamped":
            gate, up = gate * torch.sigmoid(activation.alpha * gate), up + 1
        else:
            gate = functional.silu(gate)
    elif activation.kind == "gelu_tanh":
        gate = functional.gelu(gate, approximate="tanh")
    elif activation.kind == "relu2":
        gate = gate.relu().square()
    else:
        gate = getattr(functional, activation.kind)(gate)
    return (gate if up is None else gate * up.float()).to(x.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight

"""The ops that only LoRA's slots need, in plain torch. `slots` has a one-hot row for each token."""

from __future__ import annotations

import torch
from torch import Tensor


def paired(experts: Tensor, slots: Tensor) -> Tensor:
    """Each choice's copy of its expert for the row's adapter, or -1 if either is lacking."""
    adapters = _adapters(slots)[:, None]
    both = experts * (slots.shape[1] - 1) + adapters
    return both.where((experts >= 0) & (adapters >= 0), -1).int()


def scale(x: Tensor, slots: Tensor, gains: Tensor, shifts: Tensor | None) -> Tensor:
    """An `AdapterScale`. A row without an adapter reads the last slot, and drops what it gets."""
    adapters = _adapters(slots)
    scaled = x * gains[adapters] if shifts is None else x * gains[adapters] + shifts[adapters]
    return torch.where(adapters[:, None] >= 0, scaled.to(x.dtype), x)


def _adapters(slots: Tensor) -> Tensor:
    return slots.argmax(1) - 1

"""What each op means, as plainly as it can be said."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stoker.graph.ops import Attention, Rotation
from stoker.graph.runner import PAGE_TOKENS

ACTIVATIONS = {"silu": functional.silu}


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rotation(node: Rotation, positions: Tensor) -> Tensor:
    angles = positions.float()[:, None] * torch.tensor(node.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * node.magnitude


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """`heads` is [tokens, heads, head size]."""
    x, y = heads.float().chunk(2, dim=-1)
    cos, sin = table[:, None].chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1).to(heads.dtype)


def slots(page_table: Sequence[int], start: int, end: int) -> tuple[Tensor, Tensor]:
    """Indexes a cache of [pages, PAGE_TOKENS, ...] by a range of one sequence's positions."""
    positions = torch.arange(start, end)
    return torch.tensor(page_table)[positions // PAGE_TOKENS], positions % PAGE_TOKENS


def attend(
    node: Attention, queries: Tensor, cache: Tensor, page_table: Sequence[int], start: int
) -> Tensor:
    """One sequence's queries from position `start`, over [pages, PAGE_TOKENS, 2, heads, size]."""
    end = start + len(queries)
    window = node.window or end
    first = max(0, start - window + 1)
    keys, values = cache[slots(page_table, first, end)].unbind(1)
    distance = torch.arange(start, end)[:, None] - torch.arange(first, end)
    # Letters: q query, k key, h KV head, g query head of that KV head, d dimension.
    grouped = torch.unflatten(queries.float(), 1, (node.num_kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * node.scale
    scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    attended = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values.float())
    return attended.flatten(1).to(queries.dtype)

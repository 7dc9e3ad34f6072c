"""What each op means, as plainly as it can be said. Activations are float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.graph.ops import Activation, Attention, Rotation, Route
from stoker.graph.runner import PAGE_TOKENS


class Choice(NamedTuple):
    """A route's result. Both are [tokens, k]."""

    experts: Tensor
    weights: Tensor


def norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    product = functional.linear(x.to(matrix.dtype), matrix).float()
    return product if bias is None else product + bias


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    return functional.silu(x)


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.kind != "clamped":
        return activate(gate, activation) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def route(node: Route, logits: Tensor, expert_scale: Tensor | None) -> Choice:
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, : node.k]
    if node.renormalise:
        weights = logits.gather(1, experts).softmax(-1)
    else:
        weights = logits.softmax(-1).gather(1, experts)
    return Choice(experts, weights if expert_scale is None else weights * expert_scale[experts])


def rotation(node: Rotation, positions: Tensor) -> Tensor:
    angles = positions.float()[:, None] * torch.tensor(node.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * node.magnitude


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """`heads` is [tokens, heads, head size]."""
    x, y = heads.chunk(2, dim=-1)
    cos, sin = table[:, None].chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)


class Cache(NamedTuple):
    """One layer's keys and values."""

    entries: Tensor  # [pages, PAGE_TOKENS, 2, heads, head size]
    scales: Tensor  # [2, 1, 1]

    def write(self, page_table: Sequence[int], start: int, entries: Tensor) -> None:
        dtype = self.entries.dtype
        largest = torch.finfo(dtype).max
        saturated = (entries / self.scales).clamp(-largest, largest)
        self.entries[_slots(page_table, start, start + len(entries))] = saturated.to(dtype)

    def read(self, page_table: Sequence[int], start: int, end: int) -> Tensor:
        return self.entries[_slots(page_table, start, end)].float() * self.scales


def _slots(page_table: Sequence[int], start: int, end: int) -> tuple[Tensor, Tensor]:
    positions = torch.arange(start, end)
    return torch.tensor(page_table)[positions // PAGE_TOKENS], positions % PAGE_TOKENS


def attend(
    node: Attention,
    queries: Tensor,
    sinks: Tensor | None,
    cache: Cache,
    page_table: Sequence[int],
    start: int,
) -> Tensor:
    """One sequence's queries, from position `start`."""
    end = start + len(queries)
    window = node.window or end
    first = max(0, start - window + 1)
    keys, values = cache.read(page_table, first, end).unbind(1)
    distance = torch.arange(start, end)[:, None] - torch.arange(first, end)
    # Letters: q query, k key, h KV head, g query head of that KV head, d dimension.
    grouped = torch.unflatten(queries, 1, (node.num_kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * node.scale
    scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    if sinks is not None:
        column = sinks.view(node.num_kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, column], dim=-1)
    shares = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)

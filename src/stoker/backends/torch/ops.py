"""What each op means, as plainly as it can be said. Activations are float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels.interface import Choice
from stoker.contracts.batch import Span, last_visible
from stoker.contracts.cache import PAGE_TOKENS
from stoker.graph.ops import Activation, Attention, Embed


def norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    product = functional.linear(x.to(matrix.dtype), matrix).float()
    return product if bias is None else product + bias


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    activated: Tensor = getattr(functional, activation.kind)(x)
    return activated


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.kind != "clamped":
        return activate(gate, activation) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def route(logits: Tensor, k: int, renormalise: bool, expert_scale: Tensor | None) -> Choice:
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :k]
    if renormalise:
        weights = logits.gather(1, experts).softmax(-1)
    else:
        weights = logits.softmax(-1).gather(1, experts)
    return Choice(experts, weights if expert_scale is None else weights * expert_scale[experts])


def held_choices(choice: Choice, held: range) -> Choice:
    """Numbered from the first expert that is held. Any other choice is -1, and weighs nothing."""
    is_held = (choice.experts >= held.start) & (choice.experts < held.stop)
    return Choice(torch.where(is_held, choice.experts - held.start, -1), choice.weights * is_held)


def table_ids(node: Embed, tokens: Tensor, positions: Tensor, is_given: Tensor | None) -> Tensor:
    ids = positions if node.by_position else tokens
    if node.stand_in is not None and is_given is not None:
        ids = ids.masked_fill(is_given, node.stand_in)
    return ids // node.digit[0] % node.digit[1] if node.digit else ids


def embed(rows_of: Callable[[Tensor], Tensor], ids: Tensor, held: range | None) -> Tensor:
    if held is None:
        return rows_of(ids).float()
    rows = (ids - held.start).clamp(0, len(held) - 1)
    return torch.where((rows + held.start == ids)[:, None], rows_of(rows).float(), 0)


def pool(x: Tensor, kind: str, num_outputs: int) -> Tensor:
    """Of one span's rows."""
    shares = torch.unflatten(x, 0, (num_outputs, -1))
    if kind in ("mean", "max"):
        return shares.float().mean(1) if kind == "mean" else shares.amax(1)
    return shares[:, 0] if kind == "first" else shares.flatten(1)


def rotation(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    angles = positions.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def rotate(heads: Tensor, table: Tensor, parts: int = 1) -> Tensor:
    """`heads` is [tokens, heads, head size]."""
    x, y = torch.unflatten(heads, -1, (parts, 2, -1)).unbind(-2)
    cos, sin = torch.unflatten(table[:, None], -1, (parts, 2, -1)).unbind(-2)
    return torch.stack([x * cos - y * sin, y * cos + x * sin], dim=-2).flatten(-3)


class Cache(NamedTuple):
    """One layer's keys and values."""

    entries: Tensor  # [pages, PAGE_TOKENS, 2, heads, head size]
    scales: Tensor  # [2, 1, 1]

    def write(self, page_table: Sequence[int], start: int, entries: Tensor) -> None:
        stored = as_stored(entries / self.scales, self.entries.dtype)
        self.entries[_slots(page_table, start, start + len(entries))] = stored

    def read(self, page_table: Sequence[int], start: int, end: int) -> Tensor:
        return self.entries[_slots(page_table, start, end)].float() * self.scales


def as_stored(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """Every value of [tokens, 2, ...] comes out finite. Where one was not, its key is NaN.

    A row multiplies the values that it cannot see by zero, so a NaN among them would reach earlier
    tokens, whose pages other requests share. A key spoils only the rows that see it.
    """
    keys, values = entries.unbind(1)
    sound, largest = values.isfinite(), torch.finfo(dtype).max
    entries = torch.stack([keys.where(sound, torch.nan), values.where(sound, 0)], dim=1)
    return entries.clamp(-largest, largest).to(dtype)


def _slots(page_table: Sequence[int], start: int, end: int) -> tuple[Tensor, Tensor]:
    positions = torch.arange(start, end)
    return torch.tensor(page_table)[positions // PAGE_TOKENS], positions % PAGE_TOKENS


def attend(
    node: Attention,
    queries: Tensor,
    sinks: Tensor | None,
    cache: Cache,
    page_table: Sequence[int],
    span: Span,
) -> Tensor:
    start, end = span.start, span.end
    window = node.window or end
    first = max(0, start - window + 1)
    positions, keys = torch.arange(start, end)[:, None], torch.arange(first, end)
    last = torch.tensor(last_visible(span))[:, None] if node.bidirectional else positions
    hidden = (keys > last) | (keys <= positions - window)
    return mix_values(queries, cache.read(page_table, first, end), hidden, node.scale, sinks)


def mix_values(
    queries: Tensor,
    entries: Tensor,  # [keys, 2, KV heads, head size]
    hidden: Tensor,  # [queries, keys]
    scale: float,
    sinks: Tensor | None,
    cap: float | None = None,
) -> Tensor:
    keys, values = entries.unbind(1)
    num_kv_heads = keys.shape[1]
    # Letters: q query, k key, h KV head, g query head of that KV head, d dimension.
    grouped = torch.unflatten(queries, 1, (num_kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
    scores = (soft_cap(scores, cap) if cap else scores).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        column = sinks.view(num_kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, column], dim=-1)
    shares = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)

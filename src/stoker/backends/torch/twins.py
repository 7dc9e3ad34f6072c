"""Each op of `kernels.interface.Ops` in plain torch, on any device.

A twin is what its kernel is checked against, and what runs if that check fails.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from stoker.backends.torch import ops, sampling_twin
from stoker.backends.torch.kernels.interface import (
    NO_SLOT,
    Cache,
    Choice,
    Groups,
    Packed,
    Sequences,
)
from stoker.backends.torch.weights import decode
from stoker.contracts.cache import PAGE_TOKENS
from stoker.graph.ops import Activation

# These read from the device in the middle of a model, so no CUDA graph can hold them.
READ_BACK = frozenset({"attend", "rotate_and_cache", "routed_linear"})
CHUNK_VALUES = 1 << 25  # the most weights decoded, or attention scores held, at a time

rotation = ops.rotation
sample = sampling_twin.sample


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
    total = x if residual is None else (x.float() + residual).to(residual.dtype)
    rows = total.float()
    rows = ops.norm(rows - rows.mean(-1, keepdim=True) if centered else rows, weight, eps)
    return (rows if bias is None else rows + bias).to(dtype or x.dtype), total


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    if up is None:
        return ops.activate(x.float(), activation).to(x.dtype)
    return ops.glu(x.float(), up.float(), activation).to(x.dtype)


def linear(
    x: Tensor,
    matrix: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    dtype: torch.dtype | None = None,
    invariant: bool = False,
) -> Tensor:
    if isinstance(matrix, Packed):
        step = max(1, CHUNK_VALUES // matrix.num_inputs)
        chunks = (decode(matrix, slice(i, i + step)) for i in range(0, len(matrix.codes), step))
        result = torch.cat([ops.linear(x, chunk.to(x.dtype), None) for chunk in chunks], dim=1)
    else:
        result = ops.linear(x, matrix, None)
    result = result if bias is None else result + bias
    if activation:
        gate, up = result.chunk(2, dim=1) if gated else (result, None)
        result = activate(gate, activation, up)
    return result.to(dtype or x.dtype)


def routed_linear(
    x: Tensor,
    matrices: Tensor | Packed,
    groups: Groups,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    invariant: bool = False,
) -> Tensor:
    width = (matrices.codes if isinstance(matrices, Packed) else matrices).shape[1]
    result = x.new_zeros(len(groups.pairs), width // 2 if gated else width)
    for expert, (start, end) in enumerate(pairwise(groups.starts.tolist())):
        if start < end:
            pairs = groups.pairs[start:end]
            rows = x[pairs if len(x) == len(result) else pairs // groups.k]
            own_bias = None if bias is None else bias[expert]
            matrix = _of_expert(matrices, expert)
            result[pairs] = linear(rows, matrix, own_bias, activation=activation, gated=gated)
    return result


def _of_expert(matrices: Tensor | Packed, expert: int) -> Tensor | Packed:
    if isinstance(matrices, Tensor):
        return matrices[expert]
    stacks = {name: getattr(matrices, name) for name in ("codes", "scales", "zeros", "order")}
    return replace(matrices, **{name: t[expert] for name, t in stacks.items() if t is not None})


def route(logits: Tensor, k: int, renormalise: bool, expert_scale: Tensor | None = None) -> Choice:
    experts, weights = ops.route(logits.float(), k, renormalise, expert_scale)
    return Choice(experts.int().contiguous(), weights)


def group(experts: Tensor, num_experts: int) -> Groups:
    ordered, pairs = torch.where(experts < 0, num_experts, experts).flatten().sort(stable=True)
    numbers = torch.arange(num_experts + 1, dtype=ordered.dtype, device=experts.device)
    return Groups(pairs.int(), torch.searchsorted(ordered, numbers).int(), experts.shape[1])


def combine(x: Tensor, weights: Tensor) -> Tensor:
    return (x.reshape(*weights.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def rotate_and_cache(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    cache: Cache,
    slots: Tensor,
    rotation: Tensor | None,
    *,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    normalise_values: bool = False,
    eps: float = 0.0,
) -> Tensor:
    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        heads = _heads(x, cache) if weight is None else ops.norm(_heads(x, cache), weight, eps)
        return heads if rotation is None else ops.rotate(heads, rotation)

    if keys is not None and values is not None:
        values = _heads(values, cache)
        values = ops.norm(values, None, eps) if normalise_values else values
        entries = torch.stack([prepared(keys, key_norm), values], dim=1)
        entries = entries if cache.scales is None else entries / cache.scales[:, None, None]
        live = (slots != NO_SLOT).nonzero()[:, 0]
        stored = _indexable(ops.as_stored(entries[live], cache.entries.dtype))
        _indexable(cache.entries)[slots[live] // PAGE_TOKENS, slots[live] % PAGE_TOKENS] = stored
    return prepared(queries, query_norm).flatten(1).to(queries.dtype)


def attend(
    queries: Tensor,
    cache: Cache,
    sequences: Sequences,
    scale: float,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    invariant: bool = False,
) -> Tensor:
    heads, result = _heads(queries, cache), queries.new_zeros(queries.shape)
    positions = sequences.positions
    oldest = (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)
    firsts, lasts = oldest.tolist(), sequences.last_visible.tolist()
    ranges = pairwise(sequences.row_starts.tolist())
    for (start, end), table in zip(ranges, sequences.table_starts.tolist(), strict=True):
        if start == end:
            continue
        seen = torch.arange(firsts[start], lasts[end - 1] + 1, device=queries.device)
        slots = sequences.page_table[table + seen // PAGE_TOKENS], seen % PAGE_TOKENS
        entries = _indexable(cache.entries)[slots].view(cache.entries.dtype).float()
        entries = entries if cache.scales is None else entries * cache.scales[:, None, None]
        step = max(1, CHUNK_VALUES // (heads.shape[1] * len(seen)))
        for rows in (slice(row, min(row + step, end)) for row in range(start, end, step)):
            hidden = (seen < oldest[rows, None]) | (seen > sequences.last_visible[rows, None])
            result[rows] = ops.mix_values(heads[rows], entries, hidden, scale, sinks, soft_cap)
    return result


def _heads(x: Tensor, cache: Cache) -> Tensor:
    return torch.unflatten(x.float(), 1, (-1, cache.entries.shape[-1]))


def _indexable(x: Tensor) -> Tensor:
    """Not every build of torch can index fp8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x

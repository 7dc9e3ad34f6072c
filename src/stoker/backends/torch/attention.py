"""The ops of `ops.py` that make up attention, in plain torch: RoPE, cache writes and mixing."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from stoker.backends.torch.interface import NO_SLOT, Cache, Sequences
from stoker.backends.torch.rowwise import rms_norm, soft_cap
from stoker.contracts.cache import PAGE_TOKENS
from stoker.graph.ops import PositionScale

CHUNK_SCORES = 1 << 25  # the most that are held at a time


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    """See `RopeTable`. The result is float32."""
    angles = positions.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude


def rotate_and_cache(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    cache: Cache,
    slots: Tensor,
    rope: Tensor | None,
    *,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    normalise_values: bool = False,
    eps: float = 0.0,
    position_scale: PositionScale | None = None,
    positions: Tensor | None = None,  # which only that reads
) -> Tensor:
    """Norms, rotates and scales as `Attention` says, writes the cache, and returns the queries.

    A row's slot is `page * PAGE_TOKENS + position % PAGE_TOKENS`, or NO_SLOT for padding.
    What is too large for the cache's type is stored as its largest value.

    A value that is not finite is stored as zero, and its key as NaN, which an fp8 cache may
    saturate too. A row multiplies the values that it cannot see by zero, so a NaN among them would
    reach earlier tokens, whose pages other requests share. A key spoils only the rows that see it.
    """
    size = cache.head_size
    if keys is not None and values is not None:
        keys, values = _rotate(_heads(keys, size, key_norm, eps), rope), _heads(values, size)
        values = rms_norm(values, None, eps) if normalise_values else values
        sound = values.isfinite()
        _write(torch.stack([keys.where(sound, torch.nan), values.where(sound, 0)], 1), cache, slots)
    heads = _rotate(_heads(queries, size, query_norm, eps), rope)
    return _scaled(heads.flatten(1), position_scale, positions).to(queries.dtype)


def cache_latents(
    queries: Tensor,
    keys: Tensor | None,
    rotary_queries: Tensor | None,
    cache: Cache,
    slots: Tensor,
    rope: Tensor | None,
    rotary_keys: Tensor | None,
    *,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    position_scale: PositionScale | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """`rotate_and_cache` for latent attention. Each head of the result is `[query | rotary]`.

    A latent is a value too, so where one is not finite, it is the rotary key that becomes NaN.
    With no rotary key the latent does, and so only `attend_chosen` may read that cache.
    """
    if keys is not None:
        latents = _heads(keys, cache.head_size, key_norm, eps)
        sound = latents.isfinite()
        parts = [latents.where(sound, torch.nan if rotary_keys is None else 0)]
        if rotary_keys is not None:
            turned = _rotate(_heads(rotary_keys, cache.rotary_size), rope)
            parts.append(turned.where(sound.all(-1, keepdim=True), torch.nan))
        _write(torch.cat(parts, -1)[:, None], cache, slots)
    heads = _heads(queries, cache.head_size, query_norm, eps)
    if rotary_queries is not None:
        heads = torch.cat([heads, _rotate(_heads(rotary_queries, cache.rotary_size), rope)], -1)
    return _scaled(heads.flatten(1), position_scale, positions).to(queries.dtype)


def attend(
    queries: Tensor,
    cache: Cache,
    sequences: Sequences,
    scale: float,
    *,
    window: int | None = None,
    chunked: bool = False,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    distance_bias: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """A row sees from the start of its window, or from 0, up to its last visible position."""
    heads, positions = _heads(queries, cache.entries.shape[-1]), sequences.positions
    result = queries.new_zeros(len(queries), heads.shape[1] * cache.head_size)
    oldest = torch.zeros_like(positions)
    if window:
        oldest = positions // window * window if chunked else (positions - window + 1).clamp(min=0)
    firsts, lasts = oldest.tolist(), sequences.last_visible.tolist()
    ranges = pairwise(sequences.row_starts.tolist())
    for (start, end), table in zip(ranges, sequences.table_starts.tolist(), strict=True):
        if start == end:
            continue
        seen = torch.arange(firsts[start], lasts[end - 1] + 1, device=queries.device)
        slots = sequences.page_table[table + seen // PAGE_TOKENS], seen % PAGE_TOKENS
        entries = indexable(cache.entries)[slots].view(cache.entries.dtype).float()
        entries = entries if cache.scales is None else entries * cache.scales[:, None, None]
        keys, values = entries[:, 0], entries[:, -1, :, : cache.head_size]
        step = max(1, CHUNK_SCORES // (heads.shape[1] * len(seen)))
        for rows in (slice(row, min(row + step, end)) for row in range(start, end, step)):
            hidden = (seen < oldest[rows, None]) | (seen > sequences.last_visible[rows, None])
            bias = _by_distance(distance_bias, heads.shape[1], positions[rows], seen)
            result[rows] = _mix_values(
                heads[rows], keys, values, hidden, scale, sinks, soft_cap, bias
            )
    return result


def _heads(x: Tensor, size: int, norm: Tensor | None = None, eps: float = 0.0) -> Tensor:
    heads = torch.unflatten(x.float(), 1, (-1, size))
    return heads if norm is None else rms_norm(heads, norm, eps)


def _rotate(heads: Tensor, table: Tensor | None) -> Tensor:
    """`heads` is [tokens, heads, head size]. As much of each turns as the table is wide."""
    if table is None:
        return heads
    turned, rest = heads[..., : table.shape[1]], heads[..., table.shape[1] :]
    (x, y), (cos, sin) = turned.chunk(2, dim=-1), table[:, None].chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


def _scaled(queries: Tensor, scale: PositionScale | None, positions: Tensor | None) -> Tensor:
    if scale is None or positions is None:
        return queries
    periods = (positions[:, None] + scale.offset) // scale.period
    return queries * (1 + scale.beta * periods.float().log1p())


def indexable(x: Tensor) -> Tensor:
    """Not every build of torch can index fp8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _write(entries: Tensor, cache: Cache, slots: Tensor) -> None:
    entries = entries if cache.scales is None else entries / cache.scales[:, None, None]
    live, dtype = (slots != NO_SLOT).nonzero()[:, 0], cache.entries.dtype
    stored = entries[live].clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    places = slots[live] // PAGE_TOKENS, slots[live] % PAGE_TOKENS
    indexable(cache.entries)[places] = indexable(stored)


def _by_distance(table: Tensor | None, num_heads: int, rows: Tensor, keys: Tensor) -> Tensor | None:
    if table is None:
        return None
    reach = len(table) // num_heads // 2
    return table.view(num_heads, -1)[:, (keys - rows[:, None]).clamp(-reach, reach) + reach]


def _mix_values(
    queries: Tensor,
    keys: Tensor,  # [keys, KV heads, head size], like the values
    values: Tensor,
    hidden: Tensor,  # [queries, keys]
    scale: float,
    sinks: Tensor | None,
    cap: float | None,
    bias: Tensor | None,  # [heads, queries, keys]
) -> Tensor:
    num_kv_heads = keys.shape[1]
    # Letters: q query, k key, h KV head, g query head of that KV head, d dimension.
    grouped = torch.unflatten(queries, 1, (num_kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
    scores = soft_cap(scores, cap) if cap else scores
    scores = scores if bias is None else scores + bias.view(scores.shape)
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        column = sinks.view(num_kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, column], dim=-1)
    shares = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)

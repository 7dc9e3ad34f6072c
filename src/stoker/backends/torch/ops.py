"""Each op in plain torch, on any device: what its Triton kernel must give, and its fallback.

No kernel reads anything back from the device, and its launches depend only on shapes and Python
values, so a CUDA graph can replay it over tensors of fixed address. Results are new tensors. With
`invariant`, a kernel's row has bits that depend on no other row, nor on how many there are.

Activations are [rows, width] in any float type, with contiguous rows that may lie any distance
apart, and arithmetic is in float32. Vectors of weights are float32, and integers are int32.
A padding row may hold anything, even NaN. So may its result, but no other row is affected.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch import sampling
from stoker.backends.torch.activation import activate as activate
from stoker.backends.torch.interface import (
    NO_SLOT,
    Cache,
    Choice,
    Groups,
    Packed,
    SamplerInputs,
    SamplerOutputs,
    Sequences,
)
from stoker.backends.torch.quantization import decode
from stoker.backends.torch.recurrences import convolve as convolve
from stoker.backends.torch.recurrences import delta_rule as delta_rule
from stoker.backends.torch.recurrences import selective_scan as selective_scan
from stoker.contracts.cache import PAGE_TOKENS
from stoker.graph.ops import Activation

# In plain torch these read from the device, so no CUDA graph can hold them.
READ_BACK = frozenset({"attend", "rotate_and_cache", "routed_linear"})
READ_BACK |= {"convolve", "delta_rule", "selective_scan"}
CHUNK_VALUES = 1 << 25  # the most weights decoded, or attention scores held, at a time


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
    """The norm of `x + residual` in `dtype` (or `x`'s), and that sum in `residual`'s type.

    The sum is rounded first. Without a residual, it is `x` itself.
    """
    total = x if residual is None else (x.float() + residual).to(residual.dtype)
    rows = total.float()
    rows = _rms_norm(rows - rows.mean(-1, keepdim=True) if centered else rows, weight, eps)
    return (rows if bias is None else rows + bias).to(dtype or x.dtype), total


def group_norm(x: Tensor, group_size: int, weight: Tensor, eps: float) -> Tensor:
    """See `GroupNorm`."""
    groups = torch.unflatten(x.float(), 1, (-1, group_size))
    return _rms_norm(groups, weight.view(-1, group_size), eps).flatten(1).to(x.dtype)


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
    """`activation(x @ matrix.T + bias)`, in `dtype` (or `x`'s).

    A plain matrix has `x`'s type, and a packed one is decoded to it. If `gated`, the first half
    of the outputs are a GLU's gates and the second half its values.
    """
    if isinstance(matrix, Packed):
        step = max(1, CHUNK_VALUES // matrix.num_inputs)
        chunks = (decode(matrix, slice(i, i + step)) for i in range(0, len(matrix.codes), step))
        result = torch.cat([_product(x, chunk.to(x.dtype)) for chunk in chunks], dim=1)
    else:
        result = _product(x, matrix)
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
    """`linear` for each pair with its expert's matrix and bias, or zeros if it has no expert.

    `x` has a row for each token or for each pair. The result has one for each pair, by number.
    """
    width = (matrices.codes if isinstance(matrices, Packed) else matrices).shape[1]
    result = x.new_zeros(len(groups.pairs), width // 2 if gated else width)
    for expert, (start, end) in enumerate(pairwise(groups.starts.tolist())):
        if start < end:
            pairs = groups.pairs[start:end]
            rows = x[pairs if len(x) == len(result) else pairs // groups.k]
            own_bias = None if bias is None else bias[expert]
            matrix = matrices[expert, :]
            result[pairs] = linear(rows, matrix, own_bias, activation=activation, gated=gated)
    return result


def route(
    logits: Tensor,
    k: int,
    renormalise: bool,
    expert_scale: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Choice:
    """A `Route` by softmax. Even a row of NaN gets `k` experts that exist."""
    logits = logits.float()
    experts = _best(logits, k)
    if renormalise:
        weights = logits.gather(1, experts).softmax(-1)
    else:
        weights = logits.softmax(-1).gather(1, experts)
    weights = weights if expert_scale is None else weights * expert_scale[experts]
    return Choice(experts.int().contiguous(), weights * scale)


def sigmoid_route(
    logits: Tensor,
    k: int,
    renormalise: bool,
    expert_scale: Tensor | None = None,
    *,
    scale: float = 1.0,
    eps: float = 0.0,
    choice_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
) -> Choice:
    """A `Route` by sigmoids. Even a row of NaN gets `k` experts that exist."""
    shares = logits.float().sigmoid()
    scores = shares if choice_bias is None else shares + choice_bias
    if top_groups < num_groups:
        groups = torch.unflatten(scores, 1, (num_groups, -1))
        left_out = _best(groups.topk(2).values.sum(-1), num_groups)[:, top_groups:, None]
        scores = groups.scatter(1, left_out.expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    experts = _best(scores, k)
    weights = shares.gather(1, experts)
    weights = weights / (weights.sum(-1, keepdim=True) + eps) if renormalise else weights
    weights = weights if expert_scale is None else weights * expert_scale[experts]
    return Choice(experts.int().contiguous(), weights * scale)


def group(experts: Tensor, num_experts: int, num_rows: Tensor | None = None) -> Groups:
    """`experts` is contiguous [rows, k]. Rows from `num_rows[0]` on are padding, and have none."""
    if num_rows is not None:
        is_real = torch.arange(len(experts), device=experts.device) < num_rows
        experts = experts.where(is_real[:, None], -1)
    ordered, pairs = torch.where(experts < 0, num_experts, experts).flatten().sort(stable=True)
    numbers = torch.arange(num_experts + 1, dtype=ordered.dtype, device=experts.device)
    return Groups(pairs.int(), torch.searchsorted(ordered, numbers).int(), experts.shape[1])


def combine(x: Tensor, weights: Tensor) -> Tensor:
    """Sums the `k` rows of each token in order, by `Choice.weights`."""
    return (x.reshape(*weights.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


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
) -> Tensor:
    """Norms and rotates as `Attention` says, writes the cache, and returns the queries.

    A row's slot is `page * PAGE_TOKENS + position % PAGE_TOKENS`, or NO_SLOT for padding.
    What is too large for the cache's type is stored as its largest value. A value that is
    not finite is stored as zero, and its key as NaN, which an fp8 cache may saturate too.
    """

    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        heads = _heads(x, cache) if weight is None else _rms_norm(_heads(x, cache), weight, eps)
        return heads if rope is None else _rotate(heads, rope)

    if keys is not None and values is not None:
        values = _heads(values, cache)
        values = _rms_norm(values, None, eps) if normalise_values else values
        entries = torch.stack([prepared(keys, key_norm), values], dim=1)
        entries = entries if cache.scales is None else entries / cache.scales[:, None, None]
        live = (slots != NO_SLOT).nonzero()[:, 0]
        stored = _indexable(_as_stored(entries[live], cache.entries.dtype))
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
    """A row at position `p` sees from `p - window + 1`, or 0, up to its last visible one."""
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
            result[rows] = _mix_values(heads[rows], entries, hidden, scale, sinks, soft_cap)
    return result


def sample(logits: Tensor, params: SamplerInputs) -> SamplerOutputs:
    """Always invariant. It takes two float32 buffers of the logits' shape."""
    return sampling.sample(logits, params)


def held_choices(choice: Choice, held: range) -> Choice:
    """Numbered from the first expert that is held. Any other choice is -1, and weighs nothing."""
    is_held = (choice.experts >= held.start) & (choice.experts < held.stop)
    return Choice(torch.where(is_held, choice.experts - held.start, -1), choice.weights * is_held)


def embed(rows_of: Callable[[Tensor], Tensor], ids: Tensor, held: range | None) -> Tensor:
    if held is None:
        return rows_of(ids).float()
    rows = (ids - held.start).clamp(0, len(held) - 1)
    return torch.where((rows + held.start == ids)[:, None], rows_of(rows).float(), 0)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def multiply(x: Tensor, factors: Tensor) -> Tensor:
    return (torch.unflatten(x, 1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)


def _best(scores: Tensor, k: int) -> Tensor:
    """The places of each row's highest, in order, with ties to the lowest."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :k]


def _heads(x: Tensor, cache: Cache) -> Tensor:
    return torch.unflatten(x.float(), 1, (-1, cache.entries.shape[-1]))


def _indexable(x: Tensor) -> Tensor:
    """Not every build of torch can index fp8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    return functional.linear(x.to(matrix.dtype), matrix).float()


def _rotate(heads: Tensor, table: Tensor) -> Tensor:
    """`heads` is [tokens, heads, head size]. As much of each turns as the table is wide."""
    turned, rest = heads[..., : table.shape[1]], heads[..., table.shape[1] :]
    (x, y), (cos, sin) = turned.chunk(2, dim=-1), table[:, None].chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


def _as_stored(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """Every value of [tokens, 2, ...] comes out finite. Where one was not, its key is NaN.

    A row multiplies the values that it cannot see by zero, so a NaN among them would reach earlier
    tokens, whose pages other requests share. A key spoils only the rows that see it.
    """
    keys, values = entries.unbind(1)
    sound, largest = values.isfinite(), torch.finfo(dtype).max
    entries = torch.stack([keys.where(sound, torch.nan), values.where(sound, 0)], dim=1)
    return entries.clamp(-largest, largest).to(dtype)


def _mix_values(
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

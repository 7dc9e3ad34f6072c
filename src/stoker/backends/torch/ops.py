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
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch import sampling
from stoker.backends.torch.attention import attend as attend
from stoker.backends.torch.attention import cache_latents as cache_latents
from stoker.backends.torch.attention import rope_table as rope_table
from stoker.backends.torch.attention import rotate_and_cache as rotate_and_cache
from stoker.backends.torch.indexing import attend_chosen as attend_chosen
from stoker.backends.torch.indexing import cache_rows as cache_rows
from stoker.backends.torch.indexing import choose as choose
from stoker.backends.torch.indexing import compress as compress
from stoker.backends.torch.indexing import rotate as rotate
from stoker.backends.torch.interface import (
    Choice,
    Groups,
    Packed,
    SamplerInputs,
    SamplerOutputs,
)
from stoker.backends.torch.quantization import decode, rounded, rounding_group
from stoker.backends.torch.recurrences import convolve as convolve
from stoker.backends.torch.recurrences import delta_rule as delta_rule
from stoker.backends.torch.recurrences import selective_scan as selective_scan
from stoker.backends.torch.rowwise import activate as activate
from stoker.backends.torch.rowwise import rms_norm
from stoker.backends.torch.rowwise import soft_cap as soft_cap
from stoker.backends.torch.streams import read_streams as read_streams
from stoker.backends.torch.streams import write_streams as write_streams
from stoker.graph.ops import Activation

# Cases whose kernels are built so differently that each is tried, and given up, by itself.
attend_latents, delta_rule_by_key, choose_by_head = attend, delta_rule, choose

# In plain torch these read from the device, so no CUDA graph can hold them.
READ_BACK = frozenset({"attend", "attend_latents", "rotate_and_cache", "cache_latents"})
READ_BACK |= {"routed_linear", "convolve", "delta_rule", "delta_rule_by_key", "selective_scan"}
READ_BACK |= {"cache_rows", "compress", "choose", "choose_by_head", "attend_chosen"}
CHUNK_VALUES = 1 << 25  # the most weights decoded at a time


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
    rows = rms_norm(rows - rows.mean(-1, keepdim=True) if centered else rows, weight, eps)
    return (rows if bias is None else rows + bias).to(dtype or x.dtype), total


def group_norm(x: Tensor, group_size: int, weight: Tensor | None, eps: float) -> Tensor:
    """See `GroupNorm`."""
    groups = torch.unflatten(x.float(), 1, (-1, group_size))
    weight = None if weight is None else weight.view(-1, group_size)
    return rms_norm(groups, weight, eps).flatten(1).to(x.dtype)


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
    dtype = dtype or x.dtype
    if size := rounding_group(x, matrix, 0 if invariant else len(x)):
        x = rounded(x, size)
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
    return result.to(dtype)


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
    each = -(-len(groups.pairs) // (len(groups.starts) - 1))
    if size := rounding_group(x, matrices, 0 if invariant else each):
        x = rounded(x, size)
    options: dict[str, Any] = {"activation": activation, "gated": gated, "dtype": result.dtype}
    for expert, (start, end) in enumerate(pairwise(groups.starts.tolist())):
        if start < end:
            pairs = groups.pairs[start:end]
            rows = x[pairs if len(x) == len(result) else pairs // groups.k]
            own_bias = None if bias is None else bias[expert]
            matrix = matrices[expert, :]
            result[pairs] = linear(rows, matrix, own_bias, invariant=True, **options)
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


def scored_route(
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
    scoring: str = "sigmoid",
    given: Tensor | None = None,
) -> Choice:
    """A `Route` by each expert's own score. Even a row of NaN gets `k` experts that exist.

    `given` is each token's row of the route's table, contiguous.
    """
    logits = logits.float()
    shares = logits.sigmoid() if scoring == "sigmoid" else functional.softplus(logits).sqrt()
    scores = shares if choice_bias is None else shares + choice_bias
    if top_groups < num_groups:
        groups = torch.unflatten(scores, 1, (num_groups, -1))
        left_out = _best(groups.topk(2).values.sum(-1), num_groups)[:, top_groups:, None]
        scores = groups.scatter(1, left_out.expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    experts = _best(scores, k) if given is None else given.long().clamp(0, logits.shape[1] - 1)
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


def head_groups(rows: int, num_heads: int, device: torch.device) -> Groups:
    """Each row has chosen every head, in order."""
    numbers = torch.arange(rows * num_heads + 1, dtype=torch.int32, device=device)
    pairs = numbers[:-1].view(rows, num_heads).T.flatten()
    return Groups(pairs.contiguous(), numbers[::rows].contiguous(), num_heads)


def head_linear(x: Tensor, matrices: Tensor) -> Tensor:
    """A `HeadLinear` of plain matrices, which have `x`'s type."""
    num_heads, width, num_inputs = matrices.shape
    heads, out = torch.unflatten(x, 1, (-1, num_inputs)), x.new_empty((len(x), num_heads, width))
    torch.bmm(heads.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out.flatten(1)


def combine(x: Tensor, weights: Tensor) -> Tensor:
    """Sums the `k` rows of each token in order, by `Choice.weights`."""
    return (x.reshape(*weights.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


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


def multiply(x: Tensor, factors: Tensor) -> Tensor:
    return (torch.unflatten(x, 1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)


def _best(scores: Tensor, k: int) -> Tensor:
    """The places of each row's highest, in order, with ties to the lowest."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :k]


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    return functional.linear(x.to(matrix.dtype), matrix).float()

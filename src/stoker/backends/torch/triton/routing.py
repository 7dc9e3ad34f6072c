"""Around the experts' matrices: choosing experts, sorting rows by expert, and summing results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Choice, Groups
from stoker.backends.torch.triton.activate import sigmoid, softplus
from stoker.backends.torch.triton.launching import blocks, kernel, padded

BLOCK = 1024


@triton.jit
def _choose(scores, shares, ids, num_experts, K: tl.constexpr, RANKS: tl.constexpr):
    """The `K` experts with the best scores, in order, and their shares."""
    ranks, free = tl.arange(0, RANKS), ids < num_experts
    chosen, chosen_shares = tl.zeros([RANKS], tl.int32), tl.zeros([RANKS], tl.float32)
    for rank in range(K):
        best = tl.max(tl.where(free, scores, -float("inf")))
        expert = tl.min(tl.where(free & (scores == best), ids, num_experts))
        free &= ids != expert
        chosen = tl.where(ranks == rank, expert, chosen)
        share = tl.sum(tl.where(ids == expert, shares, 0.0))
        chosen_shares = tl.where(ranks == rank, share, chosen_shares)
    return chosen, chosen_shares


@triton.jit
def _store_choice(chosen, shares, expert_scale, experts, weights, K: tl.constexpr):
    row, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, chosen.shape[0])
    if expert_scale is not None:
        shares *= tl.load(expert_scale + chosen)
    tl.store(experts + row * K + ranks, chosen, ranks < K)
    tl.store(weights + row * K + ranks, shares, ranks < K)


@kernel()
def _route(
    logits, expert_scale, experts, weights, stride, num_experts, scale,
    K: tl.constexpr, RENORMALISE: tl.constexpr, RANKS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    scores = tl.load(logits + row * stride + ids, ids < num_experts, -float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    scores = tl.where(scores == scores, scores, -float("inf"))  # NaN would equal no maximum
    chosen, chosen_shares = _choose(scores, shares, ids, num_experts, K, RANKS)
    chosen_shares /= tl.sum(chosen_shares) if RENORMALISE else tl.sum(shares)
    _store_choice(chosen, chosen_shares * scale, expert_scale, experts, weights, K)


def route(
    logits: Tensor,
    k: int,
    renormalise: bool,
    expert_scale: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Choice:
    (rows, num_experts), choice = logits.shape, _empty_choice(logits, k)
    _route[(rows,)](
        logits, expert_scale, *choice, logits.stride(0), num_experts, float(scale),
        k, renormalise, padded(k), padded(num_experts), num_warps=1,
    )  # fmt: skip
    return choice


@triton.jit
def _is_top_group(scores, ids, num_experts, TOP_GROUPS: tl.constexpr):
    """For each row of `scores`, whether its best two add up to one of the highest sums."""
    best = tl.max(scores, 1)
    first = tl.min(tl.where(scores == best[:, None], ids, num_experts), 1)
    ratings = best + tl.max(tl.where(ids == first[:, None], -float("inf"), scores), 1)
    groups, own, others = tl.arange(0, scores.shape[0]), ratings[:, None], ratings[None, :]
    ahead = (others > own) | ((others == own) & (groups[None, :] < groups[:, None]))
    return tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS


@triton.jit
def _score(logits, SCORING: tl.constexpr):
    logits = logits.to(tl.float32)
    return sigmoid(logits) if SCORING == "sigmoid" else tl.sqrt(softplus(logits))


@kernel()
def _scored_route(
    logits, choice_bias, given, expert_scale, experts, weights, stride, num_experts, scale, eps,
    K: tl.constexpr, RENORMALISE: tl.constexpr, RANKS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, SCORING: tl.constexpr,
):  # fmt: skip
    row, members = tl.program_id(0).to(tl.int64), tl.arange(0, MEMBERS)[None, :]
    ids = tl.arange(0, GROUPS)[:, None] * GROUP_SIZE + members
    ids = tl.where(members < GROUP_SIZE, ids, num_experts)
    real = ids < num_experts
    shares = _score(tl.load(logits + row * stride + ids, real), SCORING)
    scores = shares if choice_bias is None else shares + tl.load(choice_bias + ids, real)
    scores = tl.where(real & (scores == scores), scores, -float("inf"))
    if GROUPS > 1:
        is_top = _is_top_group(scores, ids, num_experts, TOP_GROUPS)
        scores = tl.where(is_top, scores, -float("inf"))
    if given is None:
        chosen, chosen_shares = _choose(scores, shares, ids, num_experts, K, RANKS)
    else:  # a step of padding may run before the table is loaded
        ranks = tl.arange(0, RANKS)
        chosen = tl.load(given + row * K + ranks, ranks < K, 0).to(tl.int32)
        chosen = tl.minimum(tl.maximum(chosen, 0), num_experts - 1)
        chosen_shares = _score(tl.load(logits + row * stride + chosen), SCORING)
        chosen_shares = tl.where(ranks < K, chosen_shares, 0.0)
    if RENORMALISE:
        chosen_shares /= tl.sum(chosen_shares) + eps
    _store_choice(chosen, chosen_shares * scale, expert_scale, experts, weights, K)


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
    (rows, num_experts), choice = logits.shape, _empty_choice(logits, k)
    group_size = num_experts // num_groups
    _scored_route[(rows,)](
        logits, choice_bias, given, expert_scale, *choice, logits.stride(0), num_experts,
        float(scale), float(eps), k, renormalise, padded(k), group_size,
        top_groups, padded(num_groups), padded(group_size), scoring, num_warps=1,
    )  # fmt: skip
    return choice


def _empty_choice(logits: Tensor, k: int) -> Choice:
    types = torch.int32, torch.float32
    return Choice(*(logits.new_empty((len(logits), k), dtype=dtype) for dtype in types))


@kernel(varying="experts num_rows num_pairs k")
def _group(experts, num_rows, pairs, starts, num_pairs, k, num_experts, BLOCK: tl.constexpr):
    """A counting sort, with a program for each expert and a last one for the pairs without."""
    own = tl.program_id(0)
    num_real = num_pairs if num_rows is None else tl.minimum(tl.load(num_rows) * k, num_pairs)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + ids, ids < num_real, -1)
        earlier += ((chosen >= 0) & (chosen < own)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + own, place)
    for first in range(0, num_pairs, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + ids, ids < num_real, -1)
        mine = (tl.where(chosen < 0, num_experts, chosen) == own) & (ids < num_pairs)
        tl.store(pairs + place + tl.cumsum(mine.to(tl.int32), 0) - 1, ids, mine)
        place += tl.sum(mine.to(tl.int32))


def group(experts: Tensor, num_experts: int, num_rows: Tensor | None = None) -> Groups:
    num_pairs, k = experts.numel(), experts.shape[1]
    pairs, starts = experts.new_empty(num_pairs), experts.new_empty(num_experts + 1)
    _group[(num_experts + 1,)](experts, num_rows, pairs, starts, num_pairs, k, num_experts, BLOCK)
    return Groups(pairs, starts, k)


@kernel()
def _combine(x, weights, out, stride, width, K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(K):
        pair = row * K + rank
        values = tl.load(x + pair * stride + columns, columns < width).to(tl.float32)
        total += values * tl.load(weights + pair)
    tl.store(out + row * width + columns, total, columns < width)


def combine(x: Tensor, weights: Tensor) -> Tensor:
    (rows, k), width = weights.shape, x.shape[1]
    out = x.new_empty((rows, width))
    _combine[(rows, blocks(width, BLOCK))](x, weights, out, x.stride(0), width, k, BLOCK)
    return out

"""Around the experts' matrices: choosing experts, sorting rows by expert, and summing results."""

import torch
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Choice, Groups
from stoker.backends.torch.triton.launching import blocks, kernel, padded

BLOCK = 1024


@kernel()
def _route(
    logits, expert_scale, experts, weights, stride, num_experts,
    K: tl.constexpr, RENORMALISE: tl.constexpr, RANKS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    ids, ranks = tl.arange(0, EXPERTS), tl.arange(0, RANKS)
    free = ids < num_experts
    scores = tl.load(logits + row * stride + ids, free, -float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    scores = tl.where(scores == scores, scores, -float("inf"))  # NaN would equal no maximum
    chosen, chosen_shares = tl.zeros([RANKS], tl.int32), tl.zeros([RANKS], tl.float32)
    for rank in range(K):
        best = tl.max(tl.where(free, scores, -float("inf")))
        expert = tl.min(tl.where(free & (scores == best), ids, EXPERTS))
        free &= ids != expert
        chosen = tl.where(ranks == rank, expert, chosen)
        share = tl.sum(tl.where(ids == expert, shares, 0.0))
        chosen_shares = tl.where(ranks == rank, share, chosen_shares)
    chosen_shares /= tl.sum(chosen_shares) if RENORMALISE else tl.sum(shares)
    if expert_scale is not None:
        chosen_shares *= tl.load(expert_scale + chosen)
    tl.store(experts + row * K + ranks, chosen, ranks < K)
    tl.store(weights + row * K + ranks, chosen_shares, ranks < K)


def route(logits: Tensor, k: int, renormalise: bool, expert_scale: Tensor | None = None) -> Choice:
    rows, num_experts = logits.shape
    experts = logits.new_empty((rows, k), dtype=torch.int32)
    weights = logits.new_empty((rows, k), dtype=torch.float32)
    _route[(rows,)](
        logits, expert_scale, experts, weights, logits.stride(0), num_experts,
        k, renormalise, padded(k), padded(num_experts), num_warps=1,
    )  # fmt: skip
    return Choice(experts, weights)


@kernel(varying="experts num_pairs")
def _group(experts, pairs, starts, num_pairs, num_experts, BLOCK: tl.constexpr):
    """A counting sort, with a program for each expert and a last one for the pairs without."""
    own = tl.program_id(0)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + ids, ids < num_pairs, -1)
        earlier += ((chosen >= 0) & (chosen < own)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + own, place)
    for first in range(0, num_pairs, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + ids, ids < num_pairs, -1)
        mine = (tl.where(chosen < 0, num_experts, chosen) == own) & (ids < num_pairs)
        tl.store(pairs + place + tl.cumsum(mine.to(tl.int32), 0) - 1, ids, mine)
        place += tl.sum(mine.to(tl.int32))


def group(experts: Tensor, num_experts: int) -> Groups:
    pairs, starts = experts.new_empty(experts.numel()), experts.new_empty(num_experts + 1)
    _group[(num_experts + 1,)](experts, pairs, starts, experts.numel(), num_experts, BLOCK)
    return Groups(pairs, starts, experts.shape[1])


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

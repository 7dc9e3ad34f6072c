"""The sampler in plain torch, and the noise that every backend shares."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.torch.interface import LOGIT_BOUND, NO_MASK, SamplerInputs, SamplerOutputs
from stoker.contracts.batch import NO_TOKEN

CHUNK_VALUES = 1 << 22  # logits at a time, which bounds the memory that sorting takes
_LOW = 0xFFFFFFFF


def sample(logits: Tensor, params: SamplerInputs) -> SamplerOutputs:
    """A token for each row of logits, after masks, biases, penalties and thresholds."""
    scores = logits.to(torch.float32, copy=True)
    for mask_rows in params.grammar_masks, params.allowed_masks:
        if len(rows := (mask_rows != NO_MASK).nonzero()[:, 0]):
            scores[rows] = masked(scores[rows], params, mask_rows[rows])
    columns = params.bias_starts, params.bias_ends, params.history_starts, params.history_ends
    for row, (first, last, start, end) in enumerate(torch.stack(columns, dim=1).tolist()):
        if first < last:
            scores[row, params.bias_tokens[first:last]] += params.bias_values[first:last]
        if start < end:
            scores[row] = _penalised(scores[row], params, row)
    possible = logits.amax(1).isfinite() & scores.amax(1).isfinite()
    scores /= torch.where(params.temperature > 0, params.temperature, 1)[:, None]

    tokens, thresholds = scores.argmax(1), scores.new_full((len(scores),), -torch.inf)
    random = (params.temperature > 0).nonzero()[:, 0]
    step = max(1, CHUNK_VALUES // scores.shape[1])
    for rows in (random[start : start + step] for start in range(0, len(random), step)):
        own = scores[rows]
        thresholds[rows] = _thresholds(
            own, params.min_p[rows], params.top_k[rows], params.top_p[rows]
        )
        kept = own.masked_fill(own < thresholds[rows, None], -torch.inf) - own.amax(1, keepdim=True)
        tokens[rows] = (kept + gumbel_noise(params.noise_keys[rows], own.shape[1])).argmax(1)
    return SamplerOutputs(torch.where(possible, tokens, NO_TOKEN).int(), scores, thresholds)


def masked(logits: Tensor, params: SamplerInputs, mask_rows: Tensor) -> Tensor:
    """A copy, with each row under its row of `params.masks`."""
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = (params.masks[mask_rows.clamp(min=0)][..., None] >> shifts & 1).flatten(1)
    barred = (bits[:, : logits.shape[1]] == 0) & (mask_rows != NO_MASK)[:, None]
    return logits.masked_fill(barred, -torch.inf)


def _penalised(scores: Tensor, params: SamplerInputs, row: int) -> Tensor:
    start, end = int(params.history_starts[row]), int(params.history_ends[row])
    tokens = torch.cat([params.history[start : end - 1], params.last_tokens[row, None]])
    seen = (tokens.bincount(minlength=len(scores)) > 0) & scores.isfinite()
    counts = tokens[int(params.prompt_ends[row]) - start :].bincount(minlength=len(scores))
    penalty = params.repetition_penalty[row]
    weakened = torch.where(scores > 0, scores / penalty, scores * penalty)
    scores = torch.where(seen, weakened.clamp(-LOGIT_BOUND, LOGIT_BOUND), scores)
    return (
        scores
        - params.frequency_penalty[row] * counts
        - params.presence_penalty[row] * (counts > 0)
    )


def _thresholds(scores: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered = scores.sort(descending=True).values
    kth = ordered.gather(1, (top_k.long()[:, None] - 1).clamp(min=0))[:, 0]
    thresholds = torch.maximum(ordered[:, 0] + min_p.log(), torch.where(top_k > 0, kth, -torch.inf))
    shares = widened(ordered.masked_fill(ordered < thresholds[:, None], -torch.inf)).softmax(1)
    too_little = shares.cumsum(1)[:, :-1] < top_p[:, None]
    nucleus = ordered.gather(1, too_little.sum(1, keepdim=True))[:, 0]
    return torch.where(top_p < 1, torch.maximum(thresholds, nucleus), thresholds)


def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[Any]) -> NDArray[np.int64]:
    keys = _scramble64(seeds + np.uint64(0x9E3779B97F4A7C15)) + positions.astype(np.uint64)
    return _scramble64(keys).view(np.int64)


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """A function of seed, position and token id alone. The best of logit plus noise is a sample."""
    ids, keys = torch.arange(vocab_size, device=keys.device), keys[:, None]
    bits = _scramble32(_scramble32(ids + (keys & _LOW)) ^ (keys >> 32))
    uniform = ((widened(bits >> 1) + 0.5) / 2**31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform)).float()


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_mps else x.double()  # Apple's GPUs have no float64


def _scramble64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _scramble32(x: Tensor) -> Tensor:
    """In the low halves of int64, as torch has little arithmetic for uint32."""
    x = x & _LOW
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32)):
        x = (x ^ (x >> shift)) * factor & _LOW
    return x ^ (x >> 16)

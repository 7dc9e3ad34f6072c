"""The twin of the sampling kernel: what `sampler.py` does for one row, for many on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from stoker.backends.torch.kernels.interface import LOGIT_BOUND, NO_MASK, Drawn, Draws
from stoker.backends.torch.sampler import gumbel_noise, widened
from stoker.contracts.batch import NO_TOKEN

CHUNK_VALUES = 1 << 22  # logits at a time, which bounds the memory that sorting takes


def sample(logits: Tensor, draws: Draws) -> Drawn:
    scores = masked(masked(logits.float(), draws, draws.grammar_masks), draws, draws.allowed_masks)
    columns = draws.bias_starts, draws.bias_ends, draws.history_starts, draws.history_ends
    for row, (first, last, start, end) in enumerate(torch.stack(columns, dim=1).tolist()):
        if first < last:
            scores[row, draws.bias_tokens[first:last]] += draws.bias_values[first:last]
        if start < end:
            scores[row] = _penalised(scores[row], draws, row)
    possible = logits.amax(1).isfinite() & scores.amax(1).isfinite()
    scores /= torch.where(draws.temperature > 0, draws.temperature, 1)[:, None]

    tokens, floors = scores.argmax(1), scores.new_full((len(scores),), -torch.inf)
    random = (draws.temperature > 0).nonzero()[:, 0]
    step = max(1, CHUNK_VALUES // scores.shape[1])
    for rows in (random[start : start + step] for start in range(0, len(random), step)):
        own = scores[rows]
        floors[rows] = _floors(own, draws.min_p[rows], draws.top_k[rows], draws.top_p[rows])
        kept = own.masked_fill(own < floors[rows, None], -torch.inf) - own.amax(1, keepdim=True)
        tokens[rows] = (kept + gumbel_noise(draws.noise_keys[rows], own.shape[1])).argmax(1)
    return Drawn(torch.where(possible, tokens, NO_TOKEN).int(), scores, floors)


def masked(logits: Tensor, draws: Draws, mask_rows: Tensor) -> Tensor:
    """A copy, with each row under its row of `draws.masks`."""
    if not len(draws.masks):
        return logits.clone()
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = (draws.masks[mask_rows.clamp(min=0)][..., None] >> shifts & 1).flatten(1)
    barred = (bits[:, : logits.shape[1]] == 0) & (mask_rows != NO_MASK)[:, None]
    return logits.masked_fill(barred, -torch.inf)


def _penalised(scores: Tensor, draws: Draws, row: int) -> Tensor:
    start, end = int(draws.history_starts[row]), int(draws.history_ends[row])
    tokens = torch.cat([draws.history[start : end - 1], draws.last_tokens[row, None]])
    seen = (tokens.bincount(minlength=len(scores)) > 0) & scores.isfinite()
    counts = tokens[int(draws.prompt_ends[row]) - start :].bincount(minlength=len(scores))
    penalty = draws.repetition_penalty[row]
    weakened = torch.where(scores > 0, scores / penalty, scores * penalty)
    scores = torch.where(seen, weakened.clamp(-LOGIT_BOUND, LOGIT_BOUND), scores)
    return (
        scores - draws.frequency_penalty[row] * counts - draws.presence_penalty[row] * (counts > 0)
    )


def _floors(scores: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered = scores.sort(descending=True).values
    kth = ordered.gather(1, (top_k.long()[:, None] - 1).clamp(min=0))[:, 0]
    floors = torch.maximum(ordered[:, 0] + min_p.log(), torch.where(top_k > 0, kth, -torch.inf))
    shares = widened(ordered.masked_fill(ordered < floors[:, None], -torch.inf)).softmax(1)
    too_little = shares.cumsum(1)[:, :-1] < top_p[:, None]
    nucleus = ordered.gather(1, too_little.sum(1, keepdim=True))[:, 0]
    return torch.where(top_p < 1, torch.maximum(floors, nucleus), floors)

"""From a row of logits to a token and its logprobs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.graph.runner import NO_TOKEN, Sample, Sampling, Span, TokenLogprobs

LOGIT_BOUND = 1e35  # keeps an extreme penalty finite, even at the lowest temperature


def sample(logits: Tensor, span: Span, position: int, logprobs_mode: str) -> Sample:
    """Draw the token at `position`, or score it if the span has it and it is no draft."""
    sampling, reported = span.sampling, logits
    first_drawn = len(span.tokens) - span.num_drafts
    if not logits.max().isfinite():
        return Sample(NO_TOKEN, None)
    if position < first_drawn:
        token, wanted = span.tokens[position], sampling.prompt_logprobs
    else:
        logits = reported = constrained(logits, span, position - first_drawn)
        scores = penalised(masked_and_biased(logits, span), span, position)
        if not scores.max().isfinite():
            return Sample(NO_TOKEN, None)
        noise = torch.zeros(())
        if sampling.temperature:
            scores = filtered(scores / sampling.temperature, sampling)
            noise = gumbel_noise(sampling.seed, position, len(scores))
        token, wanted = int((scores - scores.max() + noise).argmax()), sampling.logprobs
        if logprobs_mode.startswith("processed"):
            reported = scores
    if wanted is None:
        return Sample(token, None)
    values = reported if logprobs_mode.endswith("logits") else reported.log_softmax(0)
    best = reported.argsort(descending=True, stable=True)[:wanted]
    rank = 1 + int((reported > reported[token]).sum())
    return Sample(
        token, TokenLogprobs(float(values[token]), rank, best.tolist(), values[best].tolist())
    )


def constrained(logits: Tensor, span: Span, draw: int) -> Tensor:
    """Under the mask of the span's draw with this number."""
    if span.mask is None:
        return logits
    words = np.asarray(span.mask, "<u4").reshape(-1, -(-len(logits) // 32))[draw]
    bits = np.unpackbits(words.view(np.uint8), count=len(logits), bitorder="little")
    return logits.masked_fill(torch.from_numpy(bits == 0), -math.inf)


def masked_and_biased(logits: Tensor, span: Span) -> Tensor:
    allowed, bias = span.sampling.allowed_token_ids, span.sampling.logit_bias
    offsets = torch.full_like(logits, 0 if allowed is None else -math.inf)
    offsets[list(allowed or ())] = 0
    offsets[list(span.banned_token_ids)] = -math.inf
    offsets[list(bias)] += torch.tensor(list(bias.values()))
    return logits + offsets


def penalised(logits: Tensor, span: Span, position: int) -> Tensor:
    sampling, tokens = span.sampling, torch.tensor(span.tokens[:position])
    seen = (tokens.bincount(minlength=len(logits)) > 0) & logits.isfinite()
    counts = tokens[span.num_prompt_tokens :].bincount(minlength=len(logits))
    penalty = sampling.repetition_penalty
    weakened = torch.where(logits > 0, logits / penalty, logits * penalty)
    logits = torch.where(seen, weakened.clamp(-LOGIT_BOUND, LOGIT_BOUND), logits)
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    """Min-p, top-k and top-p, each on what the last one left. Ties are kept."""

    def keep_from(floor: Tensor) -> Tensor:
        return logits.masked_fill(logits < floor, -math.inf)

    if sampling.min_p:
        logits = keep_from(logits.max() + math.log(sampling.min_p))
    if sampling.top_k:
        logits = keep_from(logits.topk(sampling.top_k).values[-1])
    if sampling.top_p < 1:
        ordered = logits.sort(descending=True).values
        too_little = ordered.double().softmax(0).cumsum(0)[:-1] < sampling.top_p
        logits = keep_from(ordered[too_little.sum()])
    return logits


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """A function of seed, position and token id alone. The best of logit plus noise is a draw."""
    key = _scramble64(_scramble64(seed + 0x9E3779B97F4A7C15) + position)
    bits = np.arange(vocab_size, dtype=np.uint32) + np.uint32(key & 0xFFFFFFFF)
    bits = _scramble32(_scramble32(bits) ^ np.uint32(key >> 32))
    uniform = np.minimum(((bits >> 1) + 0.5) / 2**31, 1 - 2**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).float()


def _scramble64(x: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x %= 2**64
        x = (x ^ (x >> shift)) * factor % 2**64
    return x ^ (x >> 31)


def _scramble32(x: NDArray[Any]) -> NDArray[Any]:
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    x ^= x >> 16
    return x

"""The sampler for one row at a time, as plainly as it can be said."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch.interface import LOGIT_BOUND
from stoker.backends.torch.sampling import gumbel_noise, noise_keys
from stoker.contracts.batch import NO_TOKEN, Sample, Sampling, Span, TokenLogprobs


def sample(logits: Tensor, span: Span, position: int, logprobs_mode: str) -> Sample:
    """Draw the token at `position`, or score it if the span has it and it is no draft."""
    sampling, reported = span.sampling, logits
    first_sampled = len(span.tokens) - span.num_drafts
    if not logits.max().isfinite():
        return Sample(NO_TOKEN, None)
    if position < first_sampled:
        token, wanted = span.tokens[position], sampling.prompt_logprobs
    else:
        logits = reported = constrained(logits, span, position - first_sampled)
        scores = penalised(masked_and_biased(logits, span), span, position)
        if not scores.max().isfinite():
            return Sample(NO_TOKEN, None)
        noise = torch.zeros(())
        if sampling.temperature:
            scores = filtered(scores / sampling.temperature, sampling)
            keys = noise_keys(np.array([sampling.seed], np.uint64), np.array([position]))
            [noise] = gumbel_noise(torch.from_numpy(keys), len(scores))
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


def constrained(logits: Tensor, span: Span, number: int) -> Tensor:
    """Under the mask of the span's sample with this number."""
    if span.mask is None:
        return logits
    words = np.asarray(span.mask, "<u4").reshape(-1, -(-len(logits) // 32))[number]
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

    def keep_from(threshold: Tensor) -> Tensor:
        return logits.masked_fill(logits < threshold, -math.inf)

    if sampling.min_p:
        logits = keep_from(logits.max() + math.log(sampling.min_p))
    if sampling.top_k:
        logits = keep_from(logits.topk(sampling.top_k).values[-1])
    if sampling.top_p < 1:
        ordered = logits.sort(descending=True).values
        too_little = ordered.double().softmax(0).cumsum(0)[:-1] < sampling.top_p
        logits = keep_from(ordered[too_little.sum()])
    return logits

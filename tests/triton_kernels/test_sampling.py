"""Against the sampler that takes one row at a time, whose tokens every backend must give."""

import random
from array import array
from itertools import accumulate

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from stoker.backends.torch import ops
from stoker.backends.torch.interface import NO_MASK, SamplerInputs
from stoker.backends.torch.triton import sampling
from stoker.backends.torch.triton.sampling import gumbel_noise
from stoker.contracts.batch import NO_TOKEN, Sampling, Span
from tests.triton_kernels import plain_sampler as sampler
from tests.triton_kernels.comparing import integers, rows_apart

pytestmark = pytest.mark.slow

SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 0.0, "repetition_penalty": 1e-38},
    {},
    {"top_k": 1},
    {"top_k": 40, "top_p": 0.7, "temperature": 0.6, "repetition_penalty": 1.7},
    {"top_k": 129, "min_p": 0.001, "frequency_penalty": 0.4, "presence_penalty": -1.0},
    {"top_p": 0.95, "temperature": 2.0},
    {"top_p": 0.5, "min_p": 0.05},
    {"top_p": 1e-9},
    {"min_p": 1.0},
    {"top_k": 20, "allowed_token_ids": [3, 77, 130]},
]


def mask_of(tokens, vocabulary):
    bits = np.zeros(-(-vocabulary // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def span_with(settings, tokens=(1, 2), **fields):
    chosen = Sampling(**{"temperature": 1.0, **settings})
    end = len(tokens)
    return Span(array("i", tokens), end // 2, end - 1, end, end - 1, [], chosen, **fields)


def inputs_for(spans, vocabulary):
    def column(name, dtype=torch.float32):
        return torch.tensor([getattr(span.sampling, name) for span in spans], dtype=dtype)

    def numbered(mask):
        masks.append(mask)
        return len(masks) - 1

    masks = [mask_of([], vocabulary)]
    grammars = [numbered(np.array(s.mask).view(np.int32)) if s.mask else NO_MASK for s in spans]
    allowed = [span.sampling.allowed_token_ids for span in spans]
    allowed = [numbered(mask_of(ids, vocabulary)) if ids else NO_MASK for ids in allowed]
    biases = [s.sampling.logit_bias | dict.fromkeys(s.banned_token_ids, -np.inf) for s in spans]
    bias_bounds = integers([0, *accumulate(map(len, biases))])
    history_bounds = integers([0, *accumulate(span.end for span in spans)])
    seeds = np.array([span.sampling.seed for span in spans], np.uint64)
    return SamplerInputs(
        *map(column, SamplerInputs._fields[:6]),
        column("top_k", torch.int32),
        torch.tensor(sampler.noise_keys(seeds, np.array([span.end for span in spans]))),
        torch.tensor(np.stack(masks)),
        integers(grammars),
        integers(allowed),
        bias_bounds[:-1],
        bias_bounds[1:],
        integers([token for bias in biases for token in bias]),
        torch.tensor([value for bias in biases for value in bias.values()]),
        integers([token for span in spans for token in [*span.tokens[:-1], 0]]),
        history_bounds[:-1],
        history_bounds[:-1] + integers([span.num_prompt_tokens for span in spans]),
        history_bounds[1:],
        integers([span.tokens[-1] for span in spans]),
    )


def plain_tokens(logits, spans):
    with torch.device("cpu"):
        pairs = zip(logits.float().cpu(), spans, strict=True)
        return [sampler.sample(row, span, span.end, "raw_logprobs").token_id for row, span in pairs]


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "spread"),
    [(131, torch.float32, 3), (4099, torch.bfloat16, 4), (9001, torch.float32, 0.1)],
)
def test_tokens_and_what_the_filters_keep(vocabulary, dtype, spread):
    rng, logits = random.Random(vocabulary), rows_apart(len(SETTINGS), vocabulary, dtype)
    spans = []
    for settings, row in zip(SETTINGS, logits.mul_(spread), strict=True):
        likely = [*row.topk(30).indices.tolist(), vocabulary - 1]
        bias = {token: rng.uniform(-2, 2) for token in rng.sample(likely, rng.choice([0, 5]))}
        mask = mask_of([77, *rng.sample(range(vocabulary), vocabulary // 2)], vocabulary)
        span = span_with(
            {**settings, "seed": rng.getrandbits(64), "logit_bias": bias},
            rng.choices(likely, k=rng.choice([1, 20, 1100])),
            banned_token_ids=likely[: rng.choice([0, 2])],
            mask=rng.choice([None, array("I", mask.tobytes())]),
        )
        spans.append(span)
    params = inputs_for(spans, vocabulary)
    actual, expected = sampling.sample(logits, params), ops.sample(logits, params)
    assert actual.tokens.tolist() == plain_tokens(logits, spans)
    torch.testing.assert_close(actual.scores, expected.scores)
    kept = [(x.scores >= x.thresholds[:, None]) & x.scores.isfinite() for x in (actual, expected)]
    assert torch.equal(*kept)


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"top_k": 3, "top_p": 0.5}])
def test_rows_without_a_token_and_ties(settings):
    logits = torch.zeros(5, 4200)
    logits[0, 4100], logits[1, 7], logits[2] = torch.nan, torch.inf, -torch.inf
    spans = [span_with(settings, banned_token_ids=[0, 7]) for _ in logits]
    spans[3].mask = array("I", mask_of([0], 4200).tobytes())
    tokens = sampling.sample(logits, inputs_for(spans, 4200)).tokens.tolist()
    assert tokens == [NO_TOKEN] * 4 + plain_tokens(logits[4:], spans[4:])


@triton.jit
def _noise(keys, out, BLOCK: tl.constexpr):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tokens, gumbel_noise(tl.load(keys), tokens))


def test_the_noise_is_right_in_both_tails():
    keys, noise = torch.tensor([-0x1234_5678_0000_1234]), torch.empty(1 << 18)
    _noise[(64,)](keys, noise, 1 << 12)
    torch.testing.assert_close(noise, sampler.gumbel_noise(keys, len(noise))[0], rtol=0, atol=3e-6)

"""The Gumbel watermark, against numpy: a marked token is the one that a detector's numbers pick."""

import random

import numpy as np
import pytest

from stoker.contracts.batch import Sampling, Watermark
from tests.backends.test_sampling import LOGITS, VOCAB, Constant
from tests.support.running import CPU_KERNELS
from tests.support.watermark import detector_numbers, philox

on_each_cpu = pytest.mark.parametrize("kernels", CPU_KERNELS, indirect=True)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers
        ("0 0 0 0", 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            0x299F31D0_A4093822,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_reference_is_philox(counter, key, expected):
    words = philox([int(word, 16) for word in counter.split()], key)
    assert " ".join(f"{word:08x}" for word in words) == expected


@on_each_cpu
def test_the_key_and_the_context_pick_the_token(kernels):
    rng, model = random.Random(0), Constant(kernels)
    output = rng.sample(range(VOCAB), 10)
    samplings = [
        Sampling(
            temperature=rng.choice([0.7, 1, 2]),
            top_k=rng.choice([0, 20]),
            seed=seed,
            watermark=Watermark(rng.getrandbits(64), rng.randint(1, 10), 8192, False),
        )
        for seed in range(100)
    ]
    for each, sample in zip(samplings, model.sample(samplings, [1], output), strict=True):
        context = output[-each.watermark.context_width :]
        numbers = detector_numbers(each.watermark.key, context, np.arange(VOCAB))
        scores = LOGITS / each.temperature - np.log(-np.log(numbers))
        scores[np.argsort(-LOGITS)[each.top_k or VOCAB :]] = -np.inf
        assert sample.token_id == scores.argmax()


@on_each_cpu
@pytest.mark.parametrize(
    ("prompt", "output", "history", "searches_prompt", "is_marked"),
    [
        ([1], [2], 9, False, False),  # the context would reach into the prompt
        ([1], [2, 3], 9, False, True),
        ([1], [2, 3, 4, 2, 3], 3, False, False),
        ([1], [2, 3, 4, 2, 3], 2, False, True),
        ([1], [2, 2, 2], 2**63 - 1, False, False),
        ([1], [2, 2, 2], 0, False, True),
        ([2], [3, 2, 3], 9, False, True),
        ([2], [3, 2, 3], 9, True, False),
    ],
)
def test_only_a_new_context_is_marked(kernels, prompt, output, history, searches_prompt, is_marked):
    def tokens(mark):
        samplings = [Sampling(temperature=2, seed=seed, watermark=mark) for seed in range(20)]
        return [each.token_id for each in Constant(kernels).sample(samplings, prompt, output)]

    found = tokens(Watermark(42, 2, history, searches_prompt))
    assert len(set(found)) == 1 if is_marked else found == tokens(None)

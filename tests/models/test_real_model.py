import functools

import pytest
import torch
import transformers

from stoker import LLM, SamplingParams
from tests.support.checkpoints import reference_logprobs
from tests.support.running import ALL_KERNELS, KERNELS, generate

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = (
    "A steam locomotive burns coal in a firebox to boil water, and the steam drives pistons that "
    "turn the wheels. The fireman, or stoker, keeps the fire thin and bright, because a thick fire "
    "starves itself of air. On a long climb he may shovel two tons in an hour. He also watches the "
    "water gauge: if the level falls below the top of the firebox, the plates overheat and the "
    "boiler can burst.\n\ndef pressure(volume, moles, kelvin):\n"
    "    return moles * 8.314 * kelvin / volume\n"
)


@functools.cache
def reference(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return tokens, reference_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]


def errors(name, **settings):
    tokens, expected = reference(name)
    [result] = generate(
        LLM(name, **{"threads": 1} | settings),
        [tokens],
        SamplingParams(max_tokens=1, prompt_logprobs=0),
    )
    scored = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
    return (torch.tensor([entry[token].logprob for token, entry in scored]) - expected).abs()


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
def test_bfloat16_is_close_to_float32_transformers(kernels):
    assert errors(SMOLLM2, dtype="bfloat16", **kernels).mean() < 0.05


def test_float32_computes_in_float32():
    assert errors(SMOLLM2, dtype="float32").max() < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_gpt2_matches_transformers(kernels):
    assert errors(GPT2, dtype="float32", **kernels).max() < 1e-3

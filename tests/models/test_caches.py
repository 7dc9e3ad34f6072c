"""Windows, prefix hits and 8-bit caches, through the whole engine and against transformers."""

import sys

import pytest
import torch

from stoker import SamplingParams
from tests.models.variants import PROMPT, TOLERANCE
from tests.support.checkpoints import (
    random_model,
    random_tokens,
    reference_logprobs,
    rewrite_tensors,
    save,
)
from tests.support.internals import plan_of, stats_of
from tests.support.running import KERNELS, all_logprobs, generate, start, table

pytestmark = pytest.mark.parametrize("kernels", KERNELS, indirect=True)

FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
STEP = {"max_num_batched_tokens": 32, "max_num_seqs": 4}


def cached_tokens(llm, model, *prompts, new=4):
    """How much of each prompt the prefix cache supplied. The answers must be right."""
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, logprobs=-1)
    results = generate(llm, prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        expected = reference_logprobs(model, [*prompt, *output.token_ids[:-1]])[-new:]
        assert (table(output.logprobs) - expected).abs().max() < 5 * TOLERANCE
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-edge"])
def test_prefix_hits_resume_inside_a_window(variant, kernels, checkpoint):
    model, folder = checkpoint(variant)
    llm, prompt = start(folder, **STEP, **kernels), random_tokens(100)
    assert cached_tokens(llm, model, prompt) == [0]
    branches = [prompt[:length] + random_tokens(9, seed=length) for length in (16, 50, 100)]
    assert cached_tokens(llm, model, *branches) == [16, 48, 96]


@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-edge"])
def test_window_layers_give_back_their_pages(variant, kernels, checkpoint):
    model, folder = checkpoint(variant)
    settings = {"max_model_len": 320, **STEP, **kernels}
    roomy = plan_of(start(folder, kv_cache_memory_bytes=1 << 22, **settings)).cache
    # The full layers get all 20 pages of the context, and each group of window layers gets 5.
    num_pages = sum(5 if spec.window else 20 for spec in roomy.groups)
    assert num_pages < 0.7 * 20 * len(roomy.groups)
    budget = num_pages * ((1 << 22) // roomy.num_pages)
    llm = start(folder, kv_cache_memory_bytes=budget, **settings)
    assert plan_of(llm).cache.num_pages == num_pages

    prompt = random_tokens(290)
    assert cached_tokens(llm, model, prompt, new=20) == [0]
    assert stats_of(llm).num_preemptions == 0
    # The last window is still there. Earlier ones were written over, so they cannot be resumed.
    assert cached_tokens(llm, model, [*prompt, 5]) == [288]
    assert cached_tokens(llm, model, [*prompt[:100], 5]) == [0]


def with_rounded_cache(model, tokens, dtype, scales, monkeypatch):
    """The logprobs of transformers when its keys and values pass through 8 bits."""
    modeling, largest = sys.modules[type(model).__module__], torch.finfo(dtype).max
    exact = modeling.eager_attention_forward

    def attention(module, queries, keys, values, *args, **kwargs):
        rounded = (
            (x / scale).clamp(-largest, largest).to(dtype).float() * scale
            for x, scale in zip((keys, values), scales, strict=True)
        )
        return exact(module, queries, *rounded, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(modeling, "eager_attention_forward", attention)
        return reference_logprobs(model, tokens)


def store_scales(folder, **scales):
    def add(tensors):
        layers = [name.removesuffix("k_proj.weight") for name in tensors if "k_proj.weight" in name]
        return tensors | {
            layer + name: torch.tensor(scale) for layer in layers for name, scale in scales.items()
        }

    return rewrite_tensors(folder, add)


@pytest.mark.parametrize(
    ("cache", "stored"),
    [
        ("fp8_e4m3", {}),
        ("fp8_e5m2", {}),
        ("fp8_e4m3", {"kv_scale": 100.0}),  # most values are subnormal
        ("fp8_e4m3", {"k_scale": 0.005, "v_scale": 0.003}),  # many saturate
        ("fp8_e5m2", {"k_scale": 4e-5, "v_scale": 3e-5}),
    ],
)
def test_an_8_bit_cache_rounds_as_torch_does(cache, stored, kernels, tmp_path, monkeypatch):
    """One layer, since a value that rounds the other way would disturb the next layer's."""
    model = random_model("qwen3", head_dim=24, num_hidden_layers=1)
    llm = start(
        store_scales(save(model, tmp_path), **stored), kv_cache_dtype=cache, **STEP, **kernels
    )
    tokens, ours = all_logprobs(llm, PROMPT, new=6)
    scales = [stored.get(name, stored.get("kv_scale", 1.0)) for name in ("k_scale", "v_scale")]
    expected = with_rounded_cache(model, tokens[:-1], FP8[cache], scales, monkeypatch)
    cost = (expected - reference_logprobs(model, tokens[:-1])).abs().mean()
    assert (ours - expected).abs().mean() < 0.1 * cost


@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-edge"])
def test_8_bits_cost_no_more_with_sinks_and_shared_caches(variant, kernels, editable, monkeypatch):
    model, folder = editable(variant)
    store_scales(folder, k_scale=0.05, v_scale=0.02)
    tokens, ours = all_logprobs(
        start(folder, kv_cache_dtype="fp8", **STEP, **kernels), PROMPT, new=6
    )
    exact = reference_logprobs(model, tokens[:-1])
    rounded = with_rounded_cache(model, tokens[:-1], torch.float8_e4m3fn, [0.05, 0.02], monkeypatch)
    assert 0.6 < (ours - exact).abs().median() / (rounded - exact).abs().median() < 1.5


def test_only_an_8_bit_cache_is_scaled_and_it_holds_more(kernels, editable):
    model, folder = editable("llama")
    store_scales(folder, k_scale=1e-6, v_scale=1e-6)
    wide, narrow = (
        start(folder, dtype="float16", kv_cache_dtype=cache, **kernels) for cache in ("auto", "fp8")
    )
    tokens, ours = all_logprobs(wide, PROMPT)
    assert (ours - reference_logprobs(model, tokens[:-1])).abs().mean() < 0.005
    assert 1.9 < plan_of(narrow).cache.num_pages / plan_of(wide).cache.num_pages < 2.1

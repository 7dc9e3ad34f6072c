"""A hybrid gives a request the same bits however the engine comes to compute it."""

import pytest

from stoker import RequestError, SamplingParams
from tests.models.variants import HYBRIDS
from tests.support.checkpoints import random_tokens
from tests.support.internals import plan_of, stats_of
from tests.support.running import DISTINCT_KERNELS, generate, start
from tests.support.tiers import full, slow

SHARED = random_tokens(40)
PROMPTS = [SHARED + random_tokens(length, seed=length) for length in (1, 9, 24, 35)]
PARAMS = SamplingParams(seed=0, max_tokens=50, ignore_eos=True, logprobs=5)
LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "max_mamba_cache_size": 24}


def cases():
    """CI runs one family for each kind of state, and only Qwen's in the quick tier."""
    tiers = {"qwen3.5-moe": [], "lfm3": slow, "nemotron-h": slow, "kimi-linear": slow}
    for variant in (name for name in HYBRIDS if "tuned" not in name):
        yield pytest.param(variant, DISTINCT_KERNELS[0], "bfloat16", marks=tiers.get(variant, full))
        for kernels in DISTINCT_KERNELS:
            yield pytest.param(variant, kernels, "float32", marks=full)


def bits(results):
    steps = (step for result in results for step in result.outputs[0].logprobs)
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]


@pytest.mark.parametrize(("variant", "kernels", "dtype"), [*cases()], indirect=["kernels"])
def test_the_same_bits_in_any_batch_chunking_hit_and_preemption(
    variant, kernels, dtype, checkpoint
):
    folder, settings = checkpoint(variant)[1], LIMITS | kernels | {"dtype": dtype}
    alone = start(folder, enable_prefix_caching=False, threads=1, **settings)
    expected = bits(generate(alone, [prompt], PARAMS)[0] for prompt in PROMPTS)

    chunked = start(folder, max_num_batched_tokens=13, threads=3, **settings)
    assert bits(generate(chunked, PROMPTS, PARAMS)) == expected
    again = generate(chunked, PROMPTS, PARAMS)
    assert all(result.num_cached_tokens for result in again)
    assert bits(again) == expected

    sizes = plan_of(alone).decoder.executables[0].pages
    room = 24 * sizes.slot_bytes + 9 * len(sizes.groups) * sizes.page_bytes
    cramped = start(folder, kv_cache_memory_bytes=room, threads=2, **settings)
    assert bits(generate(cramped, PROMPTS, PARAMS)) == expected
    assert stats_of(cramped).num_preemptions


def test_qwen_refuses_a_picture_by_name(checkpoint):
    llm = start(checkpoint("qwen3.5")[1])
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(RequestError, match="image"):
        llm.chat([{"role": "user", "content": [picture]}], chat_template="{{ messages }}")

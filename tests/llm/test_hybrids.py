"""Tiny hybrids on the real kernels: neither a snapshot nor a want of memory changes a bit."""

import random

import pytest

from stoker import SamplingParams
from tests.support.checkpoints import LINEAR, random_model, save
from tests.support.internals import plan_of, stats_of
from tests.support.running import generate, start
from tests.support.tiers import slow

MODELS = {
    "qwen3.5": ("qwen3_5_text", {}),
    "windows": ("lfm3", {}),
    "no-pages": ("granitemoehybrid", {"layer_types": [LINEAR] * 3}),
}
PARAMS = SamplingParams(n=2, seed=0, max_tokens=40, ignore_eos=True, logprobs=1)


def answers(results):
    return [(each.token_ids, each.logprobs) for result in results for each in result.outputs]


@pytest.mark.parametrize(
    "name", ["qwen3.5", *(pytest.param(name, marks=slow) for name in ("windows", "no-pages"))]
)
def test_hits_preemption_and_sleep_give_the_bits_of_each_request_alone(name, tmp_path):
    family, settings = MODELS[name]
    folder = save(random_model(family, **settings), tmp_path)
    rng = random.Random(0)
    common = rng.choices(range(3, 250), k=70)
    prompts = [common + rng.choices(range(3, 250), k=length) for length in (0, 9, 30, 50)]
    plain = start(folder, enable_prefix_caching=False, max_num_seqs=1, max_model_len=160)
    alone = answers(generate(plain, prompts, PARAMS))

    sizes, groups = plan_of(plain).decoder.footprint.pages, plan_of(plain).cache.groups
    llm = start(
        folder,
        max_model_len=160,
        max_num_batched_tokens=50,
        max_mamba_cache_size=15,
        kv_cache_memory_bytes=15 * sizes.slot_bytes + (10 + 5 * len(groups)) * sizes.page_bytes,
    )
    results = generate(llm, prompts, PARAMS)
    assert answers(results) == alone
    assert min(each.num_cached_tokens for each in results[1:3]) >= 48
    assert bool(stats_of(llm).num_preemptions) == bool(groups)

    llm.sleep()
    llm.wake_up()
    results = generate(llm, prompts[::-1], PARAMS)
    assert answers(results[::-1]) == alone and results[0].num_cached_tokens == 0

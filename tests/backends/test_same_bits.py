"""A token's logits depend on the model and on the tokens before it, and on nothing else."""

from itertools import product

import pytest
import torch

from stoker import LLM, SamplingParams
from tests.support.checkpoints import GEMMA4_MOE, random_model, random_tokens, save
from tests.support.internals import plan_of, stats_of
from tests.support.running import BEST_KERNELS, CPU_KERNELS, generate, start, table
from tests.support.tiers import full, slow

NEW, LONG = 40, 4000
PARAMS = SamplingParams(temperature=1, seed=7, max_tokens=NEW, ignore_eos=True, logprobs=-1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    windows = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
    model = random_model("qwen3", head_dim=32, num_hidden_layers=2, **windows)
    return save(model, tmp_path_factory.mktemp("model"))


def on_every_set(*cases):
    """Each case on each instruction set. CI has the long prompts only on the best."""
    params = []
    for each, case in product(CPU_KERNELS, cases):
        [name] = each.values
        tier = [] if name in BEST_KERNELS else [full if LONG in case else slow]
        params.append(pytest.param(name, *case, marks=[*each.marks, *tier]))
    return params


def bits(result):
    return table(result.outputs[0].logprobs).view(torch.int32).tolist()


@pytest.mark.parametrize(
    ("kernels", "dtype", "length"),
    on_every_set(("bfloat16", LONG), ("bfloat16", 45), ("float16", 45), ("float32", 250)),
    indirect=["kernels"],
)
def test_logits_are_equal_bit_for_bit(folder, kernels, dtype, length):
    def engine(**settings):
        return start(folder, dtype=dtype, logprobs_mode="raw_logits", **kernels | settings)

    check_every_way(engine, length)


@pytest.mark.parametrize(
    ("kernels", "family", "quantization", "cache"),
    on_every_set(
        ("gpt_oss", "int4", "auto"), ("gemma4", "fp8", "fp8"), ("qwen3_moe", "int8", "fp8_e5m2")
    ),
    indirect=["kernels"],
)
def test_so_are_those_of_experts_and_of_few_bits(tmp_path, kernels, family, quantization, cache):
    folder = save(random_model(family, **GEMMA4_MOE if family == "gemma4" else {}), tmp_path)
    usual = kernels | {"quantization": quantization, "kv_cache_dtype": cache, "dtype": "bfloat16"}
    check_every_way(lambda **more: start(folder, logprobs_mode="raw_logits", **usual | more), 130)


def check_every_way(engine, length):
    prompt = random_tokens(length)
    llm = engine(threads=1, max_num_batched_tokens=4096)
    [alone] = generate(llm, [prompt], PARAMS)
    expected = bits(alone)
    assert len(expected) == NEW

    [cached] = generate(llm, [prompt], PARAMS)
    assert cached.num_cached_tokens == (length - 1) // 16 * 16
    assert bits(cached) == expected

    assert bits(*generate(engine(threads=2), [prompt], PARAMS)) == expected
    assert bits(*generate(engine(max_num_batched_tokens=13), [prompt], PARAMS)) == expected

    crowd = [random_tokens(1 + 7 * seed % 90, seed + 1) for seed in range(64)]
    crowd[31] = prompt
    params = [SamplingParams(max_tokens=5 + seed, ignore_eos=True) for seed in range(64)]
    params[31] = PARAMS
    assert bits(generate(engine(max_num_batched_tokens=200), crowd, params)[31]) == expected

    # What was decoded token by token, now read as part of a prompt.
    longer = prompt + alone.outputs[0].token_ids[: NEW - 1]
    assert bits(*generate(engine(), [longer], PARAMS))[0] == expected[-1]


@pytest.mark.parametrize(("kernels", "length"), on_every_set([45], [LONG]), indirect=["kernels"])
def test_logits_are_equal_after_preemption(tmp_path, kernels, length):
    folder = save(random_model("llama", num_hidden_layers=2), tmp_path)
    settings = {"dtype": "bfloat16", "logprobs_mode": "raw_logits", **kernels}
    roomy, prompt = start(folder, **settings), random_tokens(length)
    expected = bits(*generate(roomy, [prompt], PARAMS))

    # Room for both prompts, but not for what they generate. The later one has to give way.
    page_bytes = (64 << 20) // plan_of(roomy).cache.num_pages
    tight = start(
        folder,
        kv_cache_memory_bytes=(length // 16 + 4) * page_bytes,
        max_model_len=length + NEW,
        enable_prefix_caching=False,
        **settings,
    )
    rival = SamplingParams(max_tokens=60, ignore_eos=True)
    _, result = generate(tight, [random_tokens(15, seed=1), prompt], [rival, PARAMS])
    assert stats_of(tight).num_preemptions > 0
    assert bits(result) == expected


@pytest.mark.slow
def test_a_real_model_gives_the_same_answer_in_a_crowd():
    model, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three primary colours are"
    params = SamplingParams(temperature=1, top_p=0.9, seed=1, max_tokens=8, logprobs=20)
    [alone] = LLM(model, threads=1).generate(question, params, use_tqdm=False)
    crowd = [f"{number} is" for number in range(63)]
    llm = LLM(model, max_num_batched_tokens=70)
    assert llm.generate([*crowd, question], params, use_tqdm=False)[-1].outputs == alone.outputs

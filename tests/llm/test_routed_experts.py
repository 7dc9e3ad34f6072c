"""The experts that each token chose, against transformers' routers."""

import base64
import io

import numpy as np
import pytest
import torch

from stoker import LLM, EngineArgs, RequestError, SamplingParams, StartError
from tests.server.harness import CHAT, COMPLETIONS, STOKER, launch
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.tiers import slow

SMALL = {"dtype": "float32", "max_model_len": 128, "threads": 1}
ROUTED = SMALL | {"enable_return_routed_experts": True}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
PROMPT = random_tokens(40)


def chosen(model, tokens):
    """What transformers hands each layer's experts, with zeros for a dense layer."""
    found, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = int(next(filter(str.isdigit, name.split("."))))
            hook = lambda _, given, layer=layer: found.update({layer: given[1]})  # noqa: E731
            hooks.append(module.register_forward_pre_hook(hook))
    with torch.no_grad():
        model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    zeros = torch.zeros_like(found[max(found)])
    layers = range(model.config.get_text_config().num_hidden_layers)
    return np.sort(torch.stack([found.get(each, zeros) for each in layers], 1).numpy())


def check(model, results, start=0):
    for result in results:
        for sample in result.outputs:
            expected = chosen(model, result.prompt_token_ids + sample.token_ids[:-1])
            np.testing.assert_array_equal(np.sort(sample.routed_experts), expected[start:])


def generate(llm, prompts, **options):
    params = SamplingParams(**{"seed": 1, "max_tokens": 6, "ignore_eos": True} | options)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {}),  # whose first layer is dense
        pytest.param("deepseek_v3", {"backend": "torch"}, marks=slow),
        pytest.param("nemotron_h", {}, marks=slow),
        pytest.param(
            "qwen3_moe",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True, "engine_process": True},
            marks=slow,
        ),
    ],
)
def test_experts_are_those_of_transformers(tmp_path, family, options):
    model = random_model(family)
    llm = LLM(save(model, tmp_path), max_num_batched_tokens=24, **ROUTED, **options)
    check(model, generate(llm, [PROMPT, PROMPT[:1]], n=2))
    check(model, generate(llm, [PROMPT], prompt_logprobs=1, routed_experts_prompt_start=5), 5)
    [late] = generate(llm, [PROMPT], n=2, routed_experts_prompt_start=20)
    check(model, [late], 20)
    assert late.num_cached_tokens == 16 or family == "nemotron_h"  # which needs a snapshot there
    for length in (1, 6):
        options = {"n": 2, "max_tokens": length, "routed_experts_prompt_start": 40}
        check(model, generate(llm, [PROMPT], **options), 40)
    with pytest.raises(RequestError, match="at most the prompt's length"):
        generate(llm, [PROMPT], routed_experts_prompt_start=41)


@pytest.mark.parametrize(
    ("backend", "cache_bytes"), [("cpu", 120_000), pytest.param("torch", 80_000, marks=slow)]
)
def test_experts_are_kept_through_preemption_and_drafts(tmp_path, backend, cache_bytes):
    model = random_model("qwen3_moe")
    options = {
        "speculative_config": NGRAM,
        "kv_cache_memory_bytes": cache_bytes,
        "backend": backend,
    }
    llm = LLM(save(model, tmp_path), **ROUTED, **options)
    prompts = [random_tokens(20, seed) for seed in range(3)]
    check(model, generate(llm, prompts, max_tokens=60, allowed_token_ids=[7, 8]))
    counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    assert counts["vllm:num_preemptions"]
    accepted = counts["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < accepted < counts["vllm:spec_decode_num_draft_tokens"]

    a = llm.get_tokenizer().encode("a", add_special_tokens=False)
    [stopped] = generate(llm, [a * 20], max_tokens=60, allowed_token_ids=a, stop="aaa")
    assert stopped.outputs[0].token_ids == a * 3
    check(model, [stopped])


@slow
def test_a_choice_ends_with_its_experts_over_http(tmp_path):
    model = random_model("deepseek_v3")
    config = '{"enable_return_routed_experts": true, "compact_layers": true}'
    flags = "--dtype", "float32", "--aux-output-config", config, "--chat-template", "{{ messages }}"
    asked = {"max_tokens": 5, "seed": 1, "return_token_ids": True, "routed_experts_prompt_start": 3}
    with launch(STOKER, save(model, tmp_path), "--max-model-len", "128", *flags) as server:
        server.wait_until_ready()
        _, plain = server.json(COMPLETIONS, asked | {"prompt": [PROMPT[:9], PROMPT]})["choices"]
        *_, last = server.stream(COMPLETIONS, asked | {"prompt": PROMPT})
        chat = server.json(CHAT, asked | {"messages": [{"role": "user", "content": "hi"}]})
        params = {key: value for key, value in asked.items() if key != "return_token_ids"}
        ids = server.json(
            "/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": params}
        )
        # A route that returns no experts keeps the prefix cache.
        assert server.json("/generate", {"input_ids": PROMPT})["meta_info"]["cached_tokens"] == 32
        other = {"input": "hi", "routed_experts_prompt_start": 3}
        status, refusal = server.request("/v1/responses", other)
    assert status == 400 and b"returns no routed experts" in refusal
    for reply in (last, ids):
        assert reply["choices"][0]["routed_experts"] == plain["routed_experts"]
    for prompt, choice in ((PROMPT, plain), (chat["prompt_token_ids"], chat["choices"][0])):
        experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        expected = chosen(model, prompt + choice["token_ids"][:-1])
        np.testing.assert_array_equal(np.sort(experts), expected[3:, 1:])


def test_options_without_the_flag_say_that_they_have_no_effect(caplog):
    EngineArgs("m", aux_output_config={"compact_layers": True}, enable_return_routed_experts=True)
    assert not caplog.text
    EngineArgs("m", aux_output_config={"compact_layers": True})
    assert "compact_layers has no effect" in caplog.text


def test_what_has_no_experts_is_refused(tmp_path):
    folder = save(random_model("llama"), tmp_path)
    with pytest.raises(StartError, match="a model without routed experts"):
        LLM(folder, **ROUTED)
    with pytest.raises(RequestError, match="needs --enable-return-routed-experts"):
        generate(LLM(folder, **SMALL), [PROMPT], routed_experts_prompt_start=1)

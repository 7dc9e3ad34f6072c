"""Adapters that peft has written give peft's logprobs, in a batch that they share."""

import copy

import pytest
import torch
import transformers

from stoker import SamplingParams, StokerError
from stoker.backends.torch.quantization import decode
from stoker.weights.online_quant import POLICIES
from tests.gpu.conftest import gpu  # noqa: F401
from tests.lora.adapters import ATTENTION, EVERY, PROMPT, Adapter, assert_matches, score, start
from tests.support.checkpoints import GEMMA4_EDGE, SIZES, random_model, reference_logprobs, save
from tests.support.quantized import packed
from tests.support.running import KERNELS, generate
from tests.support.tiers import full, slow


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_three_adapters_and_the_base_model(llama, folder, adapters, kernels):
    assert_matches(start(folder, enable_lora=True, max_loras=3, **kernels), llama, adapters)


@pytest.mark.parametrize("slots", [1, 3])
def test_on_the_device_runner(llama, folder, adapters, gpu, slots):  # noqa: F811
    assert_matches(start(folder, enable_lora=True, max_loras=slots, **gpu), llama, adapters)


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"dtype": "bfloat16", "quantization": "int8"}],
    ids=str,
)
def test_in_fewer_bits(llama, folder, adapters, settings):
    """No adapter is much further from float32 than the base model is."""
    llm = start(folder, enable_lora=True, max_loras=3, **settings)
    results = score(llm, [None, *(each.request for each in adapters)])
    models = [llama, *(each.model for each in adapters)]
    base, *errors = (
        (found - reference_logprobs(model, tokens[:-1])).abs().mean()
        for (tokens, found), model in zip(results, models, strict=True)
    )
    assert max(errors) < 2 * base < 0.1


def test_a_rank_of_several_blocks(llama, folder, adapters, tmp_path):
    wide = Adapter(llama, tmp_path, 9, r=37, lora_alpha=20)
    assert_matches(start(folder, enable_lora=True, max_lora_rank=40), llama, [wide, adapters[0]])


@pytest.mark.parametrize("modules", [["k_proj", "up_proj"], ["v_proj", "gate_proj", "o_proj"]])
def test_slots_on_some_layers_only(llama, folder, tmp_path, modules):
    adapter = Adapter(llama, tmp_path, target_modules=modules)
    assert_matches(start(folder, enable_lora=True, lora_target_modules=modules), llama, [adapter])


LANGUAGE = r".*language_model.*_proj"
FAMILIES = {
    "gpt2": ("gpt2", {}, {"target_modules": "all-linear", "fan_in_fan_out": True}),
    "qwen2, with biases": ("qwen2", {}, {}),
    "qwen3_moe": ("qwen3_moe", {}, {"target_modules": ATTENTION}),
    "gemma3, with its idle tower": ("gemma3", {}, {}),
    "gemma4, whose keys are values": ("gemma4", {}, {"target_modules": LANGUAGE}),
    "gemma4, with shared caches": ("gemma4_text", GEMMA4_EDGE, {"target_modules": "all-linear"}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in FAMILIES), ("gpt2", 2)])
def test_families(tmp_path, name, ranks):
    family, sizes, settings = FAMILIES[name]
    save(model := random_model(family, **sizes), tmp_path)
    adapter = Adapter(model, tmp_path / "adapter", **settings)
    llm = start(tmp_path, enable_lora=True, language_model_only=True, tensor_parallel_size=ranks)
    assert_matches(llm, model, [adapter], 1e-3)


HYBRIDS = {  # each fused tensor, and the narrow matrices
    "qwen3_next": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"],
    "qwen3_5": r".*language_model.*_proj\w*",
    "nemotron_h": ["in_proj", "q_proj", "o_proj"],
    "granitemoehybrid": r".*(_proj|shared_mlp\.\w+_linear)",
    "lfm3": "all-linear",
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {}),
        *(pytest.param(family, {}, marks=slow) for family in [*HYBRIDS][1:]),
        pytest.param("qwen3_next", {"backend": "torch"}, marks=slow),
        pytest.param("qwen3_next", {"tensor_parallel_size": 2}, marks=slow),
        *(pytest.param(name, {"tp_size": 3, "pp_size": 2}, marks=full) for name in HYBRIDS),
    ],
    ids=str,
)
def test_hybrids(tmp_path, family, settings):
    save(model := random_model(family), tmp_path)
    adapter = Adapter(model, tmp_path / "adapter", target_modules=HYBRIDS[family])
    assert_matches(start(tmp_path, enable_lora=True, **settings), model, [adapter], 1e-3)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_latent_attention(tmp_path, ranks):
    save(model := random_model("glm4_moe_lite"), tmp_path)
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    adapter = Adapter(model, tmp_path / "adapter", target_modules=targets)
    llm = start(tmp_path, enable_lora=True, tensor_parallel_size=ranks)
    assert_matches(llm, model, [adapter], 1e-3)
    absorbed = Adapter(model, tmp_path / "absorbed", target_modules=["kv_b_proj"])
    with pytest.raises(StokerError, match=r"add kv_b_proj to --lora-target-modules"):
        score(llm, [absorbed.request])


@slow
def test_an_adapter_and_the_base_model_share_no_snapshot(tmp_path):
    save(model := random_model("nemotron_h"), tmp_path)
    adapter = Adapter(model, tmp_path / "adapter", target_modules=["in_proj"])
    llm, params = start(tmp_path, enable_lora=True), SamplingParams(temperature=0, logprobs=1)
    requests = [None, adapter.request] * 2
    results = [generate(llm, [PROMPT], params, lora_request=each)[0] for each in requests]
    assert [each.num_cached_tokens for each in results] == [0, 0, 16, 16]
    assert results[2].outputs == results[0].outputs != results[1].outputs == results[3].outputs


@pytest.mark.parametrize("pooling", ["CLS", "MEAN"])
def test_an_embedder(tmp_path, pooling):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES | {"initializer_range": 0.1})
    save(model := transformers.BertModel(config, add_pooling_layer=False).eval(), tmp_path)
    adapter = Adapter(model, tmp_path / "adapter", target_modules="all-linear")
    llm = start(tmp_path, enable_lora=True, pooler_config={"pooling_type": pooling})
    prompts = [{"prompt_token_ids": PROMPT}] * 2
    results = llm.embed(prompts, lora_request=[None, adapter.request], use_tqdm=False)
    for result, reference in zip(results, [model, adapter.model], strict=True):
        rows = reference(torch.tensor([PROMPT])).last_hidden_state[0]
        vector = rows[0] if pooling == "CLS" else rows.mean(0)
        found = torch.tensor(result.outputs.embedding)
        assert (found / found.norm() - vector / vector.norm()).abs().max() < 1e-5


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_over_4_bit_weights(llama, folder, adapters, ranks):
    """The reference has the weights that the codes stand for. Two ranks must gather o_proj."""
    rounded, adapted = copy.deepcopy(llama), copy.deepcopy(adapters[0])
    for model in (rounded, adapted.model):
        for name, weight in model.named_parameters():
            if name.removesuffix(".weight").removesuffix(".base_layer").endswith(tuple(EVERY)):
                weight.data = decode(packed(weight.data, POLICIES["bitsandbytes"].layers))
    llm = start(folder, enable_lora=True, quantization="bitsandbytes", tensor_parallel_size=ranks)
    assert_matches(llm, rounded, [adapted])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2, "max_loras": 3},
        {"pipeline_parallel_size": 2, "max_loras": 2},
        {"data_parallel_size": 2},
    ],
    ids=str,
)
def test_over_ranks(llama, folder, adapters, layout):
    assert_matches(start(folder, enable_lora=True, **layout), llama, adapters)

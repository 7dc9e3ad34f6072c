"""Adapters on the head, the embeddings, the experts and absorbed matrices, and DoRA."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stoker import LoRARequest, RequestError
from stoker.loader.lora import base
from tests.gpu.conftest import gpu  # noqa: F401
from tests.lora.adapters import EVERY, Adapter, assert_matches, assert_same, score, start
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import plan_of
from tests.support.quantized import PACKABLE, quantize
from tests.support.running import KERNELS
from tests.support.tiers import full, slow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ENDS = ["embed_tokens", "lm_head"]
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
LATENT = ["q_b_proj", "kv_b_proj", "o_proj"]
DORA = {"use_dora": True}


def on(*modules, **settings):
    return {"target_modules": list(modules), **settings}


# A family, its sizes, and adapters that share a batch.
CASES = {
    "untied": (
        "llama",
        {"tie_word_embeddings": False},
        [on(*ENDS), on(*ENDS, *EVERY, **DORA), on("q_proj")],
    ),
    "tied, with biases": (
        "qwen2",
        {"tie_word_embeddings": True},
        [on("lm_head"), on(*ENDS, *EVERY, **DORA), on(*ENDS, ensure_weight_tying=True)],
    ),
    "scaled embeddings": ("gemma2", {}, [on(*ENDS), on(*ENDS, **DORA)]),
    "transposed": ("gpt2", {}, [on("wte", "c_attn", "c_proj", fan_in_fan_out=True, **DORA)]),
    "experts": (
        "qwen3_moe",
        {},
        [{"target_modules": "all-linear"}, on("q_proj", target_parameters=STACKED[1:]), on(*ENDS)],
    ),
    "mixtral": ("mixtral", {}, [{"target_modules": "all-linear"}]),
    "interleaved experts": ("gpt_oss", {}, [on("q_proj", target_parameters=STACKED)]),
    "flipped experts": (
        "llama4_text",
        {},
        [on("q_proj", target_parameters=STACKED)],
    ),
    "ungated experts": (
        "nemotron_h",
        {},
        [on("q_proj", target_parameters=["experts.up_proj", "experts.down_proj"])],
    ),
    "latent": ("glm4_moe_lite", {}, [{"target_modules": "all-linear"}, on(*LATENT, **DORA)]),
}
MAIN = ("untied", "experts", "latent")
LAYOUTS = [
    {"tensor_parallel_size": 2},
    {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    {"pipeline_parallel_size": 2},
]


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    family, sizes, settings = CASES[request.param]
    save(model := random_model(family, **sizes), folder := tmp_path_factory.mktemp(family))
    adapters = [Adapter(model, folder / f"a{n}", n, **each) for n, each in enumerate(settings, 1)]
    return folder, model, adapters


def serving(folder, adapters, **settings):
    """With the slots that these adapters need."""
    modules = {each.request.lora_name: each.folder for each in adapters}
    return start(folder, lora_modules=modules, **settings)


@pytest.mark.parametrize(
    "case", [x if x in MAIN else pytest.param(x, marks=slow) for x in CASES], indirect=True
)
def test_against_peft(case, monkeypatch):
    folder, model, adapters = case
    monkeypatch.setattr(base, "CHUNK_ROWS", 48)
    assert_matches(serving(folder, adapters), model, adapters)


@pytest.mark.parametrize("case", [*MAIN[:2], pytest.param("latent", marks=slow)], indirect=True)
def test_bits_depend_on_neither_the_batch_nor_the_slot(case):
    folder, _, adapters = case
    settings = {"dtype": "bfloat16", "enable_prefix_caching": False}
    requests = [None, *(each.request for each in adapters)]
    prompts = [random_tokens(9 + 5 * number) for number in range(len(requests))]
    together = score(serving(folder, adapters, **settings), requests, prompts)
    narrow = serving(
        folder, adapters, max_loras=1, max_num_batched_tokens=7, max_num_seqs=1, **settings
    )
    assert_same(score(narrow, requests, prompts), together)
    assert_same(score(start(folder, **settings), [None], prompts[:1]), together[:1])


@full
@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("case", MAIN, indirect=True)
def test_on_each_set_of_kernels(case, kernels):
    folder, model, adapters = case
    assert_matches(serving(folder, adapters, **kernels), model, adapters)


@pytest.mark.parametrize(
    "gpu", [pytest.param("plain", marks=slow), pytest.param("triton", marks=full)], indirect=True
)
@pytest.mark.parametrize("case", MAIN, indirect=True)
def test_on_the_device_runner(case, gpu):  # noqa: F811
    folder, model, adapters = case
    assert_matches(serving(folder, adapters, **gpu), model, adapters)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param(name, layout, marks=slow if at == number else full)
        for number, name in enumerate([*MAIN, "tied, with biases", "interleaved experts"])
        for at, layout in enumerate(LAYOUTS)
    ],
    indirect=["case"],
    ids=str,
)
def test_over_ranks(case, layout):
    folder, model, adapters = case
    assert_matches(serving(folder, adapters, **layout), model, adapters)


@pytest.mark.parametrize("case", ["experts"], indirect=True)
def test_experts_one_by_one(case, tmp_path):
    """As peft saves them under transformers 4. Here it also reads them, and stacks them."""
    folder, model, _ = case
    config, tensors = model.config, {}
    sizes = config.hidden_size, config.moe_intermediate_size
    torch.manual_seed(0)
    for name, layer in model.named_modules():
        for expert in range(layer.num_experts if name.endswith(".experts") else 0):
            for part in ("gate_proj", "up_proj", "down_proj"):
                inputs, outputs = sizes[:: -1 if part == "down_proj" else 1]
                module = f"base_model.model.{name}.{expert}.{part}"
                tensors[f"{module}.lora_A.weight"] = torch.randn(3, inputs) / 5
                tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, 3) / 5
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=EVERY[4:]).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    adapter = copy.copy(case[2][0])
    adapter.model = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path).eval()
    adapter.request = LoRARequest("single", 9, tmp_path)
    llm = start(folder, enable_lora=True, lora_target_modules="experts")
    assert_matches(llm, model, [adapter])


@slow
def test_whole_layers_are_taken_if_they_are_the_models(llama, folder, tmp_path):
    llm = start(folder, enable_lora=True, lora_target_modules="all", dtype="float32")
    saved = Adapter(llama, tmp_path / "saved", 1, target_modules=ENDS)
    saved.model.save_pretrained(saved.folder, save_embedding_layers=True)
    kept = Adapter(llama, tmp_path / "kept", 2, modules_to_save=ENDS)
    assert_matches(llm, llama, [saved, kept])
    for adapter, name in [(saved, "lm_head.base_layer"), (kept, "model.embed_tokens")]:
        path, name = adapter.folder / "adapter_model.safetensors", f"base_model.model.{name}.weight"
        tensors = {key: each.clone() for key, each in load_file(path).items()}
        tensors[name][-1, -1] += 0.01
        save_file(tensors, path)
        with pytest.raises(RequestError, match=f"holds '{name}', which differs from the model's"):
            score(llm, [LoRARequest("changed", 3, adapter.folder)])


@pytest.mark.parametrize("case", ["experts"], indirect=True)
def test_what_no_adapter_needs_has_no_slots(case):
    folder, _, adapters = case
    llm = start(folder, enable_lora=True)
    with pytest.raises(RequestError, match="add experts to --lora-target-modules"):
        score(llm, [adapters[1].request])
    assert "on all-linear experts:" in plan_of(serving(folder, adapters[1:2])).summary["lora"]


@pytest.mark.parametrize(
    "writer", [pytest.param("gptq-desc-act", marks=slow), pytest.param("fp8", marks=full)]
)
def test_dora_over_a_quantised_checkpoint(tmp_path, writer, monkeypatch):
    """Its norms are those of the weights that the codes stand for."""
    monkeypatch.setattr(base, "CHUNK_ROWS", 128)
    save(random_model("llama", **PACKABLE), folder := tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(quantize(folder, writer))
    adapters = [Adapter(model, tmp_path / "adapter", **DORA)]
    assert_matches(serving(folder, adapters), model, adapters)


def test_dora_needs_the_checkpoints_weights(llama, folder, tmp_path):
    request = Adapter(llama, tmp_path, **DORA).request
    with pytest.raises(RequestError, match="DoRA needs the checkpoint's weights"):
        score(start(folder, enable_lora=True, enable_dora=True, load_format="dummy"), [request])
    with pytest.raises(RequestError, match="slots for DoRA takes no new weights"):
        start(folder, enable_lora=True, enable_dora=True).update_weights(folder)

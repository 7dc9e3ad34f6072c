"""A bad adapter is refused by name, and the engine goes on."""

import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker import EngineArgs, LoRARequest, RequestError, StartError
from stoker.config.lora import LoraModule
from tests.lora.adapters import Adapter, assert_same, edit_config, score, start
from tests.support.checkpoints import random_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(folder):
    return start(folder, enable_lora=True, dtype="float16")


@pytest.fixture
def own(adapters, tmp_path):
    return shutil.copytree(adapters[0].folder, tmp_path / "own")


@pytest.fixture(scope="module")
def refuses(llm, adapters):
    def check(path, message):
        with pytest.raises(RequestError, match=f"^The adapter 'bad': .*{message}"):
            score(llm, [LoRARequest("bad", 1, path)])

    before = score(llm, [adapters[0].request])
    yield check
    assert_same(score(llm, [adapters[0].request]), before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "by DoRA, .* start with --enable-dora"),
        ({"modules_to_save": ["model.norm"]}, "holds '.*model.norm.weight', and a slot has no"),
        ({"trainable_token_indices": [5]}, "uses trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"target_modules": ["lm_head"]}, "adapts 'lm_head', .* add lm_head to --lora-target"),
        ({"target_modules": ["embed_tokens"]}, "add embed_tokens to --lora-target-modules"),
        ({"r": 17}, "start with --max-lora-rank 17"),
    ],
    ids=str,
)
def test_a_feature_of_peft(llama, refuses, tmp_path, settings, message):
    refuses(Adapter(llama, tmp_path, **settings).folder, message)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"intermediate_size": 96}, r"down_proj.lora_A.weight' is \[5, 96\], .* \[5, 100\]"),
        ({"num_hidden_layers": 4}, "adapts 'model.layers.3.mlp.down_proj'"),
    ],
    ids=str,
)
def test_another_models_adapter(refuses, tmp_path, sizes, message):
    refuses(Adapter(random_model("llama", **sizes), tmp_path).folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type must be LORA, but is "IA3"'),
        ({"bias": "all", "lora_bias": True}, "uses bias and lora_bias"),
        ({"alora_invocation_tokens": [4]}, "uses alora_invocation_tokens"),
        ({"use_tomorrows_variant": True}, "uses use_tomorrows_variant"),
        ({"r": 4}, r"is \[5, 100\], .* \[4, 100\]"),
        ({"r": "5"}, "r must be a whole number"),
        ({"lora_alpha": None}, "lacks lora_alpha"),
        ({"lora_alpha": 1e9}, "too large for float16"),
        ({"rank_pattern": {"(": 5}}, "not a usable regular expression"),
        ({"alpha_pattern": [1]}, "alpha_pattern must be an object"),
    ],
    ids=str,
)
def test_a_config(refuses, own, changes, message):
    edit_config(own, **changes)
    refuses(own, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "has lora_A of .* not what LoRA needs"),
        ({f"{Q}.lora_A.weight": torch.full((5, 72), torch.nan)}, "holds NaN"),
        ({f"{Q}.lora_A.weight": torch.ones(5, 72, dtype=torch.int8)}, "is int8"),
        ({f"{Q}.lora_A.other.weight": torch.ones(5, 72)}, "holds both"),
    ],
    ids=range(4),
)
def test_tensors(refuses, own, changes, message):
    path = own / "adapter_model.safetensors"
    tensors = {name: x.clone() for name, x in (load_file(path) | changes).items() if x is not None}
    save_file(tensors, path)
    refuses(own, message)


def test_files(refuses, own):
    weights = own / "adapter_model.safetensors"
    refuses(weights, "is not a folder")
    refuses(own / ("long" * 100), "is not a folder")
    refuses("", "is not a folder")
    refuses(own.parent, f"has no adapter_config.json.*such as .*{own.name}")
    weights.write_bytes(weights.read_bytes()[:-1])
    refuses(own, "is cut short")
    weights.rename(own / "adapter_model.bin")
    refuses(own, "pickles such as adapter_model.bin are never read")


def test_a_config_as_an_editor_saves_it(llm, adapters, own):
    text = json.dumps({"r": 5.0, "lora_alpha": 3}, indent=1).replace("\n", "\r\n")
    (own / "adapter_config.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert_same(score(llm, [LoRARequest("own", 1, own)]), score(llm, [adapters[0].request]))


def test_requests(llm, folder, adapters):
    with pytest.raises(RequestError, match="enable_lora=True"):
        score(start(folder), [adapters[0].request])
    with pytest.raises(RequestError, match="2 entries for 1 prompts"):
        llm.generate("a", lora_request=[None, None])
    with pytest.raises(RequestError, match="lora_request must be a LoRARequest"):
        llm.generate("a", lora_request="plain")
    with pytest.raises(RequestError, match="lora_int_id must be a whole number from 1"):
        LoRARequest("plain", 0, "path")


def test_a_start_names_every_problem(folder, adapters, own):
    edit_config(own, use_dora=True)
    modules = {"dora": own, "plain": adapters[0].folder}
    with pytest.raises(StartError) as caught:
        start(folder, lora_modules=modules, lora_target_modules="q_proj,norm")
    head, dora, plain = caught.value.problems
    assert head.startswith("--lora-target-modules names 'norm'")
    assert dora.startswith("The adapter 'dora': It has") and "not what DoRA needs" in dora
    assert "which has no slots: add all-linear to --lora-target-modules" in plain


@pytest.mark.parametrize(
    ("given", "module"),
    [
        ("a=b=c", ("a", "b=c")),
        (["org/name"], ("org/name", "org/name")),
        ({"a": "b"}, ("a", "b")),
        ('{"name": "a", "path": "b", "base_model_name": "c"}', ("a", "b", "c")),
        ([{"lora_name": "a", "lora_path": "b", "pinned": True}], ("a", "b")),
    ],
)
def test_the_forms_of_lora_modules(given, module):
    args = EngineArgs("m", lora_paths=given)
    assert (args.enable_lora, args.lora_modules) == (True, [LoraModule(*module)])


@pytest.mark.parametrize("given", ["a=", "=b", ["a=b", "a=c"], '{"name": "a"}', "{", 5])
def test_lora_modules_that_make_no_sense(given):
    with pytest.raises(StartError, match="lora_modules must be name=path"):
        EngineArgs("m", lora_modules=given)

"""An adapter_config.json that was edited after saving, against what peft makes of it."""

import copy
import shutil

import peft
import pytest

from stoker import LoRARequest, RequestError
from tests.lora.adapters import assert_matches, edit_config, score, start


@pytest.fixture(scope="module")
def llm(folder):
    return start(folder, enable_lora=True)


@pytest.fixture
def edited(adapters, tmp_path):
    def make(**changes):
        adapter = copy.copy(adapters[0])
        adapter.folder = shutil.copytree(adapter.folder, tmp_path / "edited")
        adapter.request = LoRARequest(str(tmp_path), 1, adapter.folder)
        edit_config(adapter.folder, **changes)
        return adapter

    return make


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["q_proj", "mlp.up_proj"]},
        {"target_modules": r"(?i).*\.[02]\..*\.V_PROJ|.*down"},
        {"exclude_modules": ["model.layers.0.self_attn.q_proj", "up_proj"]},
        {"exclude_modules": ".*mlp.*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1, 2], "layers_pattern": ["h", "layers"]},
    ],
    ids=str,
)
def test_the_config_chooses_among_the_stored_modules(changes, edited, llm, llama, caplog):
    adapter = edited(**changes)
    adapter.model = peft.PeftModel.from_pretrained(copy.deepcopy(llama), adapter.folder).eval()
    assert_matches(llm, llama, [adapter])
    assert "so those are not applied" in caplog.text


def test_a_pattern_may_spell_the_modules_in_another_way(edited, llm, llama):
    assert_matches(llm, llama, [edited(target_modules=r"layers\..*_proj")])


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"target_modules": ["c_attn"]}, "leave out all that it holds"),
        ({"target_modules": 5}, "target_modules must be a list"),
        ({"layers_to_transform": "0"}, "layers_to_transform must be"),
        ({"kasa_config": {}}, "uses kasa_config"),
        ({"init_lora_weights": "tomorrows"}, "init_lora_weights is 'tomorrows'"),
    ],
    ids=str,
)
def test_a_key_is_refused(changes, sentence, edited, llm):
    with pytest.raises(RequestError, match=sentence):
        score(llm, [edited(**changes).request])


def test_an_adapter_in_the_models_folder_is_named(folder, adapters, tmp_path, caplog):
    for part in (folder, adapters[0].folder):
        shutil.copytree(part, tmp_path, dirs_exist_ok=True)
    start(tmp_path)
    assert "also holds an adapter, which is not applied" in caplog.text

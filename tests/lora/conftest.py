import pytest

from tests.lora.adapters import Adapter
from tests.support.checkpoints import random_model, save


@pytest.fixture(scope="session")
def llama():
    return random_model("llama")


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    save(llama, folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="session")
def adapters(llama, tmp_path_factory):
    """Of three ranks, on different layers, and with each of peft's ways to set a scale."""
    root = tmp_path_factory.mktemp("adapters")
    patterns = {
        "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.down_proj": 16},
        "alpha_pattern": {"^model.layers.2.self_attn.o_proj": 11},
    }
    some = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0, 2]}
    return [
        Adapter(llama, root / "plain", 1),
        Adapter(llama, root / "patterns", 2, **patterns),
        Adapter(llama, root / "some", 3, r=9, use_rslora=True, **some),
    ]

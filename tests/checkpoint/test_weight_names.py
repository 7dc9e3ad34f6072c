"""Which of a folder's files are the weights."""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from stoker import StartError
from stoker.checkpoint.hf import HfCheckpoint
from tests.support.checkpoints import edit_config

NORM = "model.norm.weight"


def test_the_config_may_name_them(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {NORM: tensors[NORM] + 1}, folder / "tuned.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")
    expected = AutoModelForCausalLM.from_pretrained(folder).get_parameter(NORM)
    assert (
        HfCheckpoint(str(folder)).weights.open().read(NORM).float32().tolist() == expected.tolist()
    )


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("absent.safetensors", "transformers_weights must be"),
        ("config.json", "transformers_weights must be"),
        ("../model/model.safetensors", "outside the model's folder"),
    ],
)
def test_a_name_that_gives_no_weights(folder, name, sentence):
    edit_config(folder, transformers_weights=name)
    with pytest.raises(StartError, match=sentence):
        HfCheckpoint(str(folder)).weights.open()

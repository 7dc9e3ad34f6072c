"""A hub cache that was filled by a program that never looked for `modules.json`."""

from contextlib import suppress

import pytest
from transformers import AutoModel, AutoModelForCausalLM

from stoker import EngineArgs, StartError
from stoker.checkpoint.hub import HubRepository, UnavailableError
from stoker.loader.start import plan_model
from tests.checkpoint.fake_hub import COMMIT
from tests.pooling.tiny import write
from tests.support.checkpoints import edit_config


@pytest.mark.parametrize(
    ("saved_as", "flags", "asks"),
    [
        (AutoModelForCausalLM, {}, False),
        (AutoModelForCausalLM, {"runner": "pooling"}, True),
        (AutoModel, {}, True),  # as Qwen3-Embedding is
    ],
)
def test_only_an_embedder_asks_the_hub(tmp_path, monkeypatch, caplog, saved_as, flags, asks):
    write(folder := tmp_path / "models--org--tiny/snapshots" / COMMIT, "llama", saved_as)
    edit_config(folder, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    (folder / "generation_config.json").write_text("{}")
    asked = []

    def download(_, names):
        asked.extend(names)
        raise UnavailableError("There is no hub.")

    monkeypatch.setattr(HubRepository, "_download", download)
    args = EngineArgs("org/tiny", revision=COMMIT, download_dir=str(tmp_path), **flags)
    with suppress(StartError):  # without its modules, that embedder lacks the weights to generate
        plan_model(args)
    assert asked == ["modules.json"] * asks
    assert ("modules.json" in caplog.text) == asks

"""A folder that was made to do harm is refused before it can."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from stoker.checkpoint import patterns
from stoker.checkpoint.hf import HfCheckpoint
from stoker.checkpoint.module_list import list_modules
from stoker.checkpoint.sentence_modules import read_modules
from stoker.errors import RequestError, StartError
from stoker.loader.lora.peft import PeftConfig
from tests.checkpoint.folders import edit_tensors, refused
from tests.support.checkpoints import edit_config, random_model, random_tokens, save
from tests.support.running import all_logprobs, start

INDEX = "model.safetensors.index.json"
BACKTRACKS = r"((\w|\w\w|.)+)+\1(?<=!)"


def name_the_weights(folder, *names):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(names))}))
    return (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")


@pytest.mark.parametrize(
    ("names", "sentence"),
    [
        (["../outside.safetensors"], "outside the model's folder"),
        (["/outside.safetensors"], "outside the model's folder"),
        (["link"], "link leads to .* outside the model's folder"),
        (["up/outside.safetensors"], "leads to .* outside the model's folder"),
        (["a\0b"], "not the name of a file"),
        (["\ud800"], "not the name of a file"),
        (["a" * 300], "not the name of a file"),
        (["."], "not a regular file"),
        (["gone.safetensors"], "is missing"),
        ([], "weight_map must be a map of tensors to between 1 and"),
        (map(str, range(5000)), "weight_map must be a map of tensors to between 1 and"),
    ],
)
def test_an_index_names_only_files_of_the_folder(folder, names, sentence):
    (folder / "link").symlink_to(name_the_weights(folder, *names))
    (folder / "up").symlink_to("..")
    refused(folder, sentence)


@pytest.mark.parametrize("place", ["models--org--name/blobs/0123", f"blobs/ab/{'ab' * 32}"])
def test_links_into_a_hub_cache_work(folder, tmp_path, place):
    (blob := tmp_path / "hub" / place).parent.mkdir(parents=True)
    (folder / "part").symlink_to(name_the_weights(folder, "part", "./part").rename(blob))
    assert "model.norm.weight" in HfCheckpoint(str(folder)).weights.open().tensors


def test_a_folder_of_links_to_another_works(folder, tmp_path):
    name_the_weights(folder, "part").rename(folder / "part")
    (links := tmp_path / "links").mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    assert "model.norm.weight" in HfCheckpoint(str(links)).weights.open().tensors


@pytest.mark.parametrize("place", ["../elsewhere", "link"])
def test_modules_lie_in_the_folder(folder, tmp_path, place):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "config.json").write_text('{"pooling_mode": "mean"}')
    (folder / "link").symlink_to(elsewhere)
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": place}]
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartError, match="outside the model's folder"):
        read_modules(files := HfCheckpoint(str(folder)), list_modules(files))


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_only_regular_files_are_opened(folder, name, make):
    (folder / name).unlink()
    make(folder / name)
    refused(folder, f"{name}: it is not a regular file")


def test_a_config_has_a_size_and_a_depth(folder):
    edit_config(folder, hidden_size=json.loads("[" * 64 + "]" * 64))
    refused(folder, "config.json is nested more than 64 levels")
    os.truncate(folder / "config.json", 17 << 20)
    refused(folder, "config.json has 17 MiB, and at most 16 MiB")


def test_code_in_a_folder_never_runs(original, folder):
    (folder / "code.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "code.A", "AutoModelForCausalLM": "code.B"})
    llms = start(folder, trust_remote_code=True), start(original)
    assert torch.equal(*(all_logprobs(llm, random_tokens(9))[1] for llm in llms))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        (
            {"model_type": "qwen3_moe", "num_hidden_layers": 512, "num_experts": 1024},
            "524,288 experts in all layers",
        ),
        ({"num_attention_heads": 2**30, "head_dim": 8}, r"q_proj.weight \[8589934592, 72\]"),
        ({"vocab_size": 2**31 - 1}, "no side may be longer than 1,048,576"),
    ],
)
def test_sizes_have_limits_together(folder, changes, sentence):
    edit_config(folder, **changes)
    refused(folder, sentence)


@pytest.mark.parametrize(
    ("pattern", "sentence"),
    [
        (BACKTRACKS, "take more than 0.1 seconds"),
        ("((a{999}){999}){999}", "it is too long"),
        ("(", "is not a usable regular expression"),
    ],
)
def test_a_pattern_cannot_hang_a_start_or_a_server(folder, monkeypatch, pattern, sentence):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    settings = {"quant_method": "compressed-tensors", "ignore": [f"re:{pattern}"]}
    edit_config(folder, quantization_config=settings)
    refused(folder, sentence, load_format="dummy")
    with pytest.raises(StartError, match=sentence):
        PeftConfig({"r": 8, "rank_pattern": {pattern: 4}}).rank("model.layers.0.self_attn.q_proj")


def test_tensors_may_not_share_bytes(folder):
    path = folder / "model.safetensors"
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, path)
    path.write_bytes(path.read_bytes().replace(b"[4,8]", b"[0,4]")[:-4])
    refused(folder, "a gap or an overlap before 'b'")


def test_a_tokenizer_may_know_more_tokens_than_the_model(tmp_path):
    llm = start(save(random_model("llama", vocab_size=20), tmp_path))
    with pytest.raises(RequestError, match="prompt"):
        llm.generate("beyond the embedding", use_tqdm=False)


def test_weights_that_are_not_numbers_end_a_request_and_not_the_process(tmp_path, caplog):
    folder = save(random_model("qwen3_moe"), tmp_path)
    edit_tensors(folder, {"model.layers.0.mlp.gate.weight": torch.full((5, 72), torch.nan)})
    [result] = start(folder).generate([random_tokens(9)], use_tqdm=False)
    assert result.outputs[0].finish_reason == "error"
    assert "logits are not finite" in caplog.text


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("change", ["cut", "rewritten", "replaced"])
def test_a_file_that_changes_before_it_is_all_read_is_refused(folder, original, change, when):
    files, path = HfCheckpoint(str(folder)).weights.open(), folder / "model.safetensors"
    if when == "during":
        files.read("model.norm.weight")
    if change == "cut":
        os.truncate(path, 100)
    elif change == "rewritten":
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"else")
    else:
        shutil.copy(original / path.name, folder / "new").replace(path)
    with pytest.raises(StartError, match=r"model\.safetensors changed while it was read"):
        files.release() if when == "during" else files.read("model.norm.weight")


@pytest.mark.parametrize("kernels", ["auto", "torch"], indirect=True)
def test_a_running_model_needs_its_files_no_more(folder, kernels):
    llm = start(folder, **kernels)
    expected = all_logprobs(llm, random_tokens(9))[1]
    for path in folder.iterdir():
        path.write_bytes(b"")
    assert torch.equal(all_logprobs(llm, random_tokens(9))[1], expected)

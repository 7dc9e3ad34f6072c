"""A damaged or unsupported checkpoint ends in a sentence that names the cause."""

import pytest
import torch

from stoker.config.engine import EngineArgs
from stoker.loader.start import plan_model
from tests.checkpoint.folders import edit_tensors, refused
from tests.support.checkpoints import edit_config, random_model, random_tokens, save
from tests.support.internals import plan_of
from tests.support.running import all_logprobs, start

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"model_type": "mamba"}, "type 'mamba' are not supported"),
        ({"model_type": None}, "lacks model_type"),
        ({"hidden_size": "72"}, 'hidden_size must be a whole number from 1, but is "72"'),
        ({"num_key_value_heads": 4}, "num_key_value_heads must be a divisor"),
        ({"hidden_act": "relu6"}, 'hidden_act must be one of .* but is "relu6"'),
        ({"rope_scaling": {"type": "dynamic"}}, 'rope_type must be one of .* "dynamic"'),
        ({"rope_scaling": {"type": "yarn"}}, "lacks factor"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ({"num_hidden_layers": 4}, r"model.layers.3.\S+ is missing \(and 8 more"),
        ({"num_hidden_layers": 2}, r"model.layers.2.\S+ is not part of the model"),
        ({"intermediate_size": 96}, r"has the shape \[100, 72\] instead of \[96, 72\]"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_bad_config(folder, changes, sentence):
    edit_config(folder, **changes)
    refused(folder, sentence)


@pytest.mark.parametrize(
    ("name", "damage", "sentence"),
    [
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"9" * 5000, "config.json (is not valid|must hold a) JSON"),
        ("generation_config.json", lambda data: b"", "generation_config.json is empty"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("model.safetensors", lambda data: data[:-1], "is cut short"),
        ("config.json", lambda data: LFS_POINTER, "config.json is a Git LFS pointer"),
        ("tokenizer.json", lambda data: LFS_POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", lambda data: data[:-40], "tokenizer.json is damaged, or cut short"),
        ("model.safetensors", lambda data: data + b"!", "is too long"),
        ("model.safetensors", lambda data: b"", "not a valid safetensors file"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "not a valid safetensors"),
        ("model.safetensors", lambda data: data.replace(b"[72]", b"[99]"), "does not match its"),
        ("model.safetensors", lambda data: data.replace(b"[72]", b"[-1]"), "whole numbers"),
        ("model.safetensors", lambda data: LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_damaged_file(folder, name, damage, sentence):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    refused(folder, sentence)


def test_wrong_places(folder):
    refused(folder / "absent", "does not exist")
    refused(folder / "config.json", "is a file: give the folder")
    refused(folder.parent, "has no config.json")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "only safetensors and GGUF files are read")
    (folder / "config.json").rename(folder / "adapter_config.json")
    refused(folder, "is an adapter: give its base model")


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_snapshot_that_was_copied_without_its_blobs(folder, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../../blobs/0123")
    refused(folder, f"{name} is a link to a file that is not there")


def test_many_files_with_one_fault_make_one_sentence(tmp_path):
    folder = save(random_model("llama"), tmp_path, max_shard_size="100KB")
    cut, *pointers = sorted(folder.glob("*.safetensors"))
    cut.write_bytes(cut.read_bytes()[:-1])
    for shard in pointers:
        shard.write_bytes(LFS_POINTER)
    about_cut, about_pointers = refused(folder, "^2 problems")
    assert f"{cut} is cut short" in about_cut
    assert about_pointers.startswith(f"{pointers[0]} is a Git LFS pointer")
    assert about_pointers.endswith(f"{pointers[2].name} and {len(pointers) - 3} more.")


def test_all_problems_are_found_in_one_start(folder):
    edit_tensors(folder, {"model.norm.weight": None, "stray.weight": torch.ones(1)})
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    (folder / "tokenizer.json").unlink()
    settings = {
        "max_model_len": 5000,
        "kv_cache_memory_bytes": "900T",
        "override_generation_config": {"top_p": 7},
        "speculative_config": {"model": str(folder / "absent")},
    }
    problems = refused(folder, "^8 problems", **settings)
    causes = [
        *("is cut short", "no tokenizer.json", "model.norm.weight is missing", "stray.weight"),
        *("The draft model: ", "--max-model-len 5000", "--kv-cache-memory-bytes asks", "top_p"),
    ]
    assert [sum(cause in problem for problem in problems) for cause in causes] == [1] * 8


def test_a_wrong_quantization_flag_does_not_hide_the_rest(folder):
    about_flag, about_length = refused(
        folder, "^2 problems", quantization="awq", max_model_len=5000
    )
    assert "--quantization awq" in about_flag
    assert "--max-model-len 5000" in about_length


def test_whole_numbers_may_have_a_point(folder):
    edit_config(folder, hidden_size=72.0, eos_token_id=[7.0])
    assert plan_model(EngineArgs(str(folder))).eos_token_ids == {2, 7}


def test_a_bad_config_does_not_hide_a_bad_file(folder):
    edit_config(folder, hidden_act="relu6")
    (folder / "model.safetensors").write_bytes(LFS_POINTER)
    refused(folder, "relu6.*\n.*Git LFS pointer")


def test_a_draft_model_needs_the_same_vocabulary(folder, tmp_path):
    draft = save(random_model("llama", vocab_size=320), tmp_path / "draft")
    refused(folder, "has 320 tokens and the model's has 301", speculative_model=draft)


def test_learned_positions_end_where_they_end(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    folder = save(random_model("gpt2"), tmp_path)
    refused(folder, "has weights for no further position", max_model_len=5000)


def test_integer_weights_are_refused(folder):
    edit_tensors(folder, {"model.norm.weight": torch.ones(72, dtype=torch.int8)})
    refused(folder, "model.norm.weight is int8")


def test_a_context_beyond_the_models_needs_consent(folder, monkeypatch):
    refused(folder, "more than this model's 4096 tokens", max_model_len=5000)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert plan_of(start(folder, max_model_len=5000)).limits.max_context == 5000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_harmless_oddities_change_nothing(original, folder, encoding):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)})
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    (folder / "._weights.safetensors").write_bytes(b"\0\5\26\7")
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    ours, expected = (all_logprobs(start(each), random_tokens(9))[1] for each in (folder, original))
    assert torch.equal(ours, expected)

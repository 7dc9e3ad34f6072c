"""A config that ties the head, beside files that hold one."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from stoker import RequestError, StartError
from stoker.checkpoint import copies, weight_cache
from tests.checkpoint.fake_hub import FakeHub
from tests.lora.adapters import Adapter, assert_matches
from tests.models.variants import PROMPT, TOLERANCE, errors
from tests.support.checkpoints import edit_config, random_model, rewrite_tensors, save
from tests.support.internals import plan_of
from tests.support.quantized import PACKABLE, quantize
from tests.support.running import all_logprobs, start

LLAMA, HEAD, TABLE = "llama-tied-biased", "lm_head.weight", "model.embed_tokens.weight"


def with_head(folder, change, name=HEAD):
    def add(tensors):
        [table] = (key for key in tensors if key.endswith(("embed_tokens.weight", "wte.weight")))
        return tensors | {name: change(tensors[table].clone())}

    return rewrite_tensors(folder, add)


def last_row_differs(table):
    table[-1] = table[7] * 3
    return table


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def parameters(folder, **settings):
    return plan_of(start(folder, **settings)).decoder.parameters


@pytest.mark.parametrize(
    ("variant", "name", "settings"),
    [
        (LLAMA, HEAD, {}),
        ("gpt2", HEAD, {"backend": "torch"}),
        ("gemma3", "language_model.lm_head.weight", {}),
        ("gemma4-edge", HEAD, {}),
        pytest.param(LLAMA, HEAD, {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(LLAMA, HEAD, {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_head_that_differs_is_used(variant, name, settings, editable, caplog):
    tied, folder = editable(variant)
    with_head(folder, last_row_differs, name)
    assert errors(reference(folder), folder, **settings).max() < TOLERANCE
    assert f"the stored {name} differs" in caplog.text
    assert errors(tied, folder, hf_overrides={"tie_word_embeddings": True}).max() < TOLERANCE
    assert "no effect" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_copy_is_not_loaded(dtype, editable, caplog):
    _, folder = editable(LLAMA)
    rewrite_tensors(folder, lambda tensors: {k: v.bfloat16() for k, v in tensors.items()})
    without = parameters(folder)
    assert parameters(with_head(folder, lambda table: table.to(dtype))) == without
    assert "differs" not in caplog.text


def test_a_head_alone_is_both_ends(editable):
    model, folder = editable(LLAMA)
    rewrite_tensors(folder, lambda tensors: {HEAD: tensors.pop(TABLE)} | tensors)
    assert errors(model, folder).max() < TOLERANCE
    start(folder).update_weights(model.state_dict())


def test_a_head_of_another_shape_is_refused(editable):
    with pytest.raises(StartError, match=r"lm_head.weight has the shape \[300, 72\]"):
        start(with_head(editable(LLAMA)[1], lambda table: table[:-1]))


def test_a_quantised_head_is_used(tmp_path):
    folder = save(random_model("llama", **PACKABLE), tmp_path / "model")
    twin = quantize(folder, "gptq", only="lm_head", lm_head=True)
    edit_config(folder, tie_word_embeddings=True)
    assert errors(reference(twin), folder).max() < TOLERANCE


def test_an_adapter_runs_before_the_stored_head(editable, tmp_path):
    folder = with_head(editable(LLAMA)[1], last_row_differs)
    model = reference(folder)
    assert_matches(start(folder, enable_lora=True), model, [Adapter(model, tmp_path / "adapter")])


def test_the_verdict_is_remembered_until_the_file_changes(editable, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    for module in (copies, weight_cache):
        monkeypatch.setattr(module, "SMALLEST_BYTES", 0)
    _, folder = editable(LLAMA)
    for change in (torch.clone, last_row_differs):
        expected = reference(with_head(folder, change))
        assert errors(expected, folder).max() < TOLERANCE
        with monkeypatch.context() as patch:
            patch.setattr(copies, "_blocks", None)
            assert errors(expected, folder).max() < TOLERANCE


def test_an_update_cannot_part_the_ends(editable):
    _, folder = editable(LLAMA)
    llm = start(folder)
    before = all_logprobs(llm, PROMPT)[1]
    tensors = load_file(with_head(folder, last_row_differs) / "model.safetensors")
    sentence = "differ, but this model was started with them tied"
    for update in (folder, tensors):
        with pytest.raises(RequestError, match=sentence):
            llm.update_weights(update)
        assert torch.equal(all_logprobs(llm, PROMPT)[1], before)
    with pytest.raises(RequestError, match=sentence):
        llm.update_weights(iter(tensors.items()))
    table = tensors[TABLE].bfloat16()
    llm.update_weights(iter((tensors | {TABLE: table, HEAD: table.float()}).items()))


def test_an_update_reaches_a_head_that_differs(editable):
    folder = with_head(editable(LLAMA)[1], last_row_differs)
    llm = start(folder)
    llm.update_weights(with_head(folder, lambda table: table.flip(0)))
    assert torch.equal(all_logprobs(llm, PROMPT)[1], all_logprobs(start(folder), PROMPT)[1])


@pytest.mark.slow
def test_a_hub_model_is_judged_once_it_is_downloaded(editable, tmp_path):
    folder = with_head(editable(LLAMA)[1], lambda table: table.flip(0))
    script = f"""
from stoker import LLM, SamplingParams
prompt, params = dict(prompt_token_ids={PROMPT}), SamplingParams(temperature=0, max_tokens=1)
print(LLM("org/tiny", dtype="float32").generate(prompt, params)[0].outputs[0].token_ids)"""
    hub = FakeHub(folder)
    env = {name: value for name, value in os.environ.items() if "HF_" not in name}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, timeout=120)
    hub.shutdown()
    assert json.loads(printed) == [reference(folder)(torch.tensor([PROMPT])).logits[0, -1].argmax()]

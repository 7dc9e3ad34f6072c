"""An update reaches a vision tower, and leaves adapters working."""

import shutil

import pytest

from stoker import SamplingParams
from tests.lora.adapters import SCORING
from tests.lora.conftest import adapters, folder, llama  # noqa: F401
from tests.media.conftest import tiny  # noqa: F401
from tests.media.drawing import noise
from tests.rl.conftest import PROMPT, start
from tests.support.checkpoints import rewrite_tensors
from tests.support.internals import inside
from tests.support.running import generate


def changed(old, new, words):
    def scaled(tensors):
        return {name: each * 1.25 if words in name else each for name, each in tensors.items()}

    return rewrite_tensors(shutil.copytree(old, new), scaled)


def test_no_picture_is_remembered_from_the_old_tower(request, tmp_path):
    model = request.getfixturevalue("tiny")("idefics3")
    new = changed(model.folder, tmp_path / "new", "vision")
    prompt = {"prompt": f"What is {model.mark}?", "multi_modal_data": {"image": noise(20, 20)}}

    def answer(llm):
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs

    llm = start(model.folder, max_model_len=512)
    before, sums = answer(llm), inside(llm).control.checksums()
    llm.update_weights(new)
    assert answer(llm) == answer(start(new, max_model_len=512)) != before
    differing = inside(llm).control.checksums().items() - sums.items()
    assert differing and all("vision" in key for key, _ in differing)


@pytest.mark.slow
def test_an_adapter_outlasts_an_update(request, tmp_path):
    old, [adapter, *_] = map(request.getfixturevalue, ("folder", "adapters"))
    new = changed(old, tmp_path / "new", "mlp")

    def answer(llm):
        return generate(llm, [PROMPT], SCORING, lora_request=adapter.request)[0].outputs

    llm = start(old, enable_lora=True)
    sums = inside(llm).control.checksums()
    before = answer(llm)
    assert inside(llm).control.checksums() == sums  # though a slot is now filled
    llm.update_weights(new)
    assert answer(llm) == answer(start(new, enable_lora=True)) != before


def test_a_vector_names_its_version(pair):
    old, new = pair("llama")
    llm, prompt = start(old, convert="embed"), {"prompt_token_ids": PROMPT}
    llm.update_weights(new, version="new")
    [ours], [fresh] = (each.embed(prompt) for each in (llm, start(new, convert="embed")))
    assert (ours.weight_version, ours.outputs.embedding) == ("new", fresh.outputs.embedding)

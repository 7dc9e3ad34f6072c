"""Every logprob of a prompt with pictures, against transformers."""

import pytest
import torch

from stoker import SamplingParams
from tests.media.drawing import film, noise
from tests.media.tiny import VARIANTS, VIDEO
from tests.support.running import BEST_KERNELS, KERNELS, start, table

TOLERANCE = 5e-4
PICTURES = [noise(90, 50), noise(41, 67, seed=1)]
EVERYTHING = SamplingParams(
    temperature=0, max_tokens=3, logprobs=-1, prompt_logprobs=-1, allowed_token_ids=[40, 50, 60]
)


def error(llm, model, inputs, prompt):
    [result] = llm.generate(prompt, EVERYTHING, use_tqdm=False)
    [output] = result.outputs
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    found = table([*result.prompt_logprobs[1:], *output.logprobs])
    return (found - model.logprobs(inputs, output.token_ids[:-1])).abs().max()


def two_pictures(model):
    text = f"Is {model.mark} the same as {model.mark} or not?"
    return model.inputs(text, PICTURES), {"prompt": text, "multi_modal_data": {"image": PICTURES}}


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("variant", VARIANTS)
def test_images_match_transformers(variant, kernels, tiny):
    model = tiny(variant)
    llm = start(model.folder, threads=1, **kernels)
    assert error(llm, model, *two_pictures(model)) < TOLERANCE


@pytest.mark.parametrize(
    "kernels", [*BEST_KERNELS, pytest.param("torch", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("variant", ["gemma4", "gemma4-edge"])
def test_a_video_beside_an_image_matches_transformers(variant, kernels, tiny):
    model, frames = tiny(variant), [noise(64, 48, seed) for seed in range(100)]
    text = f"Does {VIDEO} show {model.mark}?"
    inputs = model.inputs(text, PICTURES[:1], frames, fps=1)
    data = {"video": film(frames, fps=1), "image": PICTURES[0]}
    llm = start(model.folder, threads=1, **kernels)
    assert "01:06 " in llm.get_tokenizer().decode(inputs["input_ids"][0].tolist())
    assert error(llm, model, inputs, {"prompt": text, "multi_modal_data": data}) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 26}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ],
)
def test_the_processors_options(variant, options, tiny):
    model = tiny(variant)
    usual, prompt = two_pictures(model)
    inputs = model.inputs(prompt["prompt"], PICTURES, **options)
    assert not torch.equal(inputs["input_ids"], usual["input_ids"])
    llm = start(model.folder, threads=1)
    assert error(llm, model, inputs, prompt | {"mm_processor_kwargs": options}) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma3", "gemma4", "idefics3"])
@pytest.mark.parametrize("size", [(1, 1), (400, 3), (2, 333), (26, 26)])
def test_any_shape_matches_transformers(variant, size, tiny):
    model, picture = tiny(variant), noise(*size)
    prompt = {"prompt": model.mark, "multi_modal_data": {"image": picture}}
    inputs = model.inputs(model.mark, [picture])
    assert error(start(model.folder, threads=1), model, inputs, prompt) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma3", "gemma4-edge"])
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_images_on_several_ranks(variant, flag, tiny):
    model = tiny(variant)
    assert error(start(model.folder, **{flag: 2}), model, *two_pictures(model)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "gpu"),
    [*((variant, "twins") for variant in VARIANTS), ("gemma3", "triton")],
    indirect=["gpu"],
)
def test_images_on_a_gpu(variant, gpu, tiny):
    model, small = tiny(variant), {"max_num_seqs": 2, "max_num_batched_tokens": 80}
    llm = start(model.folder, threads=1, **gpu, **small)
    assert error(llm, model, *two_pictures(model)) < TOLERANCE

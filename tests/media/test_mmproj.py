"""Qwen's towers from the GGUF file that llama.cpp's converter writes beside a model."""

import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from stoker.checkpoint.gguf.choice import choose_mmproj
from stoker.errors import RequestError, StartError
from tests.media.qwen import IDS, IMAGE_SIZE, NAMES, PATCH, PICTURE, TinyQwen
from tests.media.test_families import error, two_pictures
from tests.media.test_qwen import QUICK, TOLERANCE
from tests.media.test_requests import A, run, seeing
from tests.support.gguf_files import File, converted, take_decoded
from tests.support.internals import plan_of
from tests.support.running import start

MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}


def write_model(model, folder):
    file, tokens = converted(model.folder), "tokenizer.ggml.tokens"
    for token, name in zip(IDS.values(), NAMES, strict=True):
        file.keys[tokens][token], file.keys["tokenizer.ggml.token_type"][token] = name, 3
    stacked = getattr(model.model.config.vision_config, "deepstack_visual_indexes", ())
    return file.set(n_deepstack_layers=len(stacked) or None).write(folder / "tiny-F32.gguf")


def tower(model):
    """The mmproj file, under the names of the `gguf` package where it has them."""
    config, is_older = model.model.config.vision_config, model.family == "qwen2_5_vl"
    stacked = getattr(config, "deepstack_visual_indexes", ())
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.depth), {}
    for name, values in load_file(model.folder / "model.safetensors").items():
        *path, module, suffix = (name := name.removeprefix("model.")).split(".")
        if not name.startswith("visual."):
            continue
        if values.ndim == 5:
            tensors |= {
                "v.patch_embd.weight": values[:, :, 0],
                "v.patch_embd.weight.1": values[:, :, 1],
            }
        elif "deepstack" in name:
            short = module.removeprefix("linear_")
            tensors[f"v.deepstack.{stacked[int(path[-1])]}.{short}.{suffix}"] = values
        elif "merger" in name and not is_older:
            tensors[f"{MERGER[module]}.{suffix}"] = values
        else:
            parts = (
                zip("qkv", np.split(values, 3), strict=True) if is_older and "qkv" in name else ()
            )
            for letters, part in list(parts) or [("qkv", values)]:
                tensors[names.get_name(name.replace("qkv", letters), (".weight", ".bias"))] = part
    keys = {
        "projection_dim": config.out_hidden_size,
        "patch_size": PATCH,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.depth,
        "attention.head_count": config.num_heads,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": list(model.pixels.image_mean),
        "image_std": list(model.pixels.image_std),
        "image_min_pixels": IMAGE_SIZE["shortest_edge"],
        "image_max_pixels": IMAGE_SIZE["longest_edge"],
        "is_deepstack_layers": [layer in stacked for layer in range(config.depth)],
        **({"n_wa_pattern": 2, "window_size": config.window_size} if is_older else {}),
    }
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    projector = "qwen2.5vl_merger" if is_older else "qwen3vl_merger"
    return File(
        "clip", keys | {"general.type": "mmproj", "clip.projector_type": projector}, tensors
    )


@pytest.mark.parametrize("family", QUICK)
def test_the_file_beside_a_model_matches_transformers(family, tiny, tmp_path):
    model = tiny(family)
    tower(model).write(tmp_path / "mmproj-tiny-F32.gguf")
    llm = start(write_model(model, tmp_path), threads=1, max_model_len=400)
    assert plan_of(llm).summary["vision"].endswith("from mmproj-tiny-F32.gguf")
    assert error(llm, model, *two_pictures(model)) < TOLERANCE


@pytest.mark.slow
def test_a_quantised_file_with_the_older_names(tmp_path):
    model = TinyQwen("qwen2_5_vl", tmp_path / "original", hidden_size=64)
    file, other = tower(model), {"up": "down", "down": "up"}
    file.tensors = {
        re.sub(r"up|down", lambda found: other[found[0]], name): values
        for name, values in file.tensors.items()
    }
    exact, narrow = (
        file.write(tmp_path / "exact.gguf"),
        file.write(tmp_path / "narrow.gguf", "Q8_0"),
    )
    llm = start(write_model(model, tmp_path), mmproj=str(narrow), threads=1, max_model_len=400)
    assert error(llm, model, *two_pictures(model)) > TOLERANCE
    take_decoded(model.model.model.visual, exact, narrow)
    assert error(llm, model, *two_pictures(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("keys", "extra", "sentence"),
    [
        ({"clip.projector_type": "gemma3"}, {}, 'must be "qwen3vl_merger"'),
        ({"clip.vision.projection_dim": 8}, {}, "the decoder's hidden_size"),
        ({"clip.vision.preproc_tile_size": 8}, {}, "preproc_tile_size must be absent"),
        ({}, {"v.class_embd": np.ones(4, np.float32)}, "has v.class_embd"),
    ],
)
def test_a_file_that_does_not_fit(keys, extra, sentence, tiny, tmp_path, caplog):
    """It stops the start only if the user has named it."""
    file, path = tower(tiny("qwen3_vl")), write_model(tiny("qwen3_vl"), tmp_path)
    File("clip", file.keys | keys, file.tensors | extra).write(tmp_path / "mmproj.gguf")
    with pytest.raises(StartError, match=sentence):
        start(path, mmproj="mmproj.gguf")
    with pytest.raises(RequestError, match="without its vision tower"):
        run(start(path), seeing(A, PICTURE))
    assert sentence in caplog.text


def test_the_flag_is_refused_for_other_models(tiny):
    with pytest.raises(StartError, match="--mmproj is for GGUF models"):
        start(tiny("qwen3_vl").folder, mmproj="mmproj.gguf")


def test_which_file_is_taken():
    towers = [f"mmproj-{tag}.gguf" for tag in ("F32", "F16", "BF16")]
    own, other = ["m-4B-Q8_0.gguf", "Q2_K/m-4B-Q2_K.gguf"], "n-9B-Q8_0.gguf"
    for name in own:
        assert choose_mmproj([*own, *towers], name, is_one_model=False) == towers[2]
    assert choose_mmproj([*own, other, *towers[:2]], own[0], is_one_model=True) == towers[1]
    for names in (own, [*own, other, *towers], [*own, *towers, "mmproj-n-9B-F16.gguf"]):
        assert choose_mmproj(names, own[0], is_one_model=False) is None

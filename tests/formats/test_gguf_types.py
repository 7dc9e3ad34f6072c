"""Each of ggml's types against the `gguf` package, on random blocks."""

import gguf
import numpy as np
import pytest
import torch

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf import blocks
from stoker.checkpoint.gguf.types import BY_NAME, TYPES, describe_unsupported
from stoker.checkpoint.quantized import Window
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.graph.ops import Weight
from stoker.weights.dequantize import dequantize
from stoker.weights.formats import stored_format
from stoker.weights.formats.scheme import UnusableMatrix
from stoker.weights.formats.summary import summary
from tests.support.quantized import values_of

SCHEMES = stored_format(Config({"quantization_config": {"quant_method": "gguf"}})).schemes
SCHEMES = {scheme.description: scheme for scheme in SCHEMES}
OUTPUTS, INPUTS = 24, 768


def expected_values(name, data):
    """The package has no decoder for the three newest types, which follow ggml's C here."""
    if name == "F8_E4M3":
        return torch.from_numpy(data).view(torch.float8_e4m3fn).float().numpy()
    if name not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    each = data.reshape(-1, 18)
    bits = np.unpackbits(each[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if name == "Q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
    return (levels * each[:, :2].view(np.float16)).reshape(len(data), -1)


def random_blocks(name, outputs=OUTPUTS):
    """Any bytes that give finite values, and those values."""
    kind, random = BY_NAME[name], np.random.default_rng(0)
    count = outputs * INPUTS // kind.block_size
    data = random.integers(0, 256, (2 * count, kind.block_bytes), np.uint8)
    if name in ("MXFP4", "NVFP4"):  # a scale of 255 is NaN, which ggml takes as a number
        data[:, :4] %= 255
    with np.errstate(all="ignore"):
        data = data[np.isfinite(expected_values(name, data)).all(axis=1)]
    data = data[:count].reshape(outputs, -1)
    return data, expected_values(name, data)


def layout_of(name, **parts):
    headers = {part: TensorInfo(each.dtype, each.array.shape) for part, each in parts.items()}
    headers["weight"] = TensorInfo(name, (OUTPUTS, INPUTS))
    layout = SCHEMES[name].layout(OUTPUTS, INPUTS, headers.get)
    assert layout.parts == {part: (info.dtype, info.shape) for part, info in headers.items()}
    return layout


def assert_windows_match(name, data, expected, **parts):
    layout = layout_of(name, **parts)
    form, parts = layout.quantization, parts | {"weight": Tensor(name, data)}
    windows = [
        Window(range(OUTPUTS), range(INPUTS)),
        Window(range(3, 20, 2), range(form.granule, INPUTS)),
        Window(np.array([7, 0, 23, 8]), range(form.granule, 2 * form.granule)),
    ]
    for window in windows:
        ours = values_of(layout.read(parts, window), form, len(window.inputs))
        np.testing.assert_array_equal(ours, window.of(expected))


@pytest.mark.parametrize("name", SCHEMES)
def test_values_are_exact(name, monkeypatch):
    """There are enough blocks to meet every entry of a grid, in chunks that end unevenly."""
    monkeypatch.setattr(blocks, "CHUNK", 70 * INPUTS)
    data, expected = random_blocks(name, 300)
    matrix, form = blocks.decoded(Tensor(name, data)), blocks.DECODERS[name].form
    np.testing.assert_array_equal(dequantize(matrix, form, INPUTS), expected)


@pytest.mark.parametrize("name", SCHEMES)
def test_windows_are_exact(name):
    assert_windows_match(name, *random_blocks(name))


@pytest.mark.parametrize("run", [96, 128])
@pytest.mark.parametrize("name", SCHEMES)
def test_runs_of_inputs_move_without_loss(name, run):
    data, stored = random_blocks(name)
    order = np.random.default_rng(1).permutation(INPUTS // run).astype(np.int32)
    expected = np.hstack([stored[:, place * run : (place + 1) * run] for place in order])
    assert_windows_match(name, data, expected, weight_runs=Tensor("int32", order))


def test_runs_that_would_cut_a_group_are_refused():
    with pytest.raises(UnusableMatrix, match="multiple of 32 inputs, and they have 48"):
        layout_of("Q4_K", weight_runs=Tensor("int32", np.arange(16)))


@pytest.mark.parametrize("shape", [(), (1,), (OUTPUTS,)])
@pytest.mark.parametrize("name", ["NVFP4", "F8_E4M3"])
def test_a_scale_beside_the_blocks_multiplies_them(name, shape):
    data, stored = random_blocks(name)
    scale = np.asarray(np.random.default_rng(1).uniform(0.1, 1, shape), np.float32)
    scale = (scale.view(np.uint32) >> 8 << 8).view(np.float32)  # so that every product is exact
    expected = stored * scale.reshape(-1, 1)
    assert_windows_match(name, data, expected, weight_scale=Tensor("float32", np.asarray(scale)))


def test_ids_and_sizes_are_those_of_the_package():
    floats = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
    assert set(BY_NAME) == {*floats, *SCHEMES}
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if ours := TYPES.get(kind):
            assert (floats.get(ours.name, ours.name), *ours[1:]) == (kind.name, *sizes)
        else:
            assert describe_unsupported(kind.value).startswith(
                f"the type {kind.name} ({kind.value})"
            )
    assert describe_unsupported(139) == "the type IQ4_K (139), which belongs to ik_llama.cpp"
    assert describe_unsupported(77) == "the unknown type 77"


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "Q4_0", "Q5_0"])
def test_common_types_keep_their_size(name):
    size = layout_of(name).quantization.num_bytes(1, 4096)
    assert 1 <= size / BY_NAME[name].row_bytes(4096) < 1.03


def summary_of(**experts):
    return summary(
        (Weight(name, (4096, 4096), experts=count), SCHEMES[name], layout_of(name))
        for name, count in experts.items()
    )


def test_the_plan_names_the_chief_types_and_says_which_grow():
    assert summary_of(Q6_K=0, Q4_K=8) == ("Q4_K and Q6_K", [])
    description, [notice] = summary_of(Q8_0=0, Q4_K=2, IQ2_XXS=64, Q6_K=0, Q3_K=32)
    assert description == "IQ2_XXS, Q3_K and 3 other types"
    assert "in IQ2_XXS and Q3_K grow from 484 MiB in the file to 844 MiB in memory" in notice

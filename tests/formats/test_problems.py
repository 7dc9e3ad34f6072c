"""A checkpoint that cannot work is a sentence, and one that is merely odd works."""

import copy
import json
import re
import shutil

import pytest
import torch

from stoker.errors import StartError
from tests.formats.models import bound, errors
from tests.support.checkpoints import edit_config, rewrite_tensors
from tests.support.quantized import WRITERS
from tests.support.running import start

QUERY = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.0.mlp.down_proj"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
GROUP = "config_groups.group_0"


@pytest.fixture
def changed(quantized, tmp_path):
    """A tensor becomes a new one, a function of itself, or with None nothing."""

    def make(writer, tensors=None, settings=None):
        def change(stored):
            for name, new in (tensors or {}).items():
                stored[name] = new(stored[name]) if callable(new) else new
            return {name: tensor for name, tensor in stored.items() if tensor is not None}

        folder = shutil.copytree(quantized("qwen3_moe", writer)[0], tmp_path / "model")
        config = copy.deepcopy(WRITERS[writer].config)
        for path, value in (settings or {}).items():
            *sections, key = path.split(".")
            section = config
            for name in sections:
                section = section[name]
            section[key] = value
        edit_config(folder, quantization_config=config)
        return rewrite_tensors(folder, change)

    return make


def assert_problems(folder, *patterns):
    problems = bound(folder).problems
    assert len(problems) == len(patterns), problems
    for problem, pattern in zip(problems, patterns, strict=True):
        assert re.search(pattern, problem)
        assert problem.endswith(".") and "\n" not in problem


@pytest.mark.parametrize(
    ("writer", "key", "value", "sentence"),
    [
        ("awq", "quant_method", "hqq", "'hqq' are not supported"),
        ("awq", "quant_method", None, "lacks quant_method"),
        ("awq", "version", "GEMV", 'version is "GEMV", but stoker supports only gemm'),
        ("awq", "group_size", 16, "group_size is 16, but .* multiples of 32"),
        ("awq", "group_size", "64", "group_size must be a whole number"),
        ("awq", "modules_to_not_convert", "gate", "must be a list of names"),
        ("gptq", "bits", 3, "bits is 3"),
        ("gptq", "checkpoint_format", "marlin", 'checkpoint_format is "marlin"'),
        ("gptq", "rotation", "hadamard", 'rotation is "hadamard"'),
        ("gptq", "adapter", {"name": "lora", "rank": 8}, "adapter is .* --lora-modules"),
        ("gptq", "pack_dtype", "int16", 'pack_dtype is "int16"'),
        ("gptq", "is_marlin_format", True, "is_marlin_format is true"),
        ("gptq", "dynamic", {"+:.*up_proj": {"bits": 2}}, r"up_proj\), bits is 2"),
        ("awq", "rotation", "random", 'rotation is "random"'),
        ("awq", "backend", "llm-awq", 'backend is "llm-awq"'),
        ("awq", "checkpoint_format", "marlin", 'checkpoint_format is "marlin"'),
        ("fp8", "expert_dtype", "fp6", 'expert_dtype is "fp6"'),
        ("fp8", "weight_scale_semantics", "direct", 'weight_scale_semantics is "direct"'),
        ("w8a8", "moe_sparsity_config", {"method": "prune"}, "moe_sparsity_config is"),
        ("w8a8", f"{GROUP}.weights.dynamic", True, "dynamic is true"),
        ("nf4", "load_in_8bit", True, "only the 4-bit formats"),
        ("fp8", "weight_block_size", [128], "two positive whole numbers"),
        ("fp8", "weight_block_size", [128, 8], "multiples of 32"),
        ("fp8", "fmt", "e5m2", "only e4m3"),
        ("w4a16", "format", "mxfp6-pack-quantized", 'format is "mxfp6-pack-quantized"'),
        ("w4a16", "format", "nvfp4-pack-quantized", 'type is "int", but .* only float in nvfp4'),
        ("nvfp4", f"{GROUP}.weights.symmetric", False, "symmetric is false"),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ", 'quant_algo is "NVFP4_AWQ"'),
        ("modelopt-nvfp4", "group_size", 32, "group_size is 32, but .* only 16 in NVFP4"),
        ("modelopt-nvfp4", "pre_quant_scale", True, "pre_quant_scale is true"),
        ("w4a16", f"{GROUP}.weights.num_bits", 2, "num_bits is 2"),
        ("w4a16", f"{GROUP}.weights.strategy", "tensor_group", 'strategy is "tensor_group"'),
        ("w8a8", f"{GROUP}.weights.symmetric", False, "symmetric is false"),
        ("w8a8", "sparsity_config", {"format": "sparse-24-bitmask"}, "only dense"),
        (
            "w4a16",
            "transform_config",
            {"config_groups": {"u": {"apply": [{"location": "input"}]}}},
            "folded into the weights",
        ),
    ],
)
def test_unsupported_settings(writer, key, value, sentence, changed):
    assert_problems(changed(writer, settings={key: value}), sentence)


@pytest.mark.parametrize(
    "writer", ["w4a16", "fp8", "nf4", "awq", "gptq", "mxfp4", "nvfp4", "modelopt-nvfp4"]
)
def test_no_value_in_the_settings_is_a_traceback(writer, changed):
    def variants(section):
        for key, old in section.items():
            news = [None, -1, 10**30, 1.5, True, "", [], [[1]], {}, {"a": 1}]
            news += variants(old) if isinstance(old, dict) else []
            yield from (section | {key: new} for new in news)

    folder, refused = changed(writer), 0
    for settings in variants(WRITERS[writer].config):
        edit_config(folder, quantization_config=settings)
        refused += bool(bound(folder, headers=False).problems)
    assert refused > 10


def test_every_fault_has_its_own_sentence(changed):
    damage = {
        f"{EXPERT}.weight_scale": None,
        f"{QUERY}.weight_scale": lambda scales: scales[:5],
        f"{DOWN}.weight": lambda codes: codes.view(torch.float8_e5m2),
        f"{EXPERT}.lora_A\n": torch.ones(1),
    }
    assert_problems(
        changed("fp8-dynamic", damage),
        rf"^{EXPERT}.weight_scale is missing: ",
        rf"^{QUERY}.weight_scale has the shape \[5, 1\] instead of \[128, 1\]: ",
        rf"^{DOWN}.weight is float8_e5m2 instead of a 16- or 32-bit float: ",
        rf"^'{EXPERT}.lora_A\\n' is not part of the model: ",
        rf"^'{DOWN}.weight_scale' is not part of the model: ",
    )


@pytest.mark.parametrize("writer", ["fp8-dynamic", "nf4-nested", "gptq"])
@pytest.mark.parametrize(
    ("layers", "sentence"),
    [(3, "lacks layer 2, so"), (9, "lacks layers 2 to 8, so"), (1, "leaves out layer 1, so")],
)
def test_a_layer_is_one_sentence(writer, layers, sentence, changed):
    folder = changed(writer)
    edit_config(folder, num_hidden_layers=layers)
    assert_problems(folder, sentence)


def test_a_lost_quantization_config_is_named(changed):
    folder = changed("w8a8")
    edit_config(folder, drop=["quantization_config"])
    assert "has the quantization_config that these weights" in bound(folder).problems[0]


def test_a_config_that_outlived_its_quantisation_is_a_notice(quantized, tmp_path):
    folder = shutil.copytree(quantized("qwen3_moe", "awq")[1], tmp_path / "model")
    edit_config(folder, quantization_config=WRITERS["awq"].config)
    binding = bound(folder, "int8")
    assert (binding.problems, binding.description) == ([], "int8")
    assert binding.notices == ["config.json names awq, but none of the weights is quantised."]


@pytest.mark.parametrize(
    ("writer", "key"), [("fp8", "weight_block_size"), ("nf4", "quant_method"), ("gptq-int8", "sym")]
)
def test_an_absent_setting_takes_its_librarys_default(writer, key, changed, quantized):
    _, twin = quantized("qwen3_moe", writer)
    assert errors(changed(writer, settings={key: None}), twin).max() < 3e-4


def state(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


STATE = f"{DOWN}.weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("writer", "tensors", "settings", "sentence"),
    [
        ("gptq", {f"{DOWN}.bias": torch.ones(128)}, {}, "down_proj.bias is not zero"),
        ("gptq", {f"{DOWN}.g_idx": lambda groups: groups.flip(0)}, {}, "g_idx that does not fit"),
        ("gptq-desc-act", {f"{DOWN}.g_idx": lambda groups: groups + 9}, {}, "g_idx that does not"),
        ("gptq-desc-act", {}, {"sym": True}, "zero points that are not symmetric"),
        ("w4a16-actorder", {f"{DOWN}.weight_g_idx": torch.zeros_like}, {}, "g_idx that does not"),
        ("w8a8", {f"{DOWN}.weight_zero_point": torch.ones(128, 1).char()}, {}, "is not zero"),
        ("nf4", {STATE: lambda text: text[:-1]}, {}, "damaged quant_state"),
        ("nf4", {STATE: state(shape=[192, 128], blocksize=64)}, {}, r"\[192, 128\], 64\) instead"),
        (
            "nf4-nested",
            {STATE: state(shape=[128, 192], blocksize=64, nested_blocksize=300)},
            {},
            "nested_blocksize of 300",
        ),
        ("nf4", {f"{DOWN}.weight.quant_map": torch.neg}, {}, "quant_map that is not nf4"),
        ("nvfp4", {f"{DOWN}.weight_global_scale": torch.zeros(1)}, {}, "global_scale of 0.0"),
        ("fp8", {"model.layers.0.self_attn.k_scale": torch.tensor(0.0)}, {}, "k_scale is 0.0"),
    ],
)
def test_faults_that_only_the_values_show(writer, tensors, settings, sentence, changed):
    with pytest.raises(StartError, match=sentence):
        start(changed(writer, tensors, settings), backend="torch")


@pytest.mark.parametrize(
    ("writer", "tensors"),
    [
        ("gptq", {f"{DOWN}.bias": torch.zeros(128), f"{QUERY}.g_idx": None}),
        ("w8a8", {f"{DOWN}.weight_zero_point": torch.zeros(128, 1).char()}),
        ("w8a8", {f"{DOWN}.input_zero_point": torch.ones(1), f"{DOWN}.weight_scale": torch.ravel}),
        ("w4a16", {f"{DOWN}.weight_g_idx": torch.full((192,), -1).int()}),
        ("fp8", {"model.layers.0.self_attn.q_scale": torch.tensor(0.5)}),
    ],
)
def test_what_older_writers_add_changes_nothing(writer, tensors, changed, quantized):
    _, twin = quantized("qwen3_moe", writer)
    assert errors(changed(writer, tensors), twin, backend="torch").max() < 3e-4

"""Each stored format against transformers, on the weights that its own library decodes."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.formats.models import bound, errors, tiny
from tests.support.checkpoints import edit_config, rewrite_tensors, save
from tests.support.quantized import EXPERTS, PROJECTIONS, WRITERS, gptq, quantize
from tests.support.running import ALL_KERNELS, KERNELS

TOLERANCE = 3e-4  # on any logprob, in float32
KERNEL_FORMATS = ["fp8", "w8a8", "gptq-int8", "gptq", "gptq-desc-act", "mxfp4", "nvfp4", "nf4"]

CASES = {writer: ("qwen3_moe", writer, {}) for writer in WRITERS} | {
    "gpt-oss-mxfp4": ("gpt_oss", "mxfp4", {"only": EXPERTS, "stacked": True}),
    "gpt-oss-fp8-dynamic": ("gpt_oss", "fp8-dynamic", {"only": EXPERTS}),
    "gpt-oss-w4a16": ("gpt_oss", "w4a16-asymmetric", {"experts": "experts.experts"}),
    "gemma4-nf4": ("gemma4", "nf4-nested", {}),
    "gemma4-stacked-fp8": ("gemma4", "fp8", {"stacked": True}),
    "gemma4-shared-kv-gptq": ("gemma4_text", "gptq", {"only": f"{PROJECTIONS}|per_layer"}),
    "mixtral-awq": ("mixtral", "awq", {}),
    "gpt2-gptq": ("gpt2", "gptq", {}),
    "embeddings-and-head": ("llama", "w4a16", {"only": "embed_tokens|lm_head"}),
    "one-of-each-fused-pair": ("llama", "awq", {"only": "k_proj|up_proj"}),
    "qwen3-next-awq": ("qwen3_next", "awq", {}),
    "qwen3.5-fp8": ("qwen3_5_moe", "fp8", {"only": f"^(?!.*in_proj_[ab]).*({PROJECTIONS})"}),
    "nemotron-nf4": ("nemotron_h", "nf4-nested", {}),
    "nemotron-nvfp4": ("nemotron_h", "modelopt-nvfp4", {"only": f"{PROJECTIONS}|lm_head"}),
    "granite-w4a16": ("granitemoehybrid", "w4a16-asymmetric", {}),
    "deepseek-fp8": ("deepseek_v3", "fp8", {"only": f"{PROJECTIONS}|with_mqa"}),
    "deepseek-v3.2-fp8": (
        "deepseek_v32",
        "fp8",
        {"only": f"{PROJECTIONS}|mqa|wq_b|wk", "scale_fmt": "ue8m0"},
    ),
    "glm5-nvfp4": ("glm_moe_dsa", "modelopt-nvfp4", {"only": r"mlp\..*_proj"}),
    "lfm2-gptq-desc-act": ("lfm2", "gptq-desc-act", {}),
}


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_logprobs_match(case, kernels, quantized):
    family, writer, options = CASES[case]
    assert errors(*quantized(family, writer, **options), **kernels).max() < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "deepseek_v3"])
def test_hybrids_and_latents_in_every_format(family, writer, quantized):
    assert errors(*quantized(family, writer)).max() < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
@pytest.mark.parametrize("writer", KERNEL_FORMATS)
def test_logprobs_are_close_in_sixteen_bits(writer, kernels, quantized):
    assert errors(*quantized("qwen3_moe", writer), dtype="bfloat16", **kernels).mean() < 0.04


def test_settings_that_differ_by_module(tmp_path):
    rules = {
        r"+:.*\.up_proj": {"bits": 8, "group_size": 32, "desc_act": True},
        r".*\.[qk]_proj": {"sym": False, "mse": 2.0},
        r"-:model\.layers\.1\.": {},
    }
    writers = {"up": gptq(32, bits=8, desc_act=True), "[qk]": gptq(64, sym=False)}
    writers["(gate|down|v|o)"] = gptq(64)
    folder, tensors = save(tiny("llama"), tmp_path / "model"), {}
    twin = shutil.copytree(folder, tmp_path / "twin")
    for number, (names, writer) in enumerate(writers.items()):
        part = shutil.copytree(twin, tmp_path / str(number))
        twin = quantize(part, writer, only=rf"layers\.[02]\..*\.{names}_proj")
        tensors |= load_file(part / "model.safetensors")
    packed = {name.replace(".qweight", ".weight") for name in tensors if "qweight" in name}
    rewrite_tensors(folder, lambda _: {k: v for k, v in tensors.items() if k not in packed})
    edit_config(folder, quantization_config=gptq(64).config | {"dynamic": rules})
    assert errors(folder, twin).max() < TOLERANCE
    foreseen, found = (
        {weight: (form.codes, form.group_size) for weight, form in binding.quantizations.items()}
        for binding in (bound(folder, headers=False), bound(folder))
    )
    assert foreseen == found


@pytest.mark.parametrize("writer", [w for w in WRITERS if w not in ("mxfp4", "fp4-wide-blocks")])
def test_the_config_alone_foresees_the_headers(writer, quantized):
    folder, _ = quantized("qwen3_moe", writer)
    ours, expected = (bound(folder, headers=headers).quantizations for headers in (False, True))
    assert len(expected) == 2 * 7
    assert ours.keys() == expected.keys()
    for weight, form in expected.items():  # the model is float32, but its scales are not
        assert vars(ours[weight]) | {"scale_dtype": form.scale_dtype} == vars(form)

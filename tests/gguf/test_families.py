"""Each family's GGUF file against transformers."""

import numpy as np
import pytest

from tests.gguf.tiny import BLOCKS, narrowed, tiny
from tests.models.variants import TOLERANCE, errors
from tests.support.gguf_files import take_decoded
from tests.support.running import KERNELS, start
from tests.support.tiers import full, slow

QUICK = ["llama-rope-llama3", "qwen3.5-moe", "gemma4-text-everything", "granite", "lfm2-moe"]
SLOW = [
    *("llama-tied-biased", "llama-rope-yarn-tuned", "qwen2", "qwen3-moe", "qwen3-next"),
    *("gemma3", "gpt-oss", "gpt2", "granite-tuned", "lfm3", "nemotron-h", "nemotron-h-latent"),
]
FULL = ["llama-rope-linear", "qwen3", "qwen3.5-text-tuned", "gemma4", "lfm2", "lfm2-moe-tuned"]
SLOW += ["phi3", "ministral3", "glm4-moe", "llama4"]
FULL += ["cohere2", "exaone4", "exaone4-no-window", "gemma2", "granite3", "minimax-m2"]
FULL += ["muse-glimmer", "olmo2", "olmo3", "phi3-window", "qwen2-moe", "qwen3-vl", "qwen3-vl-moe"]
FULL += ["qwen2.5-vl", "smollm3", "starcoder2"]
MIXED = ("Q8_0", "Q4_0", "F16", "Q5_1", "MXFP4")  # so that no two neighbours have one type


def tiers(quick, in_ci=(), rest=()):
    marked = [(in_ci, slow), (rest, full)]
    return [*quick, *(pytest.param(x, marks=mark) for cases, mark in marked for x in cases)]


@pytest.mark.parametrize("variant", tiers(QUICK, SLOW, FULL))
def test_a_file_matches_transformers(variant, tmp_path):
    model, file = tiny(tmp_path, variant)
    assert errors(model, file.write(tmp_path / "model.gguf")).max() < TOLERANCE


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_each_matrix_may_have_a_type_of_its_own(kernels, tmp_path):
    model, file = tiny(tmp_path, "mixtral", **BLOCKS)
    assert errors(*narrowed(model, file, tmp_path, *MIXED), **kernels).max() < TOLERANCE


@pytest.mark.parametrize("ranks", tiers([1], [2]))
def test_value_heads_move_within_superblocks(ranks, tmp_path):
    sizes = {"linear_num_value_heads": 8, "linear_value_head_dim": 64, "num_hidden_layers": 2}
    model, file = tiny(tmp_path, "qwen3.5", **sizes)
    found = errors(*narrowed(model, file, tmp_path, "Q4_K"), tensor_parallel_size=ranks)
    assert found.max() < TOLERANCE


@pytest.mark.parametrize("variant", tiers(["qwen3.5-moe"], ["llama-tied-biased"], ["gemma4-moe"]))
def test_tensors_that_a_converter_has_joined(variant, tmp_path):
    model, file = tiny(tmp_path, variant, **BLOCKS)
    before = len(file.tensors)
    file.join("attn_qkv_gate", "attn_qkv", "attn_gate")
    file.join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    file.join("attn_qkv", "attn_q", "attn_k", "attn_v")
    file.join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    assert len(file.tensors) < before
    assert errors(*narrowed(model, file, tmp_path, "Q8_0")).max() < TOLERANCE


@pytest.mark.parametrize("variant", tiers(["mixtral"], ["gemma4-moe"]))
def test_nvfp4_has_a_scale_for_each_matrix_and_expert(variant, tmp_path):
    """In Gemma 4, that of the last matrix is also the router's scale, and must count once."""
    width = "intermediate_size" if variant == "mixtral" else "moe_intermediate_size"
    model, file = tiny(tmp_path, variant, hidden_size=192, **{width: 64})
    exact, random = file.write(tmp_path / "exact.gguf"), np.random.default_rng(0)
    for name, values in list(file.tensors.items()):
        if values.ndim > 1 and not values.shape[-1] % 64 and "gate_inp" not in name:
            scales = random.uniform(0.01, 0.02, values.shape[:-2] or 1).astype(np.float32)
            file.tensors.setdefault(name.replace(".weight", ".scale"), scales)
            file.tensors[name.replace(".weight", ".input_scale")] = scales
    path = file.write(tmp_path / "narrow.gguf", "NVFP4")
    assert errors(take_decoded(model, exact, path), path).max() < TOLERANCE


def test_keys_and_tensors_as_older_converters_wrote_them(tmp_path):
    model, file = tiny(tmp_path, "llama-rope-linear")
    file.set(rope__scaling__type=None, rope__scaling__factor=None, rope__scale_linear=4.0)
    file.set(attention__key_length=None, attention__value_length=None, expert_count=0)
    file.set(use_parallel_residual=True, tensor_data_layout="Meta AI original pth")
    assert errors(model, file.write(tmp_path / "llama.gguf")).max() < TOLERANCE

    model, file = tiny(tmp_path, "gpt-oss")
    file.set(rope__scaling__yarn_truncate=None)
    assert errors(model, file.write(tmp_path / "gpt-oss.gguf")).max() < TOLERANCE


@pytest.mark.slow
def test_the_first_files_of_qwen3_next_have_its_projections_fused(tmp_path):
    model, file = tiny(tmp_path, "qwen3-next")
    file.set(attention__recurrent_layers=None, full_attention_interval=2)
    for layer in (0, 2):
        fused = model.model.layers[layer].linear_attn.in_proj_qkvz.weight
        file.tensors[f"blk.{layer}.ssm_in.weight"] = fused.detach().numpy()
        del file.tensors[f"blk.{layer}.attn_qkv.weight"]
        del file.tensors[f"blk.{layer}.attn_gate.weight"]
    assert errors(model, file.write(tmp_path / "model.gguf")).max() < TOLERANCE


@pytest.mark.slow
def test_an_adapter_of_the_original_model_fits(tmp_path):
    from tests.lora.adapters import Adapter, assert_matches

    model, file = tiny(tmp_path, "llama", **BLOCKS)
    model, path = narrowed(model, file, tmp_path, "Q8_0")
    assert_matches(start(path, enable_lora=True), model, [Adapter(model, tmp_path / "adapter")])

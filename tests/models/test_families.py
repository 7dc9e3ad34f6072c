"""Each family against transformers, on every set of kernels."""

import copy
import re

import pytest
import torch

from tests.models.variants import LATE_WINDOWS, PROMPT, TOLERANCE, VARIANTS, errors, rope
from tests.support.checkpoints import (
    FULL,
    SLIDING,
    edit_config,
    random_model,
    random_tokens,
    reference_logprobs,
    save,
)
from tests.support.running import ALL_KERNELS, KERNELS, all_logprobs, start


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(variant, kernels, checkpoint):
    assert errors(*checkpoint(variant), **kernels).max() < TOLERANCE


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize(("dtype", "mean_error"), [("bfloat16", 0.04), ("float16", 0.005)])
def test_16_bit_types_stay_within_their_rounding(dtype, mean_error, kernels, checkpoint):
    found = errors(*checkpoint("qwen3-windows-biased"), dtype=dtype, **kernels)
    assert TOLERANCE < found.mean() < mean_error


@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-text-everything", "gpt2"])
def test_every_op_on_every_instruction_set(variant, kernels, checkpoint):
    assert errors(*checkpoint(variant), **{"threads": 2} | kernels).max() < TOLERANCE
    # The median, since rounding sends a few tokens to other experts.
    assert TOLERANCE < errors(*checkpoint(variant), dtype="bfloat16", **kernels).median() < 0.05


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_files_widen_exactly(stored, kernels, tmp_path):
    save(random_model("qwen2").to(stored), tmp_path, max_shard_size="50KB")
    model = random_model("qwen2")
    for weight in model.parameters():
        weight.data = weight.data.to(stored).float()
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert errors(model, tmp_path, **kernels).max() < TOLERANCE


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_wide_layers_and_a_context_of_several_segments(kernels, tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 600, "num_hidden_layers": 2}
    model = random_model("qwen2", **sizes, **LATE_WINDOWS | {"sliding_window": 300})
    tokens, ours = all_logprobs(start(save(model, tmp_path), **kernels), random_tokens(600), new=3)
    assert (ours - reference_logprobs(model, tokens[:-1])).abs().max() < 5 * TOLERANCE


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "rope" in name])
def test_the_published_spelling_of_rope(variant, tmp_path):
    family, settings = VARIANTS[variant]
    model, scaling = random_model(family, **settings), dict(settings["rope_parameters"])
    scaling["type"] = scaling.pop("rope_type")
    theta = scaling.pop("rope_theta")
    save(model, tmp_path)
    edit_config(tmp_path, drop=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert errors(model, tmp_path).max() < TOLERANCE


def test_qwen_windows_follow_the_published_keys(tmp_path):
    for used in (True, False):
        model = random_model("qwen2", **LATE_WINDOWS | {"use_sliding_window": used})
        edit_config(save(model, tmp_path), drop=["layer_types"], sliding_window=20)
        assert errors(model, tmp_path).max() < TOLERANCE


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_heads_as_wide_as_gemma_4s(kernels, tmp_path):
    model = random_model("gemma4_text", head_dim=256, global_head_dim=512, num_attention_heads=4)
    assert errors(model, save(model, tmp_path), **kernels).max() < 10 * TOLERANCE


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_experts_that_tie_go_to_the_lowest(kernels, tmp_path):
    model = random_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    save(model, tmp_path)
    for layer in model.model.layers:  # whichever transformers takes, make it one of the first two
        chosen = layer.mlp.gate(torch.ones(1, 72))[2][0]
        for matrices in layer.mlp.experts.parameters():
            matrices.data[chosen] = matrices.data[:2].clone()
    assert errors(model, tmp_path, **kernels).max() < TOLERANCE


# The tests above would notice a missing feature: without it, transformers moves far from itself.


def distance(model, other):
    return (reference_logprobs(model, PROMPT) - reference_logprobs(other, PROMPT)).abs().max()


@pytest.mark.full
@pytest.mark.parametrize(
    "variant",
    [
        "llama-tied-biased",
        "qwen2",
        "qwen3-moe",
        "gpt-oss",
        "gemma3",
        "gemma4-text-everything",
        "gpt2",
    ],
)
def test_every_norm_bias_scale_and_sink_matters(variant, checkpoint):
    model, _ = checkpoint(variant)
    kinds = {}
    for name, tensor in model.state_dict().items():
        if (tensor.ndim == 1 or "bias" in name) and not re.search("vision|modal", name):
            kinds.setdefault(re.sub(r"\d+\.", "", name), []).append(name)
    assert kinds
    crippled = copy.deepcopy(model)
    for kind, names in kinds.items():
        nothing = -1e4 if "sinks" in kind else 0 if "bias" in kind or variant == "gemma3" else 1
        crippled.load_state_dict(model.state_dict())
        for name in names:
            crippled.state_dict()[name].fill_(nothing)
        assert distance(model, crippled) > 100 * TOLERANCE, kind


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "part", "attribute", "nothing"),
    [
        ("qwen3", "self_attn", "q_norm", torch.nn.Identity()),
        ("qwen3", "self_attn", "k_norm", torch.nn.Identity()),
        ("llama-rope-yarn", "rotary_emb", "attention_scaling", 1.0),
        ("gpt-oss", "rotary_emb", "attention_scaling", 1.0),
        ("gemma3", "embed_tokens", "embed_scale", torch.ones(())),
        ("gemma4", "self_attn", "v_norm", torch.nn.Identity()),
        ("gemma4-moe", "router", "scalar_root_size", 1.0),
        ("gemma4-edge", "embed_tokens_per_layer", "embed_scale", torch.ones(())),
    ],
)
def test_a_part_left_out_is_noticed(variant, part, attribute, nothing, checkpoint):
    model, _ = checkpoint(variant)
    crippled = copy.deepcopy(model)
    for name, module in crippled.named_modules():
        if name.endswith(part):
            setattr(module, attribute, nothing)
    assert distance(model, crippled) > 100 * TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("mistral", {"sliding_window": 21}),
        ("qwen2-windows", {"max_window_layers": 2}),
        ("llama-no-sharing", {"rms_norm_eps": 1e-6}),
        *((name, rope(rope_type="default")) for name in VARIANTS if "rope" in name),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("qwen3-moe-partly-dense", {"norm_topk_prob": True}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("gpt-oss", {"swiglu_limit": 1e3}),
        ("gpt-oss", {"swiglu_alpha": 1.0}),
        ("gpt-oss", {"layer_types": [FULL, SLIDING, FULL]}),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma3", {"rope_parameters": None}),
        ("gemma3", {"hidden_activation": "silu"}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4", {"sliding_window": 21}),
        ("gpt2-tuned", {"scale_attn_by_inverse_layer_idx": False}),
        ("gpt2-tuned", {"layer_norm_epsilon": 1e-5}),
    ],
)
def test_a_setting_ignored_is_noticed(variant, change, checkpoint):
    model, _ = checkpoint(variant)
    family, settings = VARIANTS[variant]
    other = random_model(family, **settings | change)
    other.load_state_dict(model.state_dict())
    assert distance(model, other) > 100 * TOLERANCE

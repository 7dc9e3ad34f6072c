"""Each family against transformers, on every set of kernels."""

import copy
import re

import pytest
import torch

from tests.models.variants import (
    HYBRIDS,
    LATE_WINDOWS,
    LONG_TAIL,
    PROMPT,
    TOLERANCE,
    VARIANTS,
    errors,
    is_sampled,
    rope,
    tiered,
)
from tests.support.checkpoints import (
    FULL,
    LINEAR,
    MINISTRAL3,
    SLIDING,
    adds_one,
    edit_config,
    random_model,
    random_tokens,
    reference_logprobs,
    save,
)
from tests.support.running import ALL_KERNELS, KERNELS, all_logprobs, start


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("variant", tiered(VARIANTS))
def test_logprobs_match_transformers(variant, kernels, checkpoint):
    assert errors(*checkpoint(variant), **kernels).max() < TOLERANCE


@pytest.mark.parametrize("variant", [name for name in VARIANTS if not is_sampled(name)])
def test_the_long_tail_on_the_best_kernels(variant, checkpoint):
    assert errors(*checkpoint(variant)).max() < TOLERANCE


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


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        (
            "nemotron_h",
            {"layers_block_type": [LINEAR], "mamba_head_dim": 64, "ssm_state_size": 128},
        ),
    ],
    ids=["delta rule", "Mamba-2 alone"],
)
def test_states_of_the_published_size_over_a_long_prompt(family, sizes, kernels, tmp_path):
    model = random_model(family, use_cache=False, **sizes)
    tokens, ours = all_logprobs(start(save(model, tmp_path), **kernels), random_tokens(300), new=3)
    assert (ours - reference_logprobs(model, tokens[:-1])).abs().max() < TOLERANCE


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
        *HYBRIDS,
        *LONG_TAIL,
    ],
)
def test_every_norm_bias_scale_and_sink_matters(variant, checkpoint):
    model, _ = checkpoint(variant)
    kinds = {}
    for name, tensor in model.state_dict().items():
        if (tensor.ndim == 1 or "bias" in name) and not re.search("vision|visual|modal", name):
            kinds.setdefault(re.sub(r"\d+\.", "", name), []).append(name)
    assert kinds
    crippled = copy.deepcopy(model)
    for kind, names in kinds.items():
        is_added = "bias" in kind or "A_log" in kind or adds_one(VARIANTS[variant][0], kind)
        nothing = -1e4 if "sinks" in kind else 0 if is_added else 1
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
        ("qwen3.5", "linear_attn", "activation", None),
        ("qwen3.5", "linear_attn.norm", "activation", "sigmoid"),
        ("lfm3", "self_attn", "g_proj", None),
        ("lfm3", "layers.0", "post_operator_norm", torch.nn.Identity()),
        ("nemotron-h", "mixer.norm", "group_size", 80),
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
        ("qwen3.5", {"partial_rotary_factor": 0.5}),
        ("qwen3.5-text-tuned", {"rms_norm_eps": 1e-6}),
        ("qwen3.5-text-tuned", rope(rope_type="default", partial_rotary_factor=0.5)),
        ("qwen3-next-tuned", {"norm_topk_prob": True}),
        ("qwen3-next-tuned", {"hidden_act": "silu"}),
        ("lfm2-tuned", {"norm_eps": 1e-5}),
        ("lfm2-moe", {"norm_topk_prob": False}),
        ("lfm2-moe-tuned", {"routed_scaling_factor": 1.0}),
        ("lfm3", {"sliding_window": 21}),
        ("lfm3-tuned", {"rope_parameters": None}),
        ("nemotron-h", {"routed_scaling_factor": 1.0}),
        ("nemotron-h", {"mlp_hidden_act": "relu"}),
        ("nemotron-h-latent", {"topk_group": 4}),
        ("nemotron-h-tuned", {"time_step_limit": [0.0, 1.2]}),
        ("nemotron-h-tuned", {"time_step_limit": [0.3, 99.0]}),
        ("nemotron-h-tuned", {"layer_norm_epsilon": 1e-5}),
        *(("granite", {f"{x}_multiplier": 1.0}) for x in ("embedding", "attention", "residual")),
        ("granite", {"logits_scaling": 1.0}),
        ("granite", {"position_embedding_type": "rope"}),
        *(("granite3", {f"{x}_multiplier": 1.0}) for x in ("embedding", "attention", "residual")),
        *((name, {"sliding_window": 21}) for name in ("cohere2", "exaone4", "gemma2", "olmo3")),
        *((name, {"sliding_window": 21}) for name in ("muse-glimmer", "starcoder2", "phi3-window")),
        ("cohere2", {"logit_scale": 1.0}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("llama4", {"attention_chunk_size": 25}),
        ("llama4", {"floor_scale": 21}),
        ("llama4", {"use_qk_norm": False}),
        ("minimax-m2", {"rotary_dim": 16}),
        ("ministral3", rope(**MINISTRAL3["rope_parameters"] | {"llama_4_scaling_beta": 0.0})),
        ("muse-glimmer", {"qk_scale_factor": 1.0}),
        ("muse-glimmer-tuned", {"post_norm_eps": 1e-8}),
        ("muse-glimmer-tuned", {"layer_rope_theta": [1e4] * 3}),
        ("olmo3", {"rope_parameters": None}),
        ("phi3", {"original_max_position_embeddings": 128}),
        ("phi3", {"max_position_embeddings": 128}),
        ("qwen2-moe", {"norm_topk_prob": True}),
        ("smollm3", {"no_rope_layer_interval": 4}),
    ],
)
def test_a_setting_ignored_is_noticed(variant, change, checkpoint):
    model, _ = checkpoint(variant)
    family, settings = VARIANTS[variant]
    other = random_model(family, **settings | change)
    other.load_state_dict(model.state_dict())
    assert distance(model, other) > 100 * TOLERANCE

"""The tiny models that stand for each family and its options."""

import pytest

from tests.support.checkpoints import (
    CONV,
    FAMILY_SETTINGS,
    FULL,
    GEMMA4_EDGE,
    GEMMA4_MOE,
    HEAVY,
    LINEAR,
    MINISTRAL3,
    SLIDING,
    SPARSE,
    random_tokens,
    reference_logprobs,
)
from tests.support.running import all_logprobs, start
from tests.support.tiers import full

TOLERANCE = 2e-4  # on any logprob, in float32
PROMPT = random_tokens(70)

SHORT = {"original_max_position_embeddings": 64, "rope_theta": 1000.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 1000.0} | parameters}


GEMMA3_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    FULL: {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
}

# Those with recurrent layers. The plain name is as the family is published.
HYBRIDS = {
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5-text-tuned": (
        "qwen3_5_text",
        {"layer_types": [LINEAR, LINEAR, FULL], "tie_word_embeddings": True, "rms_norm_eps": 0.01}
        | {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 6}
        | rope(**YARN, partial_rotary_factor=0.5),
    ),
    "qwen3.5-moe": ("qwen3_5_moe", {}),
    "qwen3-next": ("qwen3_next", {}),
    "qwen3-next-tuned": (
        "qwen3_next",
        {"norm_topk_prob": False, "mlp_only_layers": [1], "hidden_act": "gelu"},
    ),
    "qwen4": ("qwen4", {"partial_rotary_factor": 0.25}),
    "qwen4-moe": ("qwen4_moe", {}),
    "qwen4-text-tuned": (
        "qwen4_text",
        {"layer_types": [FULL, LINEAR, FULL], "tie_word_embeddings": True, "rms_norm_eps": 0.01}
        | {"hc_count": 3, "indexer_compress_ratio": 3, "output_gate_type": "sigmoid"}
        | rope(**YARN, partial_rotary_factor=0.5),
    ),
    "glm5-next": ("glm5_next", {}),
    "glm5-next-tuned": (
        "glm5_next",
        {"layer_types": [LINEAR, FULL, FULL], "indexer_types": ["full", "full", "shared"]}
        | {"hc_mult": 2, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "linear_lower_bound": None}
        | {"index_kpool": 3, "index_topk": 12, "attention_bias": True, "rms_norm_eps": 0.01},
    ),
    "lfm2": ("lfm2", {}),
    "lfm2-tuned": (
        "lfm2",
        {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 12}
        | {"conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.01, "tie_word_embeddings": False},
    ),
    "lfm2-moe": ("lfm2_moe", {}),
    "lfm2-moe-tuned": (
        "lfm2_moe",
        {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    ),
    "lfm3": ("lfm3", {}),
    "lfm3-tuned": (
        "lfm3",
        {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}
        | {"layer_types": [SLIDING, CONV, CONV, FULL], "rope_parameters": GEMMA3_ROPE},
    ),
    "kimi-linear": ("kimi_linear", {}),
    "kimi-linear-tuned": (
        "kimi_linear",
        {"q_lora_rank": 28, "linear_conv_kernel_dim": 2, "norm_topk_prob": False}
        | {"mlp_layer_types": ["sparse", "dense", "sparse"], "rms_norm_eps": 0.01},
    ),
    "nemotron-h": ("nemotron_h", {}),
    "nemotron-h-latent": (
        "nemotron_h",
        {"layers_block_type": [LINEAR, FULL, "moe"], "moe_latent_size": 28}
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
    ),
    "nemotron-h-tuned": (
        "nemotron_h",
        {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "moe_latent_size": 28}
        | {"time_step_limit": [0.3, 1.2], "norm_topk_prob": False, "layer_norm_epsilon": 0.01},
    ),
    "granite": ("granitemoehybrid", {"tie_word_embeddings": True}),
    "granite-tuned": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True}
        | {"mamba_proj_bias": True, "mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_expand": 1},
    ),
}

# Prompts are longer than the original context, so transformers takes the long factors too.
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.2, 1.5], "long_factor": [1.1, 3.0, 9]}
BIASED = {"attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.01}

# Those that are made of the same parts as others. The plain name is as the family is published.
LONG_TAIL = {
    "cohere2": ("cohere2", {"logit_scale": 0.7}),
    "cohere2-tuned": (
        "cohere2",
        {"attention_bias": True, "tie_word_embeddings": False, "layer_norm_eps": 0.01}
        | {"layer_types": None, "sliding_window_pattern": 3, "logit_scale": 1.5},
    ),
    "deepseek-v3": ("deepseek_v3", rope(**YARN, mscale=1.0, mscale_all_dim=1.0)),
    "deepseek-v3-tuned": (
        "deepseek_v3",
        BIASED
        | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2}
        | {"norm_topk_prob": False, "first_k_dense_replace": 0}
        | rope(**YARN, mscale=1.0, mscale_all_dim=0.7),
    ),
    "deepseek-v3.2": ("deepseek_v32", rope(**YARN, mscale=1.0, mscale_all_dim=1.0)),
    "deepseek-v3.2-tuned": (
        "deepseek_v32",
        BIASED | {"index_topk": 33, "index_head_dim": 6} | rope(**YARN, attention_factor=1.3),
    ),
    "glm5": ("glm_moe_dsa", {}),
    "glm5-tuned": (
        "glm_moe_dsa",
        {"index_topk_pattern": "FSS", "mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "minimax-m3": ("minimax_m3_vl", {}),
    "minimax-m3-text-tuned": (
        "minimax_m3_vl_text",
        {"index_block_size": 16, "index_local_blocks": 2, "routed_scaling_factor": 1.5}
        | {"swiglu_limit": 1.5, "swiglu_alpha": 1.2, "rms_norm_eps": 0.01},
    ),
    "deepseek-v4": ("deepseek_v4", rope(**YARN)),
    "deepseek-v4-tuned": (
        "deepseek_v4",
        {"layer_types": [SPARSE, SPARSE, HEAVY], "compress_rates": {SPARSE: 3, HEAVY: 10}}
        | {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "rms_norm_eps": 0.01}
        | {"mlp_layer_types": ["moe", "moe", "hash_moe"], "scoring_func": "sigmoid", "o_groups": 6},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", {}),
    "glm4-moe-lite-tuned": (
        "glm4_moe_lite",
        BIASED | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "kimi-k2.5": ("kimi_k25", {"n_group": 1, "topk_group": 1}),
    "mistral4": ("mistral3", FAMILY_SETTINGS["mistral4"] | {"model_type": "mistral4"}),
    "mistral4-text-tuned": (
        "mistral4",
        {"first_k_dense_replace": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    ),
    "exaone4": ("exaone4", {"head_dim": 16} | rope(**LLAMA3, **SHORT)),
    "exaone4-no-window": ("exaone4", {"sliding_window": None, "layer_types": [FULL] * 3}),
    "gemma2": ("gemma2", {}),
    "gemma2-tuned": (
        "gemma2",
        BIASED | dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"]),
    ),
    "glm4-moe": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-tuned": (
        "glm4_moe",
        {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}
        | {"first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
    ),
    "granite3": ("granite", BIASED | {"mlp_bias": True}),
    "llama4": ("llama4", rope(**LLAMA3 | {"high_freq_factor": 1.0}, **SHORT)),
    "llama4-text-tuned": (
        "llama4_text",
        BIASED | {"use_qk_norm": False, "interleave_moe_layer_step": 2, "attn_scale": 0.4},
    ),
    "minimax-m2": ("minimax_m2", {}),
    "ministral3": ("mistral3", MINISTRAL3 | {"model_type": "ministral3"}),
    "ministral3-text-window": ("ministral3", {"sliding_window": 20}),
    "mistral3": ("mistral3", {"head_dim": 16, "sliding_window": None}),
    "muse-glimmer": ("muse_glimmer", {}),
    "muse-glimmer-tuned": (
        "muse_glimmer",
        {"attention_bias": True, "post_norm_eps": 0.05, "layer_rope_theta": [0, 1e4, 1e4]}
        | {"hidden_activation": "gelu", "rms_norm_eps": 0.01},
    ),
    "olmo2": ("olmo2", {}),
    "olmo2-tuned": ("olmo2", BIASED),
    "olmo3": ("olmo3", {"rope_parameters": {FULL: YARN | {"rope_theta": 5e5}}}),
    "phi3": (
        "phi3",
        {"original_max_position_embeddings": 16} | rope(**LONGROPE, partial_rotary_factor=0.5),
    ),
    "phi3-window": ("phi3", {"sliding_window": 20}),
    "qwen2-moe": ("qwen2_moe", {}),
    "qwen2-moe-tuned": (
        "qwen2_moe",
        LATE_WINDOWS | {"norm_topk_prob": True, "qkv_bias": False, "mlp_only_layers": [1]},
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    ),
    "qwen3-vl": ("qwen3_vl", {}),
    "qwen3-vl-moe": ("qwen3_vl_moe", {}),
    "smollm3": ("smollm3", {}),
    "smollm3-tuned": (
        "smollm3",
        BIASED | {"mlp_bias": True, "use_sliding_window": True, "sliding_window": 20},
    ),
    "starcoder2": ("starcoder2", {"sliding_window": 20}),
    "starcoder2-tuned": ("starcoder2", {"use_bias": False, "norm_epsilon": 0.01}),
}
# CI runs the others on the best kernels alone.
SAMPLED = ("cohere2", "deepseek-v3", "gemma2", "glm5", "llama4", "minimax-m2", "minimax-m3")

VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 48}),
    "llama-no-sharing": ("llama", {"num_key_value_heads": 6, "rms_norm_eps": 0.01}),
    "llama-rope-linear": ("llama", rope(rope_type="linear", factor=4.0)),
    "llama-rope-llama3": ("llama", rope(**LLAMA3, **SHORT)),
    "llama-rope-yarn": ("llama", rope(**YARN)),
    "llama-rope-yarn-tuned": (
        "llama",
        rope(**YARN, truncate=False, beta_fast=4.0, beta_slow=0.5, attention_factor=1.3),
    ),
    "llama-rope-proportional": ("llama", rope(rope_type="proportional", partial_rotary_factor=0.5)),
    "mistral": ("mistral", {"sliding_window": 20}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-windows": ("qwen2", LATE_WINDOWS),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-windows-biased": ("qwen3", {"head_dim": 24, "attention_bias": True, **LATE_WINDOWS}),
    "qwen3-moe": ("qwen3_moe", {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3-moe-partly-dense": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 20},
    ),
    "mixtral": ("mixtral", {"sliding_window": 20}),
    "gpt-oss": ("gpt_oss", {}),
    "gpt-oss-tuned": (
        "gpt_oss",
        {"swiglu_limit": 3.0, "swiglu_alpha": 1.2, "num_experts_per_tok": 5}
        | {"attention_bias": False},
    ),
    "gemma3": ("gemma3", {"rope_parameters": GEMMA3_ROPE}),
    "gemma3-text": (
        "gemma3_text",
        {"final_logit_softcapping": 3.0, "tie_word_embeddings": False, "attention_bias": True},
    ),
    "gemma4": ("gemma4", {}),
    "gemma4-unified": ("gemma4_unified", {}),
    "gemma4-moe": ("gemma4", GEMMA4_MOE),
    "gemma4-edge": ("gemma4", GEMMA4_EDGE),
    "gemma4-text-everything": (
        "gemma4_text",
        GEMMA4_EDGE | GEMMA4_MOE | {"attention_k_eq_v": True, "attention_bias": True},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-tuned": (
        "gpt2",
        {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.01}
        | {"tie_word_embeddings": False},
    ),
    **HYBRIDS,
    **LONG_TAIL,
}


def is_sampled(variant):
    return variant not in LONG_TAIL or variant in SAMPLED


def tiered(variants):
    """As a test's parameters, with most of the long tail left to the full tier."""
    return [pytest.param(name, marks=[] if is_sampled(name) else full) for name in variants]


def errors(model, folder, **settings):
    """Over a prompt in chunks and then single tokens."""
    llm = start(folder, max_num_batched_tokens=32, **settings)
    tokens, ours = all_logprobs(llm, PROMPT, new=6)
    return (ours - reference_logprobs(model, tokens[:-1])).abs()

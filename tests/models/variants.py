"""The tiny models that stand for each family and its options."""

from tests.support.checkpoints import (
    CONV,
    FULL,
    GEMMA4_EDGE,
    GEMMA4_MOE,
    LINEAR,
    SLIDING,
    random_tokens,
    reference_logprobs,
)
from tests.support.running import all_logprobs, start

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
}


def errors(model, folder, **settings):
    """Over a prompt in chunks and then single tokens."""
    llm = start(folder, max_num_batched_tokens=32, **settings)
    tokens, ours = all_logprobs(llm, PROMPT, new=6)
    return (ours - reference_logprobs(model, tokens[:-1])).abs()

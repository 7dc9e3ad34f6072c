"""The tiny models that stand for each family and its options."""

from tests.support.checkpoints import (
    FULL,
    GEMMA4_EDGE,
    GEMMA4_MOE,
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
}


def errors(model, folder, **settings):
    """Over a prompt in chunks and then single tokens."""
    llm = start(folder, max_num_batched_tokens=32, **settings)
    tokens, ours = all_logprobs(llm, PROMPT, new=6)
    return (ours - reference_logprobs(model, tokens[:-1])).abs()

"""The keys that llama.cpp's converter writes for each family, from transformers' config."""

import numpy as np
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.checkpoints import FULL, LINEAR, SLIDING

ARCHITECTURES = {
    **{family: family for family in ("bert", "gemma3", "gemma4", "gpt2", "lfm2", "lfm3", "qwen2")},
    **dict.fromkeys(["llama", "mistral", "mixtral"], "llama"),
    **{family: family for family in ("cohere2", "exaone4", "gemma2", "granite", "llama4", "phi3")},
    **{family: family for family in ("smollm3", "starcoder2")},
    **dict.fromkeys(["olmo2", "olmo3"], "olmo2"),
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    "minimax_m2": "minimax-m2",
    "ministral3": "mistral3",
    "muse_glimmer": "muse-glimmer",
    "nemotron_h": "nemotron_h_moe",
    "qwen2_5_vl": "qwen2vl",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vlmoe",
    "xlm-roberta": "bert",
}
KV_HEADS, PATTERN = "attention.head_count_kv", "attention.sliding_window_pattern"
# Each key is written if the config has one of these settings, and takes the first.
COPIED = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    KV_HEADS: "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling logit_scale output_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "attention.rope_pattern": "no_rope_layers",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers first_k_dense_replace",
    "moe_latent_size": "moe_latent_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim ssm_state_size mamba_d_state",
    "ssm.group_count": "linear_num_key_heads n_groups mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_num_heads mamba_n_heads",
}
NO_PATTERN = ("cohere2", "gemma2", "gpt_oss", "phi3")  # their files do not say which layers slide
SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_truncate": "truncate",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}


def architecture_keys(config):
    """The keys without the architecture's name, and the tensors that stand for settings."""
    family, settings, keys = config.model_type.removesuffix("_text"), config.to_dict(), {}
    for key, names in COPIED.items():
        found = (settings[name] for name in names.split() if settings.get(name) is not None)
        keys[key] = next(found, None)
    keys |= _own_keys(family, settings, keys)
    if not (rope := settings.get("rope_parameters")):
        return keys, {}
    keys["rope.freq_base_swa"] = rope.get(SLIDING, {}).get("rope_theta")
    rope = rope.get(FULL, rope)
    keys["rope.freq_base"] = rope["rope_theta"]
    size = keys["attention.key_length"] or config.hidden_size // config.num_attention_heads
    share, kind = rope.get("partial_rotary_factor", 1), rope["rope_type"]
    keys["rope.dimension_count"] = size if kind == "proportional" else int(size * share)
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = kind
        keys |= {f"rope.scaling.{key}": rope.get(name) for key, name in SCALING.items()}
    keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    keys["rope.dimension_sections"] = rope.get("mrope_section")
    if kind == "longrope":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1]
        ends = ("long", "short")
        return keys, {f"rope_factors_{x}.weight": np.float32(rope[f"{x}_factor"]) for x in ends}
    if kind == "proportional":
        divisors = np.where(np.arange(size // 2) < int(size * share) // 2, 1, 1e30)
    elif kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        divisors = plain / ROPE_INIT_FUNCTIONS[kind](config)[0].numpy()
    else:
        return keys, {}
    return keys, {"rope_freqs.weight": np.float32(divisors)}


def _own_keys(family, settings, keys):
    types = settings.get("layer_types") or settings.get("layers_block_type") or []
    own = {}
    if family.startswith(("gemma", "gpt_oss", "lfm3", "cohere", "exaone", "muse", "olmo3", "phi")):
        own["attention.sliding_window"] = settings["sliding_window"]
        is_unlisted = family in NO_PATTERN or not settings["sliding_window"]
        own[PATTERN] = None if is_unlisted else [kind == SLIDING for kind in types]
    if family.startswith(("lfm", "granitemoe", "nemotron")):
        own[KV_HEADS] = [keys[KV_HEADS] * (kind in (FULL, SLIDING)) for kind in types]
    if family.startswith(("qwen3_5", "qwen3_next")):
        own["attention.recurrent_layers"] = [kind == LINEAR for kind in types]
        own["ssm.inner_size"] = keys["ssm.time_step_rank"] * settings["linear_value_head_dim"]
    match family:
        case "gemma4":
            own |= _gemma4_keys(settings, types, keys)
        case "gpt_oss" | "llama4" | "minimax_m2":
            own["expert_feed_forward_length"] = settings["intermediate_size"]
            own["feed_forward_length"] = settings.get(
                "intermediate_size_mlp", keys["feed_forward_length"]
            )
        case "gpt2":
            own["feed_forward_length"] = settings["n_inner"] or 4 * settings["n_embd"]
        case "granitemoehybrid":
            own["ssm.inner_size"] = settings["mamba_expand"] * settings["hidden_size"]
            own["rope.scaling.finetuned"] = settings["position_embedding_type"] == "rope"
        case "nemotron_h":
            own["block_count"] = len(types)
            own["ssm.inner_size"] = settings["mamba_num_heads"] * settings["mamba_head_dim"]
            widths = {"moe": "moe_intermediate_size", "mlp": "intermediate_size"}
            own["feed_forward_length"] = [settings.get(widths.get(kind), 0) for kind in types]
        case "xlm-roberta":
            own["context_length"] = keys["context_length"] - settings["pad_token_id"] - 1
    return own


def _gemma4_keys(settings, types, keys):
    full = next(iter(settings["per_layer_config"].values()))
    heads = {SLIDING: keys[KV_HEADS], FULL: full.get("num_key_value_heads", keys[KV_HEADS])}
    first_wide = len(types) - settings["num_kv_shared_layers"] * settings["use_double_wide_mlp"]
    widths = [settings["intermediate_size"] * (1 + (i >= first_wide)) for i in range(len(types))]
    return {
        **{f"attention.{part}_length": full["head_dim"] for part in ("key", "value")},
        **{f"attention.{part}_length_swa": settings["head_dim"] for part in ("key", "value")},
        KV_HEADS: [heads[kind] for kind in types],
        "feed_forward_length": widths,
    }

"""Functions from a file's keys to parts of a config. Defaults are those of llama.cpp."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.keys import Keys
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.errors import StartError

Settings = dict[str, Any]

FULL, SLIDING, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
KV_HEADS, MLP_WIDTH = "attention.head_count_kv", "feed_forward_length"
RMS_EPS, EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
ROPE_TENSORS = {  # each has a number for every pair, which a config holds under this key
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
TRAINED_CONTEXT = "original_max_position_embeddings"
SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func
GEMMA2_27B_LAYERS, GEMMA3_27B_LAYERS, MAVERICK_EXPERTS = 46, 62, 128


def attention(keys: Keys, *, partial: bool = False) -> Settings:
    """Llama's heads, RoPE and norms."""
    heads, rope = _heads(keys), _rope(keys, partial=partial)
    return heads | {"rope_parameters": rope, "rms_norm_eps": keys.number(RMS_EPS)}


def mlp(keys: Keys) -> Settings:
    return keys.required(intermediate_size=MLP_WIDTH) | {"mlp_bias": keys.in_layers("ffn_up.bias")}


def mixtral(keys: Keys) -> Settings:
    """The architecture `llama` may have experts."""
    return {"model_type": "mixtral", **_experts(keys)} if keys.count("expert_count", 0) else {}


def qwen_experts(keys: Keys) -> Settings:
    keys.skip(MLP_WIDTH)
    shared = keys.optional(shared_expert_intermediate_size=SHARED_WIDTH)
    widths = keys.required(moe_intermediate_size=EXPERT_WIDTH) | shared
    return _experts(keys) | widths | {"norm_topk_prob": keys.flag("expert_weights_norm", True)}


def qwen2_experts(keys: Keys) -> Settings:
    own = {"norm_topk_prob": keys.flag("expert_weights_norm", False)}
    return qwen_experts(keys) | own | {"qkv_bias": _has_attention_bias(keys)}


def qwen_vl(keys: Keys) -> Settings:
    """These keys are for pictures: see `mmproj.py`."""
    keys.skip("rope.dimension_sections", "rope.section_order", "n_deepstack_layers")
    return {}


def phi3(keys: Keys) -> Settings:
    trained = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    window = keys.optional(sliding_window=WINDOW)
    return attention(keys, partial=True) | window | {TRAINED_CONTEXT: trained}


def ministral3(keys: Keys) -> Settings:
    settings = attention(keys)
    own = keys.optional(
        llama_4_scaling_beta="attention.temperature_scale",
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
    )
    settings["rope_parameters"] |= own | {"mscale": 1}
    return settings


def olmo(keys: Keys) -> Settings:
    """The architecture `olmo2` is Olmo 3 if it has windows."""
    if not keys.get(WINDOW):
        return attention(keys)
    settings = attention(keys) | _windows(keys, period=4) | {"model_type": "olmo3"}
    return _with_window_rope(keys, settings, keys.number("rope.freq_base", 10_000))


def exaone4(keys: Keys) -> Settings:
    return _windows(keys, period=4) if keys.get(WINDOW) else {"sliding_window": None}


def cohere2(keys: Keys) -> Settings:
    numbers = {"layer_norm_eps": keys.number(EPS), "logit_scale": keys.number("logit_scale")}
    return _heads(keys) | _windows(keys, period=4) | numbers | {"rope_parameters": _rope(keys)}


def starcoder2(keys: Keys) -> Settings:
    own = {"norm_epsilon": keys.number(EPS), "use_bias": _has_attention_bias(keys)}
    return _heads(keys) | own | {"rope_parameters": _rope(keys)}


def muse_glimmer(keys: Keys) -> Settings:
    """Its converter puts the queries' factor into the weight of their norm."""
    windows = _windows(keys, period=4)
    theta = keys.number("rope.freq_base", 10_000)
    return windows | {
        "layer_rope_theta": [theta * (kind == SLIDING) for kind in windows["layer_types"]],
        "qk_scale_factor": 1,
        "output_multiplier": keys.number("logit_scale"),
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
    }


def rope_pattern(keys: Keys) -> Settings:
    """Which layers have RoPE. Older files leave that to the family's rule."""
    key = "attention.rope_pattern"
    return {} if keys.get(key) is None else {"no_rope_layers": keys.by_layer(key)}


def llama4(keys: Keys) -> Settings:
    """No key says how long a chunk is, or that Maverick's heads have no norms."""
    if keys.get(WINDOW) is not None:  # llama.cpp takes a zero for RoPE in every layer
        raise keys.invalid(WINDOW, "absent, as in Scout and Maverick")
    sizes = keys.required(
        intermediate_size=EXPERT_WIDTH,
        intermediate_size_mlp=MLP_WIDTH,
        interleave_moe_layer_step="interleave_moe_layer_step",
    )
    has_norms = keys.count("expert_count") != MAVERICK_EXPERTS
    return _experts(keys, SIGMOID) | sizes | rope_pattern(keys) | {"use_qk_norm": has_norms}


def minimax_m2(keys: Keys) -> Settings:
    keys.skip(MLP_WIDTH)
    width = keys.required(intermediate_size=EXPERT_WIDTH)
    return attention(keys, partial=True) | _experts(keys, SIGMOID) | width


def glm4_moe(keys: Keys) -> Settings:
    return {
        **attention(keys, partial=True),
        **_grouped_experts(keys),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
        "use_qk_norm": keys.in_layers("attn_q_norm.weight"),
    }


def delta_net(keys: Keys) -> Settings:
    """Qwen's hybrids."""
    qwen_vl(keys)
    period = keys.count("full_attention_interval", 4)
    recurrent = [(layer + 1) % period for layer in keys.layers]
    if keys.get("attention.recurrent_layers") is not None:
        recurrent = keys.by_layer("attention.recurrent_layers")
    return {
        **attention(keys, partial=True),
        **keys.required(
            linear_conv_kernel_dim="ssm.conv_kernel",
            linear_key_head_dim="ssm.state_size",
            linear_num_key_heads="ssm.group_count",
            linear_num_value_heads="ssm.time_step_rank",
        ),
        "linear_value_head_dim": _quotient(keys, "ssm.inner_size", "ssm.time_step_rank"),
        "layer_types": [LINEAR if each else FULL for each in recurrent],
    }


def gpt_oss(keys: Keys) -> Settings:
    keys.skip(MLP_WIDTH)
    settings = attention(keys) | _experts(keys)
    settings["rope_parameters"].setdefault("truncate", False)  # older files have no key for it
    sizes = keys.required(intermediate_size=EXPERT_WIDTH, sliding_window=WINDOW)
    return settings | sizes | {"layer_types": _window_types(keys, period=2)}


def gemma2(keys: Keys) -> Settings:
    caps = {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    scalar = _gemma_scalar(keys, GEMMA2_27B_LAYERS)
    return keys.optional(sliding_window=WINDOW, **caps) | {"query_pre_attn_scalar": scalar}


def gemma3(keys: Keys) -> Settings:
    settings = _with_window_rope(keys, attention(keys))
    types = _window_types(keys, period=6)
    return {
        **settings,
        **keys.optional(sliding_window=WINDOW, final_logit_softcapping="final_logit_softcapping"),
        "layer_types": types if keys.get(WINDOW) else [FULL] * len(types),
        "query_pre_attn_scalar": _gemma_scalar(keys, GEMMA3_27B_LAYERS),
    }


def _gemma_scalar(keys: Keys, layers_of_27b: int) -> float:
    """No key says that the largest size scales its scores otherwise."""
    if len(keys.layers) == layers_of_27b:
        return keys.count("embedding_length") / keys.count("attention.head_count")
    return _head_size(keys)


def gemma4(keys: Keys) -> Settings:
    types = _window_types(keys, period=6)
    if types[-1] != FULL:
        raise keys.invalid(WINDOW_PATTERN, "false for the last layer")
    sizes = {FULL: _head_size(keys), SLIDING: keys.count("attention.key_length_swa")}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, sizes[SLIDING], "the size of a head")
    layers = enumerate(zip(types, keys.by_layer(KV_HEADS), strict=True))
    heads = {str(i): {"head_dim": sizes[kind], "num_key_value_heads": n} for i, (kind, n) in layers}
    widths, shared = keys.by_layer(MLP_WIDTH), keys.count("attention.shared_kv_layers", 0)
    first_full = f"blk.{types.index(FULL)}"
    settings = {
        **keys.required(num_attention_heads="attention.head_count", sliding_window=WINDOW),
        **keys.optional(final_logit_softcapping="final_logit_softcapping"),
        "layer_types": types,
        "per_layer_config": heads,
        "attention_k_eq_v": not any(
            f"{first_full}.{name}.weight" in keys.tensors for name in ("attn_v", "attn_qkv")
        ),
        "attention_bias": _has_attention_bias(keys),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": keys.rows("token_embd.weight"),
        "rope_parameters": _rope(keys),
        "rms_norm_eps": keys.number(RMS_EPS),
    }
    if keys.in_layers("ffn_gate_inp.weight"):
        settings |= {"enable_moe_block": True} | keys.required(
            num_experts="expert_count",
            top_k_experts="expert_used_count",
            moe_intermediate_size=EXPERT_WIDTH,
        )
    else:
        keys.skip("expert_")
    return _with_window_rope(keys, settings)


def lfm2(keys: Keys) -> Settings:
    return {
        **keys.required(conv_L_cache="shortconv.l_cache"),
        "layer_types": [FULL if heads else CONV for heads in keys.by_layer(KV_HEADS)],
        "conv_bias": keys.in_layers("shortconv.conv.bias"),
        "norm_eps": keys.number(RMS_EPS),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_experts(keys: Keys) -> Settings:
    return {
        **_experts(keys, SIGMOID),
        **keys.required(moe_intermediate_size=EXPERT_WIDTH),
        **keys.optional(routed_scaling_factor="expert_weights_scale"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
        "num_dense_layers": keys.count("leading_dense_block_count", 0),
        "use_expert_bias": keys.in_layers("exp_probs_b.bias"),
    }


def lfm3(keys: Keys) -> Settings:
    layers = zip(_window_types(keys, period=1), keys.by_layer(KV_HEADS), strict=True)
    return {
        **_with_window_rope(keys, attention(keys)),
        **keys.required(sliding_window=WINDOW),
        "layer_types": [kind if heads else CONV for kind, heads in layers],
        "use_sandwich_norm": keys.in_layers("post_attention_norm.weight"),
        "use_attention_gate": keys.in_layers("attn_gate.weight"),
    }


def nemotron_h(keys: Keys) -> Settings:
    keys.skip("rope.")
    wide = "moe" if keys.count("expert_count", 0) else "mlp"
    layers = zip(keys.by_layer(MLP_WIDTH), keys.by_layer(KV_HEADS), strict=True)
    return {
        **_heads(keys),
        **keys.optional(intermediate_size=MLP_WIDTH),
        **keys.required(
            conv_kernel="ssm.conv_kernel",
            ssm_state_size="ssm.state_size",
            n_groups="ssm.group_count",
            mamba_num_heads="ssm.time_step_rank",
        ),
        "mamba_head_dim": _quotient(keys, "ssm.inner_size", "ssm.time_step_rank"),
        "layers_block_type": [wide if mlp else FULL if heads else LINEAR for mlp, heads in layers],
        "layer_norm_epsilon": keys.number(EPS if keys.get(EPS) else RMS_EPS),
        "use_bias": keys.in_layers("ssm_in.bias"),
        "use_conv_bias": keys.in_layers("ssm_conv1d.bias"),
        "mlp_bias": keys.in_layers("ffn_up.bias", "ffn_up_shexp.bias"),
    }


def nemotron_experts(keys: Keys) -> Settings:
    return {
        **_grouped_experts(keys),
        **keys.required(moe_shared_expert_intermediate_size=SHARED_WIDTH),
        **keys.optional(moe_latent_size="moe_latent_size"),
        "mtp_layers_block_type": [FULL, "moe"],
    }


def granite(keys: Keys) -> Settings:
    settings = attention(keys) | keys.optional(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    settings.setdefault("attention_multiplier", settings["head_dim"] ** -0.5)
    has_rope = keys.flag("rope.scaling.finetuned", True)  # llama.cpp has given it this meaning
    settings["position_embedding_type"] = "rope" if has_rope else "nope"
    settings["layer_types"] = [FULL if heads else LINEAR for heads in keys.by_layer(KV_HEADS)]
    if LINEAR not in settings["layer_types"]:
        keys.skip("ssm.")
    if keys.count("expert_count", 0):
        widths = keys.required(intermediate_size=MLP_WIDTH, shared_intermediate_size=SHARED_WIDTH)
        return settings | widths | _experts(keys)
    keys.skip("expert_used_count")
    width = keys.count(SHARED_WIDTH, keys.count(MLP_WIDTH))
    return settings | {"num_local_experts": 0, "shared_intermediate_size": width}


def granite_mamba(keys: Keys) -> Settings:
    return {
        **keys.required(
            mamba_d_conv="ssm.conv_kernel",
            mamba_d_state="ssm.state_size",
            mamba_n_groups="ssm.group_count",
            mamba_n_heads="ssm.time_step_rank",
        ),
        "mamba_expand": _quotient(keys, "ssm.inner_size", "embedding_length"),
        "mamba_proj_bias": keys.in_layers("ssm_in.bias"),
        "mamba_conv_bias": keys.in_layers("ssm_conv1d.bias"),
    }


def gpt2(keys: Keys) -> Settings:
    return _plain_heads(keys) | {
        **keys.required(n_inner=MLP_WIDTH),
        "layer_norm_epsilon": keys.number(EPS),
    }


def bert(keys: Keys) -> Settings:
    """RoBERTa's files are BERT's: the converter drops the positions before the first."""
    if ("cls.weight" in keys.tensors) != ("cls.output.weight" in keys.tensors):
        raise StartError(
            "The GGUF file has only one of cls.weight and cls.output.weight, the two layers of a "
            "classifier, as llama.cpp's converter drops BERT's pooler: use the original checkpoint."
        )
    return _plain_heads(keys) | {
        **keys.required(intermediate_size=MLP_WIDTH),
        **keys.optional(hidden_act="hidden_activation"),
        "layer_norm_eps": keys.number(EPS),
        "type_vocab_size": keys.rows("token_types.weight"),
        "is_causal": keys.flag("attention.causal", False),
    }


def _heads(keys: Keys) -> Settings:
    heads = keys.required(num_attention_heads="attention.head_count")
    return {
        **heads,
        "num_key_value_heads": heads["num_attention_heads"],
        **keys.optional(num_key_value_heads=KV_HEADS),
        "head_dim": _head_size(keys),
        "attention_bias": _has_attention_bias(keys),
    }


def _plain_heads(keys: Keys) -> Settings:
    """Each has its own keys and values, and its share of the width, or a shape will differ."""
    keys.skip(KV_HEADS, "attention.key_length", "attention.value_length")
    return keys.required(num_attention_heads="attention.head_count")


def _head_size(keys: Keys) -> int:
    share = keys.count("embedding_length") // keys.count("attention.head_count")
    size = keys.count("attention.key_length", share or None)
    keys.expect("attention.value_length", size, "the size of a key")
    return size


def _has_attention_bias(keys: Keys) -> bool:
    return keys.in_layers("attn_q.bias", "attn_qkv.bias")


def _experts(keys: Keys, scoring: int = SOFTMAX) -> Settings:
    keys.expect("expert_gating_func", scoring, "as in the rest of this family")
    return keys.required(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")


def _grouped_experts(keys: Keys) -> Settings:
    """DeepSeek's router."""
    return {
        **_experts(keys, SIGMOID),
        **keys.required(moe_intermediate_size=EXPERT_WIDTH),
        **keys.optional(
            n_shared_experts="expert_shared_count",
            n_group="expert_group_count",
            topk_group="expert_group_used_count",
            routed_scaling_factor="expert_weights_scale",
        ),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
    }


def _quotient(keys: Keys, key: str, divisor: str) -> int:
    quotient, rest = divmod(keys.count(key), keys.count(divisor))
    if rest:
        raise keys.invalid(key, f"a multiple of {divisor}")
    return quotient


def _windows(keys: Keys, period: int) -> Settings:
    return keys.required(sliding_window=WINDOW) | {"layer_types": _window_types(keys, period)}


def _window_types(keys: Keys, period: int) -> list[str]:
    """From a flag for each layer, or from the period with which a full layer comes."""
    if isinstance(keys.get(WINDOW_PATTERN), list):
        slides = keys.by_layer(WINDOW_PATTERN)
    else:
        period = keys.count(WINDOW_PATTERN, period)
        slides = [(layer + 1) % period for layer in keys.layers]
    return [SLIDING if each else FULL for each in slides]


def _with_window_rope(keys: Keys, settings: Settings, usual_theta: float = 10_000) -> Settings:
    """Window layers have a theta of their own, and no scaling."""
    window = {"rope_theta": keys.number("rope.freq_base_swa", usual_theta)}
    return settings | {"rope_parameters": {FULL: settings["rope_parameters"], SLIDING: window}}


def _rope(keys: Keys, *, partial: bool = False) -> Settings:
    size = _head_size(keys)
    if not partial:
        keys.expect("rope.dimension_count", size, "the size of a head")
    turning = keys.count("rope.dimension_count", size, maximum=size)
    rope = _rope_scaling(keys) | {"rope_theta": keys.number("rope.freq_base", 10_000)}
    if partial:  # rounded up, since the model rounds its product down
        rope["partial_rotary_factor"] = math.nextafter(turning / size, 1)
    for name in filter(keys.tensors.get, ROPE_TENSORS):
        found = keys.tensors[name]
        fits = found.dtype in FLOAT_BYTES and found.shape == (turning // 2,)
        if not fits or not np.all((numbers := keys.read(name).float32()) > 0):
            raise StartError(
                f"{name} must be {turning // 2} positive floats: convert the model again."
            )
        rope[ROPE_TENSORS[name]] = numbers.tolist()
    if "long_factor" in rope or "short_factor" in rope:
        if "rope_type" in rope:
            raise keys.invalid("rope.scaling.factor", "1 beside LongRoPE's factors")
        rope |= keys.required(**{TRAINED_CONTEXT: "rope.scaling.original_context_length"})
        magnitude = keys.number("rope.scaling.attn_factor", 1)
        rope |= {"rope_type": "longrope", "attention_factor": magnitude}
    return rope


def _rope_scaling(keys: Keys) -> Settings:
    keys.skip("rope.scaling.finetuned")
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.invalid("rope.scaling.type", "none, linear or yarn")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    if kind != "yarn" or factor == 1:
        keys.skip("rope.scaling.original_context_length", "rope.scaling.yarn_")
        if kind == "none" or factor == 1:
            return {}
        trained = max(1, int(keys.count("context_length") / factor))  # which is the scaled length
        return {"rope_type": kind, "factor": factor, TRAINED_CONTEXT: trained}
    context = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    scaling = {"rope_type": kind, "factor": factor, TRAINED_CONTEXT: context}
    if keys.get("rope.scaling.yarn_truncate") is not None:
        scaling["truncate"] = keys.flag("rope.scaling.yarn_truncate", True)
    # Below 1 it is a config's `attn_factor`, which neither transformers nor llama.cpp reads.
    if keys.get(key := "rope.scaling.yarn_attn_factor") and keys.number(key) >= 1:
        scaling["attention_factor"] = keys.number(key)
    betas = {f"beta_{end}": f"rope.scaling.yarn_beta_{end}" for end in ("fast", "slow")}
    return scaling | keys.optional(**betas)

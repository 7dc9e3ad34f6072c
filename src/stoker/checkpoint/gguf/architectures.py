"""The architectures that a GGUF file may have, and what it calls each family's tensors.

A module goes by transformers' name for it, which within a layer starts after the layer's number.
Its value is GGUF's name, without `blk.N.` and the suffix. Spaces part the places of a fused
module's parts, and bars part alternatives, of which the first that the file has is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.checkpoint.gguf import settings as read
from stoker.checkpoint.gguf.keys import Keys


@dataclass(frozen=True)
class Architecture:
    """How to read the files of one `general.architecture`."""

    model_type: str
    readers: Sequence[Callable[[Keys], read.Settings]]  # of its config; a later one wins
    names: Mapping[str, str] = field(default_factory=dict)  # beside and over `NAMES`
    order: Literal["rope_pairs", "value_heads"] | None = None  # see weights/gguf.py
    overflows: bool = False  # whether its activations are too large for float16
    head_is_apart: bool = True  # transformers has an MTP head under `mtp.`, not as one more layer


def _within(module: str, **parts: str) -> dict[str, str]:
    return {f"{module}.{part}": name for part, name in parts.items()}


def _mlp(
    module: str, suffix: str = "", parts: str = "gate_proj up_proj down_proj"
) -> dict[str, str]:
    names = (f"ffn_{name}{suffix}" for name in ("gate", "up", "down"))
    return _within(module, **dict(zip(parts.split(), names, strict=True)))


def _attention(module: str) -> dict[str, str]:
    return _within(
        module,
        **{f"{x}_proj": f"attn_{x}" for x in "qkv"},
        **{f"{x}_norm": f"attn_{x}_norm" for x in "qk"},
        **{f"{x}_scale": f"attn_{x}.{x}_scale" for x in "kv"},
        o_proj="attn_output",
    )


def _recurrence(module: str) -> dict[str, str]:
    matrices = {"in_proj": "ssm_in", "out_proj": "ssm_out", "conv1d": "ssm_conv1d"}
    vectors = {"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias", "norm": "ssm_norm"}
    return _within(module, **matrices, **vectors)


NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "score": "cls.output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    **_attention("self_attn"),
    **_mlp("mlp"),
    **_mlp("mlp.experts.{expert}", "_exps"),
}
# Tensors in which a converter may have put others one after another.
JOINS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

_MIXTRAL = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    **_mlp("block_sparse_moe.experts.{expert}", "_exps", "w1 w3 w2"),
}
_MINIMAX = _MIXTRAL | {"block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias"}
_QWEN2_MOE = {"mlp.shared_expert_gate": "ffn_gate_inp_shexp", **_mlp("mlp.shared_expert", "_shexp")}
_QWEN_HYBRID = _QWEN2_MOE | {
    "post_attention_layernorm": "post_attention_norm",
    **_recurrence("linear_attn"),
    **_within(
        "linear_attn",
        in_proj_qkv="attn_qkv",
        in_proj_z="attn_gate",
        in_proj_b="ssm_beta",
        in_proj_a="ssm_alpha",
        in_proj_qkvz="attn_qkv attn_qkv attn_qkv attn_gate | ssm_in",
        in_proj_ba="ssm_ba",
    ),
    **_within(
        "mtp",
        pre_fc_norm_embedding="nextn.enorm",
        pre_fc_norm_hidden="nextn.hnorm",
        fc="nextn.eh_proj",
        norm="nextn.shared_head_norm",
    ),
}
_GPT_OSS = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
}
_GEMMA3 = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_MUSE = _GEMMA3 | {"self_attn.gate_proj": "attn_gate"}
_GEMMA4 = _GEMMA3 | {
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",  # NVFP4's own scale is folded into it
    **_mlp("experts.{expert}", "_exps"),
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_LFM = {
    "model.embedding_norm": "token_embd_norm | output_norm",
    "operator_norm": "attn_norm",
    "post_operator_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "post_ffn_norm": "post_ffw_norm",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **_within(
        "self_attn",
        q_layernorm="attn_q_norm",
        k_layernorm="attn_k_norm",
        gate_proj="attn_gate",
        out_proj="attn_output",
    ),
    **_within("feed_forward", gate="ffn_gate_inp", expert_bias="exp_probs_b.bias"),
    **_mlp("feed_forward", parts="w1 w3 w2"),
    **_mlp("feed_forward.experts.{expert}", "_exps", "w1 w3 w2"),
}
_NEMOTRON = {
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    **_attention("mixer"),
    **_recurrence("mixer"),
    **_mlp("mixer"),
    **_mlp("mixer.experts.{expert}", "_exps"),
    **_mlp("mixer.shared_experts", "_shexp"),
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **{part: f"nextn.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    "mtp.layers.1.norm": "post_attention_norm",  # the head's two layers are one block
    "final_layernorm": "nextn.shared_head_norm",
}
_GRANITE = {
    **_recurrence("mamba"),
    "block_sparse_moe.router": "ffn_gate_inp",
    **_mlp("block_sparse_moe.experts.{expert}", "_exps"),
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp | ffn_gate ffn_up",
    "shared_mlp.output_linear": "ffn_down_shexp | ffn_down",
}
_GLM = {
    "post_attention_layernorm": "post_attention_norm",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **_mlp("mlp.shared_experts", "_shexp"),
    **{part: f"nextn.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    **{f"shared_head.{part}": f"nextn.shared_head_{part}" for part in ("norm", "head")},
}
_LLAMA4 = {
    "feed_forward.router": "ffn_gate_inp",
    **_mlp("feed_forward"),
    **_mlp("feed_forward.experts.{expert}", "_exps"),
    **_mlp("feed_forward.shared_expert", "_shexp"),
}
_PHI3 = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
_STARCODER2 = _within("mlp", c_fc="ffn_up", c_proj="ffn_down")
_GPT2 = _STARCODER2 | {
    **_within("model", wte="token_embd", wpe="position_embd", ln_f="output_norm"),
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    **_within("attn", c_attn="attn_qkv", c_proj="attn_output"),
}
_BERT = {
    **_within(
        "model.embeddings",
        word_embeddings="token_embd",
        token_type_embeddings="token_types",
        position_embeddings="position_embd",
        LayerNorm="token_embd_norm",
    ),
    **_within("attention.self", query="attn_q", key="attn_k", value="attn_v"),
    **_within("attention.output", dense="attn_output", LayerNorm="attn_output_norm"),
    "intermediate.dense": "ffn_up",
    **_within("output", dense="ffn_down", LayerNorm="layer_output_norm"),
    "model.pooler.dense": "cls",
    "classifier": "cls.output",
}

_DENSE = (read.attention, read.mlp)
_QWEN_MOE_HYBRID = (read.delta_net, read.qwen_experts)
_NEMOTRON_MOE = (read.nemotron_h, read.nemotron_experts)
_GRANITE_HYBRID = (read.granite, read.granite_mamba)
ARCHITECTURES = {
    "bert": Architecture("bert", [read.bert], _BERT),
    "cohere2": Architecture("cohere2", [read.cohere2, read.mlp]),
    "exaone4": Architecture("exaone4", [*_DENSE, read.exaone4], _GEMMA3),
    "gemma2": Architecture("gemma2", [*_DENSE, read.gemma2], _GEMMA3, overflows=True),
    "gemma3": Architecture("gemma3_text", [read.gemma3, read.mlp], _GEMMA3, overflows=True),
    "gemma4": Architecture("gemma4_text", [read.gemma4], _GEMMA4, overflows=True),
    "glm4moe": Architecture("glm4_moe", [read.glm4_moe, read.mlp], _GLM, head_is_apart=False),
    "gpt-oss": Architecture("gpt_oss", [read.gpt_oss], _GPT_OSS),
    "gpt2": Architecture("gpt2", [read.gpt2], _GPT2),
    "granite": Architecture("granitemoehybrid", [read.granite], _GRANITE, "rope_pairs"),
    "granitehybrid": Architecture("granitemoehybrid", _GRANITE_HYBRID, _GRANITE, "rope_pairs"),
    "granitemoe": Architecture("granitemoehybrid", [read.granite], _GRANITE, "rope_pairs"),
    "lfm2": Architecture("lfm2", [*_DENSE, read.lfm2], _LFM),
    "lfm2moe": Architecture("lfm2_moe", [*_DENSE, read.lfm2, read.lfm2_experts], _LFM),
    "lfm3": Architecture("lfm3", [read.mlp, read.lfm2, read.lfm3], _LFM),
    "llama": Architecture("llama", [*_DENSE, read.mixtral], _MIXTRAL, "rope_pairs"),
    "llama4": Architecture("llama4_text", [read.attention, read.llama4], _LLAMA4),
    "minimax-m2": Architecture("minimax_m2", [read.minimax_m2], _MINIMAX),
    "mistral3": Architecture("ministral3", [read.ministral3, read.mlp], order="rope_pairs"),
    "muse-glimmer": Architecture(
        "muse_glimmer_text", [*_DENSE, read.muse_glimmer], _MUSE, "rope_pairs"
    ),
    "nemotron_h": Architecture("nemotron_h", [read.nemotron_h], _NEMOTRON, "rope_pairs"),
    "nemotron_h_moe": Architecture("nemotron_h", _NEMOTRON_MOE, _NEMOTRON, "rope_pairs"),
    "olmo2": Architecture("olmo2", [read.olmo, read.mlp], _GEMMA3),
    "phi3": Architecture("phi3", [read.phi3, read.mlp], _PHI3),
    "qwen2": Architecture("qwen2", _DENSE),
    "qwen2moe": Architecture("qwen2_moe", [read.attention, read.qwen2_experts], _QWEN2_MOE),
    "qwen2vl": Architecture("qwen2", [*_DENSE, read.qwen_vl]),
    "qwen3": Architecture("qwen3", _DENSE),
    "qwen35": Architecture("qwen3_5_text", [read.delta_net, read.mlp], _QWEN_HYBRID, "value_heads"),
    "qwen35moe": Architecture("qwen3_5_moe_text", _QWEN_MOE_HYBRID, _QWEN_HYBRID, "value_heads"),
    "qwen3moe": Architecture("qwen3_moe", [read.attention, read.qwen_experts]),
    "qwen3next": Architecture("qwen3_next", _QWEN_MOE_HYBRID, _QWEN_HYBRID),
    "qwen3vl": Architecture("qwen3", [*_DENSE, read.qwen_vl]),
    "qwen3vlmoe": Architecture("qwen3_moe", [read.attention, read.qwen_experts, read.qwen_vl]),
    "smollm3": Architecture("smollm3", [*_DENSE, read.rope_pattern], order="rope_pairs"),
    "starcoder2": Architecture("starcoder2", [read.starcoder2, read.mlp], _STARCODER2),
}

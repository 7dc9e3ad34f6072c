"""GLM-4.5 to 4.7: DeepSeek's experts, and Llama's attention with RoPE on half of each head."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import deepseek_v3
from stoker.models.layers import common, experts
from stoker.models.layers.attention import self_attention
from stoker.models.layers.common import Block

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
}


def build(config: Config) -> Graph:
    return deepseek_v3.decoder(config.with_defaults(**DEFAULTS), layer)


def layer(config: Config) -> Block:
    bias, has_norms = config.flag("attention_bias"), config.flag("use_qk_norm")
    attention = self_attention(config, qkv_bias=bias, head_norms=has_norms, partial_rope=True)
    return common.decoder_layer(config, attention, experts.with_shared_experts(config))

"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list of which of them have experts."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import deepseek_v3
from stoker.models.layers import common, experts
from stoker.models.layers.common import Block

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def build(config: Config) -> Graph:
    return deepseek_v3.decoder(config.with_defaults(**DEFAULTS), layer)


def layer(config: Config) -> Block:
    mlp = experts.with_shared_experts(config, listed=True)
    return common.decoder_layer(config, deepseek_v3.attention(config), mlp)

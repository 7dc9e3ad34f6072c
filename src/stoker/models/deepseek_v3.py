"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and grouped experts beside shared ones."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers import common, experts
from stoker.models.layers.common import Block
from stoker.models.layers.latent import latent_attention, rotary_size, score_gain
from stoker.models.layers.rope import rope_parameters, rope_table

DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def build(config: Config) -> Graph:
    return decoder(config.with_defaults(**DEFAULTS), layer)


def decoder(config: Config, layer: Callable[[Config], Block]) -> Graph:
    """A model of such layers, whose checkpoint may have more of them as MTP heads."""
    graph = common.language_model(config, layer(config))
    return common.with_harmless(graph, *experts.draft_layers(config))


def layer(config: Config) -> Block:
    return common.decoder_layer(config, attention(config), experts.with_shared_experts(config))


def attention(config: Config) -> Block:
    rope = rope_parameters(config)
    return latent_attention(config, rope_table(rope, rotary_size(config)), score_gain(rope))

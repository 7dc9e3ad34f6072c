"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, beside which every token takes a shared one."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import self_attention, sliding_windows
from stoker.models.layers.common import Block, decoder, gated_mlp, spelling
from stoker.models.layers.experts import with_gated_shared_expert
from stoker.models.qwen3_moe import in_sparse_layers

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 16,
    "sliding_window": 4096,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "norm_topk_prob": False,
}


def build(config: Config) -> Graph:
    config, windows = config.with_defaults(**DEFAULTS), None
    if config.flag("use_sliding_window"):
        end = config.count("max_window_layers", 28, minimum=0)
        windows = sliding_windows(config, lambda layer: layer < end and layer % 2 == 0)
    attention = self_attention(config, qkv_bias=config.flag("qkv_bias", True), windows=windows)
    return decoder(config, attention, feed_forward(config))


def feed_forward(config: Config) -> Block:
    if not config.count(spelling(config, "num_local_experts", "num_experts"), minimum=0):
        return gated_mlp(config)
    return in_sparse_layers(config, with_gated_shared_expert(config, published_stacked=False))

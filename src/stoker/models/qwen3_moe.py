"""Qwen3-MoE: Qwen3 with experts in place of all or some of its MLPs."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Node, Route
from stoker.models.layers.attention import same_windows, self_attention
from stoker.models.layers.common import Block, activation, decoder, gated_mlp, layer_numbers, linear
from stoker.models.layers.experts import experts, routing, separate, stacked

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    num_experts, k = routing(config)
    width = config.count("moe_intermediate_size")

    def mixture(x: Node, name: str, layer: int) -> Node:
        route = Route(linear(x, f"{name}.mlp.gate", num_experts), k, config.flag("norm_topk_prob"))
        layouts = [
            separate(f"{name}.mlp.experts"),
            stacked(f"{name}.mlp.experts", width),
            stacked(f"{name}.mlp.experts", width, transposed=True),  # as Qwen3-VL is published
        ]
        return experts(x, route, width, activation(config), layouts)

    bias = config.flag("attention_bias")
    windows = same_windows(config) if config.flag("use_sliding_window") else None
    attention = self_attention(
        config, qkv_bias=bias, output_bias=bias, head_norms=True, windows=windows
    )
    return decoder(config, attention, in_sparse_layers(config, mixture))


def in_sparse_layers(config: Config, mixture: Block) -> Block:
    """`mixture` in the layers that have experts, and a plain MLP in the others."""
    dense, step = layer_numbers(config, "mlp_only_layers"), config.count("decoder_sparse_step", 1)

    def block(x: Node, name: str, layer: int) -> Node:
        is_dense = layer in dense or (layer + 1) % step
        return (gated_mlp(config) if is_dense else mixture)(x, name, layer)

    return block

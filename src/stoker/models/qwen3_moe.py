"""Qwen3-MoE: Qwen3 with experts in place of all or some of its MLPs."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Node, Route
from stoker.models.layers.attention import same_windows, self_attention
from stoker.models.layers.common import activation, decoder, gated_mlp, linear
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
    width, step = config.count("moe_intermediate_size"), config.count("decoder_sparse_step", 1)
    dense_layers = config.values.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or any(type(layer) is not int for layer in dense_layers):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    dense = set(dense_layers)

    def mlp(x: Node, name: str, layer: int) -> Node:
        if layer in dense or (layer + 1) % step:
            return gated_mlp(config)(x, name, layer)
        route = Route(linear(x, f"{name}.mlp.gate", num_experts), k, config.flag("norm_topk_prob"))
        layouts = [separate(f"{name}.mlp.experts"), stacked(f"{name}.mlp.experts", width)]
        return experts(x, route, width, activation(config), layouts)

    bias = config.flag("attention_bias")
    windows = same_windows(config) if config.flag("use_sliding_window") else None
    attention = self_attention(
        config, qkv_bias=bias, output_bias=bias, head_norms=True, windows=windows
    )
    return decoder(config, attention, mlp)

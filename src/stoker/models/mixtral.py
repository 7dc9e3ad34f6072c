"""Mixtral: Mistral with experts in place of each MLP."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Linear, Node, Route, Weight
from stoker.models.layers.attention import same_windows, self_attention
from stoker.models.layers.common import activation, decoder
from stoker.models.layers.experts import experts, routing, separate, stacked

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    num_experts, k = routing(config)
    width = config.count("intermediate_size")

    def mixture(x: Node, name: str, layer: int) -> Node:
        published, in_memory = f"{name}.block_sparse_moe", f"{name}.mlp"
        shape = (num_experts, x.width)
        renamed = Weight(f"{in_memory}.gate.weight", shape)
        router = Weight(f"{published}.gate.weight", shape, alternative=renamed)
        route = Route(Linear(x, router), k, renormalise=True)
        layouts = [
            separate(f"{published}.experts", ["w1", "w3", "w2"]),
            stacked(f"{in_memory}.experts", config.count("intermediate_size")),
        ]
        return experts(x, route, width, activation(config), layouts)

    attention = self_attention(config, windows=same_windows(config))
    return decoder(config, attention, mixture)

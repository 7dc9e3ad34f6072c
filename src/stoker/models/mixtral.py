"""Mixtral: Mistral with experts in place of each MLP."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Linear, Node, Route, Weight
from stoker.models.layers.attention import same_windows, self_attention
from stoker.models.layers.common import Block, activation, decoder, either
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
    return decoder(config, self_attention(config, windows=same_windows(config)), mixture(config))


def mixture(config: Config, *, sigmoid: bool = False) -> Block:
    """Experts under Mixtral's names. With `sigmoid`, they are chosen by that and a bias."""
    num_experts, k = routing(config)
    width = config.count("intermediate_size")

    def block(x: Node, name: str, layer: int) -> Node:
        published, in_memory = modules = f"{name}.block_sparse_moe", f"{name}.mlp"

        def weight(part: str, *shape: int) -> Weight:
            return either(tuple(f"{module}.{part}" for module in modules), shape)

        route = Route(
            Linear(x, weight("gate.weight", num_experts, x.width)),
            k,
            renormalise=True,
            scoring="sigmoid" if sigmoid else "softmax",
            choice_bias=weight("e_score_correction_bias", num_experts) if sigmoid else None,
        )
        layouts = [
            separate(f"{published}.experts", ["w1", "w3", "w2"]),
            stacked(f"{in_memory}.experts", width),
        ]
        return experts(x, route, width, activation(config), layouts)

    return block

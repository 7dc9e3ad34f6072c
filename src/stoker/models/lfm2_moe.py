"""LFM2-MoE: LFM2 with experts after its first layers, chosen by sigmoid scores."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Node, Route, Weight
from stoker.models import lfm2
from stoker.models.layers import rope
from stoker.models.layers.common import SILU, linear
from stoker.models.layers.experts import experts, routing, separate, stacked

DEFAULTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}


def build(config: Config) -> Graph:
    config = lfm2.settings(config).with_defaults(**DEFAULTS)
    num_experts, k = routing(config)
    width = config.count("moe_intermediate_size")

    def mlp(x: Node, name: str, layer: int) -> Node:
        if layer < config.count("num_dense_layers", 2, minimum=0):
            return lfm2.mlp(config.count("intermediate_size"))(x, name, layer)
        name = f"{name}.feed_forward"
        bias = Weight(f"{name}.expert_bias", (num_experts,))
        route = Route(
            linear(x, f"{name}.gate", num_experts),
            k,
            config.flag("norm_topk_prob", True),
            scoring="sigmoid",
            scale=config.number("routed_scaling_factor", 1),
            eps=1e-6,
            choice_bias=bias if config.flag("use_expert_bias", True) else None,
        )
        layouts = [separate(f"{name}.experts", lfm2.MLP_PARTS), stacked(f"{name}.experts", width)]
        return experts(x, route, width, SILU, layouts)

    return lfm2.decoder(config, lfm2.mixers(config, None), mlp, rope.rope_parameters(config))

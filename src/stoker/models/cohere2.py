"""Command R7B and Command A: attention and the MLP side by side, and RoPE only within windows."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import Add, Graph, Node
from stoker.models.layers import common
from stoker.models.layers.attention import (
    all_but_every,
    project,
    rope_tables,
    self_attention,
    sliding_windows,
)

DEFAULTS = {"max_position_embeddings": 8192, "sliding_window": 4096, "tie_word_embeddings": True}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    config.count("sliding_window")  # it cannot be null: a layer's window also decides its RoPE
    windows = sliding_windows(config, all_but_every(config, "sliding_window_pattern", 4))
    norm = partial(common.layer_norm, eps=config.number("layer_norm_eps", 1e-5), bias=False)
    bias, mlp = config.flag("attention_bias"), common.gated_mlp(config)
    attention = self_attention(
        config,
        projections=partial(project, bias=bias, adjacent_pairs=True),
        output_bias=bias,
        windows=windows,
        ropes=rope_tables(config, windows),
    )

    def parallel_layer(x: Node, name: str, layer: int) -> Node:
        normed = norm(x, f"{name}.input_layernorm")
        # Summed first, so that tensor ranks meet only once in a layer.
        return Add(x, Add(attention(normed, name, layer), mlp(normed, name, layer)))

    graph = common.language_model(config, parallel_layer, norm)
    return common.with_logits(graph, scale=config.number("logit_scale", 0.0625))

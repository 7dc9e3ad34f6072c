"""EmbeddingGemma 2, for text: Gemma 4's dense layers, attending both ways, and a projection."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from stoker.checkpoint.config import Config
from stoker.contracts.batch import HIDDEN_STATES
from stoker.graph.ops import Add, Glu, Graph, Node, RopeTable, Scale, Weight
from stoker.models import text_config
from stoker.models.gemma4 import LAYER_KEYS, changes_by_layer
from stoker.models.layers import common, gemma, rope
from stoker.models.layers.attention import attend, attention_heads
from stoker.models.layers.common import linear
from stoker.models.multimodal import text_only

__all__ = ["LAYER_KEYS", "build"]

DEFAULTS = {"sliding_window": 512, "max_position_embeddings": 262_144, "rope_theta": 1e6}


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**DEFAULTS)
    norm, activation = partial(common.norm, config=config), gemma.activation(config)
    radii, changes = [*gemma.windows(config)[:-1], None], changes_by_layer(config)
    wider = {
        "head_dim": config.count("global_head_dim", 512),
        "num_key_value_heads": config.count("num_global_key_value_heads", 1),
    }

    @cache
    def rope_table(sliding: bool, head_size: int) -> RopeTable:
        return rope.rope_table(gemma.rope_parameters(config, sliding=sliding), head_size)

    def attention(x: Node, name: str, layer: int) -> Node:
        name, radius, bias = f"{name}.self_attn", radii[layer], config.flag("attention_bias")
        own = changes.get(layer, {}) if radius or config.has("per_layer_config") else wider
        heads = attention_heads(Config({**config.values, **own}, config.source))
        attended = attend(
            x,
            name,
            heads,
            rope_table(bool(radius), heads.size),
            bias=bias,
            scale=1.0,
            window=radius and radius + 1,
            bidirectional=True,
            two_way_window=bool(radius),
            query_norm=Weight(f"{name}.q_norm.weight", (heads.size,)),
            key_norm=Weight(f"{name}.k_norm.weight", (heads.size,)),
            normalise_values=True,
            eps=common.norm_eps(config),
        )
        return linear(attended, f"{name}.o_proj", x.width, bias=bias)

    def mlp(x: Node, name: str, layer: int) -> Node:
        return common.glu(x, f"{name}.mlp", config.count("intermediate_size"), activation)

    x = gemma.embed(common.token_table(config), config.count("hidden_size"), config)
    width = config.count("hidden_size_per_layer_input")
    projections = common.split_linear(
        Scale(x, x.width**-0.5), "model.ple.per_layer_model_projection", [width] * len(radii)
    )
    for layer, projected in enumerate(projections):
        name = f"model.layers.{layer}"
        x = common.sandwich_layer(attention, mlp, norm, norm)(x, name, layer)
        gate = linear(x, f"{name}.ple_block.per_layer_input_gate", width)
        gated = Glu(gate, norm(projected, "model.ple.per_layer_projection_norm"), activation)
        widened = linear(gated, f"{name}.ple_block.per_layer_projection", x.width)
        x = Add(x, norm(widened, f"{name}.ple_block.post_per_layer_input_norm"))
        x = Scale(x, weight=Weight(f"{name}.layer_scalar", (1,)))
    x = linear(norm(x, "model.norm"), "model.embedding_projection", config.count("embedding_dim"))
    context = config.count("max_position_embeddings")
    graph = text_only(
        Graph({HIDDEN_STATES: x}, context, whole_spans=True), whole, "language_model."
    )
    return replace(graph, prefixes=(*graph.prefixes, ""))

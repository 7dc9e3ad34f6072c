"""OLMo 2: norms after the blocks instead of before, and across all query and all key heads."""

from typing import Any

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import normed_across_heads, self_attention
from stoker.models.layers.common import Block, gated_mlp, language_model, post_norm_layer

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    return language_model(config, layer(config))


def layer(config: Config, **options: Any) -> Block:
    """`options` are those of `self_attention`."""
    bias = config.flag("attention_bias")
    projections = normed_across_heads(config, bias=bias)
    attention = self_attention(config, projections=projections, output_bias=bias, **options)
    return post_norm_layer(config, attention, gated_mlp(config))

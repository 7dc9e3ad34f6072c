"""Llama 1 to 3, and the many models that share their layout, such as SmolLM2."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import self_attention
from stoker.models.layers.common import decoder, gated_mlp


def build(config: Config) -> Graph:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.flag("attention_bias")
    attention = self_attention(config, qkv_bias=bias, output_bias=bias)
    return decoder(config, attention, gated_mlp(config, bias=config.flag("mlp_bias")))

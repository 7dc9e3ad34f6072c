"""Qwen3: Qwen2 without the biases, and with a norm on each query and key head."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen2
from stoker.models.layers.attention import self_attention
from stoker.models.layers.common import decoder, gated_mlp


def build(config: Config) -> Graph:
    config = config.with_defaults(**qwen2.DEFAULTS, head_dim=128)
    bias = config.flag("attention_bias")
    attention = self_attention(
        config, qkv_bias=bias, output_bias=bias, head_norms=True, windows=qwen2.windows(config)
    )
    return decoder(config, attention, gated_mlp(config))

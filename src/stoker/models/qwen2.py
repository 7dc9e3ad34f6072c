"""Qwen2 and Qwen2.5: biases on q, k and v, and optional windows on the later layers."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import self_attention, sliding_windows
from stoker.models.layers.common import decoder, gated_mlp

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def windows(config: Config) -> list[int | None] | None:
    if not config.flag("use_sliding_window"):
        return None
    first = config.count("max_window_layers", 28, minimum=0)
    return sliding_windows(config, lambda layer: layer >= first)


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    attention = self_attention(config, qkv_bias=True, windows=windows(config))
    return decoder(config, attention, gated_mlp(config))

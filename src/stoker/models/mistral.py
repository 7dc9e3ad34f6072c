"""Mistral: Llama with a window on every layer, unless `sliding_window` is null."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import self_attention, sliding_windows
from stoker.models.layers.common import decoder, gated_mlp


def build(config: Config) -> Graph:
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    attention = self_attention(config, windows=sliding_windows(config, lambda layer: True))
    return decoder(config, attention, gated_mlp(config))

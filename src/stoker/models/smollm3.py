"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import (
    all_but_every,
    rope_tables,
    self_attention,
    sliding_windows,
)
from stoker.models.layers.common import decoder, gated_mlp, layer_flags

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    turns, bias = layers_with_rope(config), config.flag("attention_bias")
    slides = config.flag("use_sliding_window")
    windows = sliding_windows(config, lambda layer: slides and not turns[layer])
    attention = self_attention(
        config, qkv_bias=bias, output_bias=bias, windows=windows, ropes=rope_tables(config, turns)
    )
    return decoder(config, attention, gated_mlp(config, bias=config.flag("mlp_bias")))


def layers_with_rope(config: Config) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each of them."""
    return layer_flags(config, "no_rope_layers", all_but_every(config, "no_rope_layer_interval", 4))

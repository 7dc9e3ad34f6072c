"""EXAONE 4: norms after the blocks and on each head. Beside windows, full layers have no RoPE."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers.attention import (
    all_but_every,
    rope_tables,
    self_attention,
    sliding_windows,
)
from stoker.models.layers.common import gated_mlp, language_model, post_norm_layer

DEFAULTS = {
    "max_position_embeddings": 2048,
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-5,
    "sliding_window": 4096,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    windows = sliding_windows(config, all_but_every(config, "sliding_window_pattern", 4))
    ropes = rope_tables(config, windows) if config.has("sliding_window") else None
    attention = self_attention(config, head_norms=True, windows=windows, ropes=ropes)
    return language_model(config, post_norm_layer(config, attention, gated_mlp(config)))

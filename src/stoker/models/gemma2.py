"""Gemma 2: a norm before and after each block, windows on every other layer, and capped scores."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models.layers import gemma

DEFAULTS = gemma.DEFAULTS | {
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    cap = config.number("attn_logit_softcapping") if config.has("attn_logit_softcapping") else None
    return gemma.decoder(config, windows=gemma.windows(config, usual_period=2), cap=cap)

"""Qwen3-VL: Qwen3 beside a vision tower. For text, M-RoPE's three positions are equal."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen3, text_config
from stoker.models.multimodal import text_only

DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


def build(whole: Config) -> Graph:
    graph = qwen3.build(text_config(whole).with_defaults(**DEFAULTS))
    return text_only(graph, whole, "model.language_model.")

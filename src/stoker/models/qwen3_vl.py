"""Qwen3-VL: Qwen3 with M-RoPE, behind a tower that also adds to its first layers (DeepStack)."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen3, text_config
from stoker.models.multimodal import Tower, text_only

DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


def build(whole: Config) -> Graph:
    graph = qwen3.build(text_config(whole).with_defaults(**DEFAULTS))
    return text_only(graph, whole, "model.language_model.")


def build_tower(whole: Config) -> Tower:
    from stoker.models.qwen_vision import qwen3_tower

    return qwen3_tower(whole, has_deepstack=True, sections=[24, 20, 20])

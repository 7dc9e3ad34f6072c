"""Qwen2.5-VL: Qwen2 with M-RoPE, behind a tower that attends within windows."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen2, text_config
from stoker.models.multimodal import Tower, text_only

DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**DEFAULTS)
    if whole.section("text_config").flag("tie_word_embeddings"):  # here, either place ties them
        config = Config({**config.values, "tie_word_embeddings": True}, config.source)
    return text_only(qwen2.build(config), whole, "model.")


def build_tower(whole: Config) -> Tower:
    from stoker.models.qwen_vision import qwen2_5_tower

    return qwen2_5_tower(whole)

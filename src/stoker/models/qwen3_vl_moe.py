"""Qwen3-VL's MoE sizes: Qwen3-MoE behind the same tower."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen3_moe, qwen3_vl, text_config
from stoker.models.layers.common import require
from stoker.models.multimodal import text_only

DEFAULTS = qwen3_vl.DEFAULTS | {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}
build_tower = qwen3_vl.build_tower


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**DEFAULTS)
    require(config, norm_topk_prob=True)
    return text_only(qwen3_moe.build(config), whole, "model.language_model.")

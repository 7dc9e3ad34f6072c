"""Qwen3.5-MoE: Qwen3.5 with experts, beside which every token also takes a shared one."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen3_5, text_config
from stoker.models.layers.common import Block, require
from stoker.models.layers.experts import with_gated_shared_expert
from stoker.models.layers.recurrent import gated_delta_net
from stoker.models.multimodal import text_only

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
build_tower = qwen3_5.build_tower


def build(whole: Config) -> Graph:
    config = settings(whole)
    graph = qwen3_5.decoder(config, gated_delta_net(config), feed_forward(config))
    return text_only(graph, whole, "model.language_model.")


def settings(whole: Config) -> Config:
    return text_config(whole).with_defaults(**DEFAULTS)


def feed_forward(config: Config) -> Block:
    require(config, norm_topk_prob=True)
    return with_gated_shared_expert(config, published_stacked=True)

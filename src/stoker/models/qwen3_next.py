"""Qwen3-Next: Qwen3.5-MoE's forerunner, whose DeltaNet has its projections fused by key head."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen3_5
from stoker.models.layers.recurrent import gated_delta_net
from stoker.models.qwen2_moe import feed_forward

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


def build(whole: Config) -> Graph:
    config = settings(whole)
    return qwen3_5.decoder(config, gated_delta_net(config, by_key_head=True), feed_forward(config))


def settings(whole: Config) -> Config:
    return whole.with_defaults(**DEFAULTS)

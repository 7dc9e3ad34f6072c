"""Qwen4-MoE: Qwen4 with Qwen3.5's experts."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen4, text_config
from stoker.models.layers.common import Block
from stoker.models.layers.experts import with_gated_shared_expert
from stoker.models.multimodal import text_only

DEFAULTS = qwen4.DEFAULTS | {"indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10}
build_tower = qwen4.build_tower


def build(whole: Config) -> Graph:
    config = settings(whole)
    if config.values.get("ple_layer_ids"):
        raise config.invalid("ple_layer_ids", "empty, as stoker lacks hashed n-gram embeddings")
    return text_only(qwen4.decoder(config, feed_forward(config)), whole, "model.language_model.")


def settings(whole: Config) -> Config:
    return text_config(whole).with_defaults(**DEFAULTS)


def feed_forward(config: Config) -> Block:
    return with_gated_shared_expert(config, published_stacked=True)

"""Qwen4: Qwen3.5 with four gated residual streams, and attention that an indexer narrows."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Compress,
    Entries,
    Graph,
    GroupNorm,
    Node,
    RopeTable,
    Rotate,
    Slice,
    SumIndexer,
    Weight,
)
from stoker.models import qwen3_5, text_config
from stoker.models.layers import common
from stoker.models.layers.attention import gated_attention
from stoker.models.layers.common import FULL, LINEAR, MAX_HEAD_SIZE, Block
from stoker.models.layers.indexer import INDEXED, MAX_GROUP, groups_in_budget
from stoker.models.layers.recurrent import gated_delta_net
from stoker.models.layers.streams import GatedStreams
from stoker.models.multimodal import text_only
from stoker.models.qwen3_5 import NORM_OFFSET, UNUSED

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "indexer_n_heads": 16,
}
LAST_WRITE = "*hyper_connection_mixer.block_inject_weight.*"  # which no block follows
build_tower = qwen3_5.build_tower


def build(whole: Config) -> Graph:
    config = settings(whole)
    return text_only(decoder(config, feed_forward(config)), whole, "model.language_model.")


def settings(whole: Config) -> Config:
    return text_config(whole).with_defaults(**DEFAULTS)


def feed_forward(config: Config) -> Block:
    return common.gated_mlp(config)


def decoder(config: Config, mlp: Block) -> Graph:
    period, streams = config.count("full_attention_interval", 4), GatedStreams(config)
    mixers = {LINEAR: gated_delta_net(config), **dict.fromkeys([INDEXED, FULL], attention(config))}
    mixer = common.by_layer_type(config, mixers, lambda i: LINEAR if (i + 1) % period else INDEXED)
    graph = common.language_model(
        config,
        streams.layer(mixer, mlp),
        lambda x, _: streams.collapse(x, "model.hyper_connection_mixer"),
        embed=streams.embed,
    )
    return common.with_harmless(graph, *UNUSED, LAST_WRITE)


def attention(config: Config) -> Block:
    return gated_attention(config, NORM_OFFSET, partial(_indexer, config))


def _indexer(config: Config, x: Node, name: str, cos_sin: RopeTable) -> SumIndexer:
    """A group's key is the mean of its tokens', and turns as the first of them."""
    common.require(config, indexer_kv_heads=1)
    size = config.count("indexer_head_dim", 256, minimum=cos_sin.width, maximum=MAX_HEAD_SIZE)
    group = config.count("indexer_compress_ratio", 4, maximum=MAX_GROUP)
    count = groups_in_budget(config, "indexer_budget", group)

    name, widths = f"{name}.indexer", [config.count("indexer_n_heads") * size, size]
    queries, keys = common.split_linear(x, f"{name}.index_qk_proj", widths)
    weight = Weight(f"{name}.q_layernorm.weight", (size,), offset=NORM_OFFSET)
    queries = Rotate(GroupNorm(queries, size, weight, common.norm_eps(config)), cos_sin, size)
    pooled = Compress(keys, group, carried=cos_sin)
    keys = common.norm(Slice(pooled, 0, size), f"{name}.k_layernorm", config, NORM_OFFSET)
    keys = Rotate(keys, Slice(pooled, size, pooled.width), size)
    return SumIndexer(queries, Entries(keys, group), count)

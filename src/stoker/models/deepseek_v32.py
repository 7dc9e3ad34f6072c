"""DeepSeek-V3.2: V3 with an indexer, so that each token attends to 2,048 others."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import deepseek_v3
from stoker.models.layers import common, experts, indexer
from stoker.models.layers.common import Block
from stoker.models.layers.latent import latent_attention, rotary_size, score_gain
from stoker.models.layers.rope import rope_parameters, rope_table

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163_840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}


def build(config: Config) -> Graph:
    return decoder(config.with_defaults(**DEFAULTS), layer)


def decoder(config: Config, layer: Callable[[Config], Block]) -> Graph:
    """A model of such layers, whose checkpoint may have indexers that no layer reads."""
    return common.with_harmless(deepseek_v3.decoder(config, layer), *indexer.unread_tensors(config))


def layer(config: Config, *, adjacent: bool = False) -> Block:
    """With `adjacent`, the indexer turns adjacent pairs, as the attention does."""
    common.require(config, rope_interleave=True, indexer_rope_interleave=adjacent, mlp_bias=False)
    common.require(config, num_experts=config.count("n_routed_experts"))
    if not config.has("q_lora_rank"):
        raise config.invalid("q_lora_rank", "a whole number, since the indexer reads that latent")
    if config.has("layer_types"):
        common.layer_types(config, "layer_types", [indexer.INDEXED, "deepseek_sparse_attention"])
    rope = rope_parameters(config)
    cos_sin = rope_table(rope, rotary_size(config))
    choose = indexer.shared(config, indexer.rotary_indexer(config, cos_sin, adjacent=adjacent))
    attention = latent_attention(config, cos_sin, score_gain(rope), choose=choose)
    return common.decoder_layer(config, attention, experts.with_shared_experts(config, listed=True))

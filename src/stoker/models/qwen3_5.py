"""Qwen3.5 and Qwen3.6: three Gated DeltaNet layers to each of gated attention.

Every norm multiplies by 1 + weight, except that within a DeltaNet.
"""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import text_config
from stoker.models.layers import common
from stoker.models.layers.attention import gated_attention
from stoker.models.layers.common import FULL, LINEAR, Block
from stoker.models.layers.recurrent import gated_delta_net
from stoker.models.multimodal import Tower, text_only

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}
NORM_OFFSET = 1.0
UNUSED = ("mtp.*", "model.visual.*")  # the draft head, and a tower beside a text model's config


def build(whole: Config) -> Graph:
    config = settings(whole)
    graph = decoder(config, gated_delta_net(config), feed_forward(config))
    return text_only(graph, whole, "model.language_model.")


def build_tower(whole: Config) -> Tower:
    from stoker.models.qwen_vision import qwen3_tower

    return qwen3_tower(whole, has_deepstack=False, sections=[11, 11, 10])


def settings(whole: Config) -> Config:
    return text_config(whole).with_defaults(**DEFAULTS)


def feed_forward(config: Config) -> Block:
    return common.gated_mlp(config)


def decoder(config: Config, delta_net: Block, mlp: Block) -> Graph:
    """The layout that Qwen's hybrids share."""
    period = config.count("full_attention_interval", 4)
    mixers = {LINEAR: delta_net, FULL: gated_attention(config, NORM_OFFSET)}
    mixer = common.by_layer_type(config, mixers, lambda i: LINEAR if (i + 1) % period else FULL)
    graph = common.decoder(config, mixer, mlp, NORM_OFFSET)
    return common.with_harmless(graph, *UNUSED)

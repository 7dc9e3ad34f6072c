"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with the position."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, PositionScale
from stoker.models.layers.attention import same_windows, self_attention
from stoker.models.layers.common import decoder, gated_mlp
from stoker.models.layers.rope import TRAINED_CONTEXT, rope_parameters

DEFAULTS = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
BETA = "llama_4_scaling_beta"
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, TRAINED_CONTEXT: 16_384, BETA: 0.1}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    if not config.has("rope_parameters") and not config.section("rope_scaling").values:
        yarn = YARN | {"attention_factor": 1}
        config = Config({**config.values, "rope_parameters": yarn}, config.source)
    rope, growth = rope_parameters(config), None
    if rope.values.get(BETA):
        growth = PositionScale(rope.number(BETA), rope.count(TRAINED_CONTEXT))
    attention = self_attention(config, windows=same_windows(config), position_scale=growth)
    return decoder(config, attention, gated_mlp(config))

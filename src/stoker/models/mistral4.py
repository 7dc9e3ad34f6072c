"""Mistral Small 4: latent attention whose queries grow with the position, and a softmax router."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, PositionScale
from stoker.models import deepseek_v3
from stoker.models.layers import common, experts
from stoker.models.layers.common import Block
from stoker.models.layers.latent import latent_attention, rotary_size, score_gain
from stoker.models.layers.rope import TRAINED_CONTEXT, rope_parameters, rope_table

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 1_048_576,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "first_k_dense_replace": 0,
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
BETA, SHARE = "llama_4_scaling_beta", "partial_rotary_factor"
YARN = {"rope_type": "yarn", "factor": 128, TRAINED_CONTEXT: 8192, BETA: 0.1}
YARN |= {"mscale": 1, "mscale_all_dim": 1}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    if not config.has("rope_parameters") and not config.section("rope_scaling").values:
        config = Config({**config.values, "rope_parameters": YARN}, config.source)
    mlp = experts.with_shared_experts(config, scoring="softmax")
    return common.decoder(config, _attention(config), mlp)


def _attention(config: Config) -> Block:
    """This family's `partial_rotary_factor` is of a whole head, and only restates two sizes."""
    rotary = rotary_size(config)
    head = config.count("qk_nope_head_dim") + rotary
    rope = rope_parameters(config.with_defaults(**{SHARE: rotary / head}))
    if round(head * rope.number(SHARE)) != rotary:
        raise rope.invalid(SHARE, f"{rotary / head:g}, the share of qk_rope_head_dim in a head")
    cos_sin, growth = rope_table(Config({**rope.values, SHARE: 1}, rope.source), rotary), None
    if rope.values.get(BETA):
        growth = PositionScale(rope.number(BETA), rope.count(TRAINED_CONTEXT))
    return latent_attention(config, cos_sin, score_gain(rope), growth)

"""Kimi Linear: three layers of Kimi's delta attention to each of latent attention, with no RoPE."""

from typing import Any

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import deepseek_v3
from stoker.models.layers import common, experts, rope
from stoker.models.layers.common import FULL, LINEAR, LayerRule
from stoker.models.layers.latent import latent_attention
from stoker.models.layers.names import also_named
from stoker.models.layers.recurrent import kimi_delta_attention

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 1_048_576,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1024,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
}
# The usual name of each of the family's own keys, at the top and in `linear_attn_config`.
KEYS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "n_routed_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
LINEAR_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
# Kimi K3's decoder has the same `model_type`, and other values of these.
AS_PUBLISHED = {
    "mla_use_nope": True,
    "mla_use_output_gate": False,
    "attn_res_block_size": None,
    "routed_expert_hidden_size": None,
    "moe_router_activation_func": "sigmoid",
    "use_grouped_topk": True,
}


def build(whole: Config) -> Graph:
    linear = whole.section("linear_attn_config")
    common.require(whole, **AS_PUBLISHED)
    common.require(linear, gate_lower_bound=None, use_full_rank_gate=False)
    own = renamed(whole, KEYS) | renamed(linear, LINEAR_KEYS)
    config = Config({**DEFAULTS, **whole.values, **own}, whole.source)

    mixers = {LINEAR: kimi_delta_attention(config), FULL: latent_attention(config, None)}
    mixer = common.by_layer_type(config, mixers, _layer_rule(linear))
    mlp = experts.with_shared_experts(config, listed=True, parts=("w1", "w3", "w2"))
    layer = common.decoder_layer(config, mixer, mlp)
    graph = common.language_model(config, layer, rope_parameters=rope.PLAIN)
    graph = also_named(graph, ".mlp.", ".block_sparse_moe.")  # as published, where it has experts
    return common.with_harmless(graph, *experts.draft_layers(config))


def renamed(config: Config, keys: dict[str, str]) -> dict[str, Any]:
    return {usual: config.values[own] for own, usual in keys.items() if config.has(own)}


def _layer_rule(linear: Config) -> LayerRule:
    """The published lists count layers from 1."""
    if not (linear.has("kda_layers") and linear.has("full_attn_layers")):
        return lambda layer: FULL if layer and layer % 4 == 0 else LINEAR
    types = dict.fromkeys(common.layer_numbers(linear, "full_attn_layers"), FULL)
    types |= dict.fromkeys(common.layer_numbers(linear, "kda_layers"), LINEAR)

    def rule(layer: int) -> str:
        if layer + 1 not in types:
            raise linear.invalid("kda_layers", "all the layers that full_attn_layers leaves")
        return types[layer + 1]

    return rule

"""DeepSeek-V4: compressed attention, four residual streams, and first experts chosen by token."""

from dataclasses import replace
from functools import reduce
from typing import Any

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph, Node, RopeTable
from stoker.models.layers import common, experts, rope
from stoker.models.layers.common import MAX_HEAD_SIZE, SLIDING, Block
from stoker.models.layers.compressed import compressed_attention
from stoker.models.layers.indexer import MAX_GROUP
from stoker.models.layers.names import also_named, also_spelled
from stoker.models.layers.streams import MixedStreams

DEFAULTS = {
    "max_position_embeddings": 1_048_576,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
}
AS_PUBLISHED = {
    **dict.fromkeys(["num_key_value_heads", "n_shared_experts", "n_group"], 1),
    **dict.fromkeys(["attention_bias", "mlp_bias"], False),
    "norm_topk_prob": True,
    "first_k_dense_replace": 0,
}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
TYPE_OF_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
# From transformers' names to DeepSeek's own, one replacement after another.
RENAMES = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    ".mlp.": ".ffn.",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer": "indexer",
    "compressor.indexer": "indexer.compressor",
    "compressor.gate_proj": "compressor.wgate",
    "compressor.kv_norm": "compressor.norm",
    "position_bias": "ape",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "e_score_correction_bias": "bias",
    **{f"{part}_proj": f"w{part}" for part in ("q_a", "q_b", "kv", "o_a", "o_b")},
    ".gate_proj.": ".w1.",
    ".down_proj.": ".w2.",
    ".up_proj.": ".w3.",
}


def build(whole: Config) -> Graph:
    config = settings(whole)
    streams, (plain, scaled) = MixedStreams(config), _rope_parameters(config)
    rates, cos_sin = config.section("compress_rates"), _rope_table(config, scaled)
    sparse, heavy = (
        config.count(key, rates.count(kind, usual, maximum=MAX_GROUP), maximum=MAX_GROUP)
        for key, kind, usual in (
            ("compress_rate_csa", SPARSE, 4),
            ("compress_rate_hca", HEAVY, 128),
        )
    )
    mixers = {
        SLIDING: compressed_attention(config, _rope_table(config, plain)),
        SPARSE: compressed_attention(config, cos_sin, sparse, is_indexed=True),
        HEAVY: compressed_attention(config, cos_sin, heavy),
    }
    mixer = common.by_layer_type(config, mixers, lambda layer: _layer_type(config, layer))
    mlps = {"hash_moe": _mlp(config, by_token=True), "moe": _mlp(config)}
    hashed = config.count("num_hash_layers", 3, minimum=0)
    mlp = common.by_layer_type(
        config, mlps, lambda layer: "hash_moe" if layer < hashed else "moe", "mlp_layer_types"
    )
    graph = common.language_model(
        config,
        streams.layer(mixer, mlp),
        lambda x, _: last_state(x, "model", config),
        embed=streams.embed,
        rope_parameters=scaled,
    )
    unused_head = [] if config.flag("tie_word_embeddings") else ["head.weight"]  # when it embeds
    graph = common.with_harmless(graph, "mtp.*", *unused_head)
    return with_own_names(replace(graph, prefixes=("", "model.")))


def settings(whole: Config) -> Config:
    common.require(whole, **AS_PUBLISHED)
    return whole.with_defaults(**DEFAULTS)


def layer(config: Config) -> Block:
    """That of the MTP head, which has only a window."""
    attention = compressed_attention(config, _rope_table(config, _rope_parameters(config)[0]))
    return MixedStreams(config).layer(attention, _mlp(config))


def last_state(streams: Node, name: str, config: Config) -> Node:
    collapsed = MixedStreams(config).collapse(streams, f"{name}.hc_head")
    return common.norm(collapsed, f"{name}.norm", config)


def with_own_names(graph: Graph) -> Graph:
    """transformers saves DeepSeek's names, but for the norm of the keys."""

    def own(name: str) -> str:
        return reduce(lambda name, pair: name.replace(*pair), RENAMES.items(), name)

    return also_named(also_spelled(graph, own), ".attn.kv_norm.", ".attn.norm.")


def _mlp(config: Config, *, by_token: bool = False) -> Block:
    scoring: Any = "sigmoid" if config.values.get("scoring_func") == "sigmoid" else "sqrtsoftplus"
    activation = common.clamped_silu(config)
    return experts.with_shared_experts(
        config, scoring=scoring, activation=activation, by_token=by_token
    )


def _layer_type(config: Config, layer: int) -> str:
    match config.values.get("compress_ratios"):
        case None:
            return SPARSE if layer > 2 and layer % 2 else HEAVY
        case list(ratios) if layer < len(ratios) and ratios[layer] in [*TYPE_OF_RATIO]:
            return TYPE_OF_RATIO[ratios[layer]]
    raise config.invalid("compress_ratios", "0, 4 or 128 for each layer")


def _rope_parameters(config: Config) -> tuple[Config, Config]:
    """Of the layers that have only a window, and of the others. Only those are scaled."""
    size = config.count("head_dim", maximum=MAX_HEAD_SIZE)
    share = config.number(
        "partial_rotary_factor", config.number("qk_rope_head_dim", size / 8) / size
    )

    def parameters(**changes: Any) -> Config:
        values = {**config.values, "partial_rotary_factor": share, **changes}
        return rope.rope_parameters(Config(values, config.source))

    def alone(section: Config) -> Config:
        return parameters(rope_parameters=section.values, rope_scaling=None)

    if (by_use := config.section("rope_parameters")).has("compress"):
        return alone(by_use.section("main")), alone(by_use.section("compress"))
    scaled, theta = parameters(), config.number("compress_rope_theta", 160_000)
    values = {"attention_factor": 1.0, **scaled.values, "rope_theta": theta}
    return alone(Config({})), Config(values, scaled.source)


def _rope_table(config: Config, parameters: Config) -> RopeTable:
    table = rope.rope_table(parameters, config.count("head_dim"), partial=True)
    config.count("head_dim", minimum=table.width)
    return table

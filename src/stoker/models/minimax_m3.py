"""MiniMax-M3: each KV head attends to 16 blocks of keys that an indexer chooses; clamped GLUs."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Activation,
    Add,
    Entries,
    Glu,
    Graph,
    GroupNorm,
    Linear,
    MaxIndexer,
    Node,
    RopeTable,
    Rotate,
    Route,
    Weight,
)
from stoker.models import text_config
from stoker.models.layers import common, experts
from stoker.models.layers.attention import attend, attention_heads
from stoker.models.layers.common import FULL, MAX_HEAD_SIZE, Block, either, linear, norm_eps
from stoker.models.layers.experts import DENSE, SPARSE
from stoker.models.layers.indexer import INDEXED, MAX_CHOSEN
from stoker.models.layers.rope import rope_parameters, rope_table
from stoker.models.multimodal import text_only

NORM_OFFSET = 1.0
DEFAULTS = {
    "max_position_embeddings": 524_288,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
# Published configs have these keys, which transformers does not read.
AS_PUBLISHED = {
    **dict.fromkeys(["use_gemma_norm", "use_qk_norm", "use_routing_bias"], True),
    "attention_output_gate": False,
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
    "n_shared_experts": 1,
    "swiglu_beta": 1,
}
SPARSE_AS_PUBLISHED = {
    "use_sparse_attention": True,
    "sparse_score_type": "max",
    "sparse_init_block": 0,
}
OTHER_TENSORS = ("patch_merge_mlp.*", "*mtp.*")


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**DEFAULTS)
    common.require(config, **AS_PUBLISHED)
    graph = common.decoder(config, _attention(config), _feed_forward(config), NORM_OFFSET)
    return text_only(common.with_harmless(graph, *OTHER_TENSORS), whole, "language_model.model.")


def _attention(config: Config) -> Block:
    heads, sparse = attention_heads(config), _sparse_settings(config)
    cos_sin = rope_table(rope_parameters(config), heads.size, partial=True)
    if config.count("rotary_dim", cos_sin.width) != cos_sin.width:
        raise config.invalid("rotary_dim", f"{cos_sin.width}, as partial_rotary_factor makes it")

    def block(x: Node, name: str, layer: int, *, indexed: bool) -> Node:
        name, options = f"{name}.self_attn", {"scale": heads.size**-0.5, "eps": norm_eps(config)}
        query, key = (
            Weight(f"{name}.{side}_norm.weight", (heads.size,), offset=NORM_OFFSET) for side in "qk"
        )
        attended = attend(x, name, heads, cos_sin, query_norm=query, key_norm=key, **options)
        indexer = _indexer(x, name, config, cos_sin) if indexed else None
        return linear(attended.choosing(indexer), f"{name}.o_proj", x.width)

    blocks = {FULL: partial(block, indexed=False), INDEXED: partial(block, indexed=True)}
    flags = common.layer_flags(sparse, "sparse_attention_freq", lambda layer: False)
    return common.by_layer_type(config, blocks, lambda layer: INDEXED if flags[layer] else FULL)


def _sparse_settings(config: Config) -> Config:
    """Where published configs describe the indexer."""
    sparse = config.section("sparse_attention_config")
    common.require(sparse, **SPARSE_AS_PUBLISHED)
    if sparse.has(key := "sparse_disable_index_value"):
        common.require(sparse, **{key: sparse.values.get("sparse_attention_freq")})
    return sparse.with_defaults(num_hidden_layers=len(common.layers(config)))


def _indexer(x: Node, name: str, config: Config, cos_sin: RopeTable) -> MaxIndexer:
    def setting(published: str, key: str, default: int, least: int, most: int) -> int:
        sparse = config.section("sparse_attention_config")
        source, key = (sparse, published) if sparse.has(published) else (config, key)
        return source.count(key, default, minimum=least, maximum=most)

    num_kv = attention_heads(config).num_kv
    heads = setting("sparse_num_index_heads", "index_n_heads", 4, num_kv, num_kv)
    size = setting("sparse_index_dim", "index_head_dim", 128, cos_sin.width, MAX_HEAD_SIZE)
    block = setting("sparse_block_size", "index_block_size", 128, 1, MAX_CHOSEN)
    count = setting("sparse_topk_blocks", "index_topk_blocks", 16, 1, MAX_CHOSEN // block)
    local = setting("sparse_local_block", "index_local_blocks", 1, 0, count)

    def prepared(side: str, width: int) -> Node:
        projection, norm = (
            (f"{name}.index_{side}_{part}.weight", f"{name}.indexer.{side}_{part}.weight")
            for part in ("proj", "norm")
        )
        rows = Linear(x, either(projection, (width, x.width)))
        normed = GroupNorm(rows, size, either(norm, (size,), offset=NORM_OFFSET), norm_eps(config))
        return Rotate(normed, cos_sin, size)

    return MaxIndexer(
        prepared("q", heads * size), Entries(prepared("k", size)), count, block, local
    )


def _feed_forward(config: Config) -> Block:
    """Each weight has its published name, or that which transformers gives it in memory."""
    if config.text("hidden_act", "silu") not in ("silu", "swigluoai"):
        raise config.invalid("hidden_act", "swigluoai, or silu, which here means the same")
    clamp = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
    activation, (num_experts, k) = Activation("clamped", *clamp), experts.routing(config)
    width, scale = config.count("intermediate_size"), config.number("routed_scaling_factor", 2)

    def glu(x: Node, published: str, in_memory: str, width: int) -> Node:
        shape = (width, x.width)
        fused = partial(Weight, f"{in_memory}.gate_up_proj.weight", shape)
        gate, up = (
            Linear(
                x, Weight(f"{published}.{part}_proj.weight", shape, alternative=fused(within=at))
            )
            for part, at in zip(("gate", "up"), common.side_by_side(width, width), strict=True)
        )
        down = tuple(dict.fromkeys(f"{each}.down_proj.weight" for each in (published, in_memory)))
        return Linear(Glu(gate, up, activation), either(down, shape[::-1]))

    def dense(x: Node, name: str, layer: int) -> Node:
        return glu(x, f"{name}.mlp", f"{name}.mlp", config.count("dense_intermediate_size", 12_288))

    def mixture(x: Node, name: str, layer: int) -> Node:
        published, in_memory = modules = f"{name}.block_sparse_moe", f"{name}.mlp"
        gate = either(tuple(f"{each}.gate.weight" for each in modules), (num_experts, x.width))
        biases = (f"{each}.e_score_correction_bias" for each in (published, f"{in_memory}.gate"))
        bias = either(tuple(biases), (num_experts,))
        route = Route(Linear(x, gate), k, True, scoring="sigmoid", scale=scale, choice_bias=bias)
        layouts = [
            experts.separate(f"{published}.experts", ["w1", "w3", "w2"]),
            experts.stacked(f"{in_memory}.experts", width),
        ]
        routed = experts.experts(x, route, width, activation, layouts)
        names = f"{published}.shared_experts", f"{in_memory}.shared_experts"
        return Add(routed, glu(x, *names, config.count("shared_intermediate_size", 3072)))

    flags = common.layer_flags(config, "moe_layer_freq", lambda layer: True)
    blocks = {DENSE: dense, SPARSE: mixture}
    return common.by_layer_type(
        config, blocks, lambda layer: SPARSE if flags[layer] else DENSE, "mlp_layer_types"
    )

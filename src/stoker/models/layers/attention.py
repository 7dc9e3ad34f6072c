"""Self-attention as families have it: the heads, their projections and the windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from stoker.checkpoint.config import Config
from stoker.graph.ops import Attention, Glu, Node, RopeTable, SumIndexer, Weight
from stoker.models.layers import common, rope
from stoker.models.layers.common import (
    FULL,
    MAX_HEAD_SIZE,
    SIGMOID,
    SLIDING,
    Block,
    linear,
    norm_eps,
    split_linear,
)

LAYER_TYPES = (FULL, SLIDING)


class Heads(NamedTuple):
    """How many query and KV heads a layer has, and their size."""

    num_query: int
    num_kv: int
    size: int


Projections = Callable[[Node, str, Heads], Sequence[Node]]  # queries, keys and values


def attention_heads(config: Config) -> Heads:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads, maximum=MAX_HEAD_SIZE)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if size % 2:
        raise config.invalid("head_dim", "even", size)
    return Heads(heads, kv_heads, size)


def cache_scales(name: str) -> dict[str, Any]:
    """The scales of an 8-bit cache. Few checkpoints have them, and the oldest have one for both."""
    both = Weight(f"{name}.kv_scale", (1,))

    def scale(kind: str) -> Weight:
        in_projection = Weight(f"{name}.{kind}_proj.{kind}_scale", (1,), alternative=both)
        return Weight(f"{name}.{kind}_scale", (1,), default=1.0, alternative=in_projection)

    return {"key_scale": scale("k"), "value_scale": scale("v")}


def project(
    x: Node, name: str, heads: Heads, *, bias: bool = False, adjacent_pairs: bool = False
) -> list[Node]:
    """Queries, keys and values. With `adjacent_pairs`, RoPE turns dimension `2i` with `2i + 1`."""
    pairs = heads.size if adjacent_pairs else 0
    return [
        linear(x, f"{name}.q_proj", heads.num_query * heads.size, bias=bias, adjacent_pairs=pairs),
        linear(x, f"{name}.k_proj", heads.num_kv * heads.size, bias=bias, adjacent_pairs=pairs),
        linear(x, f"{name}.v_proj", heads.num_kv * heads.size, bias=bias),
    ]


def normed_across_heads(config: Config, *, bias: bool) -> Projections:
    """One norm for all of a token's queries, and one for all of its keys."""

    def projections(x: Node, name: str, heads: Heads) -> list[Node]:
        queries, keys, values = project(x, name, heads, bias=bias)
        queries = common.norm(queries, f"{name}.q_norm", config)
        return [queries, common.norm(keys, f"{name}.k_norm", config), values]

    return projections


def weightless_head_norms(name: str, heads: Heads, config: Config) -> dict[str, Any]:
    """The op's options for norms without weights. A GGUF file may have some, to hold a factor."""
    query, key = (Weight(f"{name}.{x}_norm.weight", (heads.size,), default=1.0) for x in "qk")
    return {"query_norm": query, "key_norm": key, "eps": norm_eps(config)}


def attend(
    x: Node,
    name: str,
    heads: Heads,
    cos_sin: RopeTable | None,
    *,
    queries: Node | None = None,
    bias: bool = False,
    has_v_proj: bool = True,
    **options: Any,
) -> Attention:
    """The projections of `x` and the attention over them. `options` are the op's."""
    queries = queries or linear(x, f"{name}.q_proj", heads.num_query * heads.size, bias=bias)
    keys = linear(x, f"{name}.k_proj", heads.num_kv * heads.size, bias=bias)
    values = linear(x, f"{name}.v_proj", keys.width, bias=bias) if has_v_proj else keys
    return Attention(queries, keys, values, cos_sin, heads.size, **options, **cache_scales(name))


def self_attention(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    projections: Projections | None = None,
    head_norms: bool = False,
    norm_offset: float = 0.0,
    sinks: bool = False,
    windows: Sequence[int | None] | None = None,
    partial_rope: bool = False,
    ropes: Sequence[RopeTable | None] | None = None,
    **options: Any,
) -> Block:
    """Llama's attention block, with the options in which families differ.

    `windows` and `ropes` have one for each layer. `options` are the op's.
    """
    heads = attention_heads(config)
    cos_sin = None if ropes else _rope_table(config, partial_rope)
    projections = projections or partial(project, bias=qkv_bias)
    options = {"scale": heads.size**-0.5, "eps": norm_eps(config)} | options

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        query_norm, key_norm = (
            Weight(f"{name}.{side}_norm.weight", (heads.size,), offset=norm_offset) for side in "qk"
        )
        queries, keys, values = projections(x, name, heads)
        attended = Attention(
            queries,
            keys,
            values,
            ropes[layer] if ropes else cos_sin,
            heads.size,
            window=windows[layer] if windows else None,
            query_norm=query_norm if head_norms else None,
            key_norm=key_norm if head_norms else None,
            sinks=Weight(f"{name}.sinks", (heads.num_query,)) if sinks else None,
            **options,
            **cache_scales(name),
        )
        return linear(attended, f"{name}.o_proj", x.width, bias=output_bias)

    return block


def rope_tables(config: Config, turns: Sequence[object]) -> list[RopeTable | None]:
    """The config's table in the layers that `turns` marks, and None in the others."""
    table = _rope_table(config, is_partial=False)
    return [table if each else None for each in turns]


def _rope_table(config: Config, is_partial: bool) -> RopeTable:
    size = attention_heads(config).size
    return rope.rope_table(rope.rope_parameters(config), size, partial=is_partial)


def all_but_every(config: Config, period_key: str, default: int) -> Callable[[int], bool]:
    """The rule that leaves out the last layer of each period."""
    return lambda layer: (layer + 1) % config.count(period_key, default) != 0


def gated_attention(
    config: Config,
    norm_offset: float,
    indexer: Callable[[Node, str, RopeTable], SumIndexer] | None = None,
) -> Block:
    """Qwen's attention with partial RoPE, whose `q_proj` has `[query | gate]` for each head."""
    if not config.flag("attn_output_gate", True):
        raise config.invalid("attn_output_gate", "true")
    heads, bias = attention_heads(config), config.flag("attention_bias")
    cos_sin = _rope_table(config, is_partial=True)

    def block(x: Node, name: str, layer: int) -> Node:
        name, widths = f"{name}.self_attn", [heads.num_query * heads.size] * 2
        queries, gate = split_linear(x, f"{name}.q_proj", widths, runs=heads.num_query, bias=bias)
        choice = indexer(x, name, cos_sin) if indexer else None
        attended = attend(
            x,
            name,
            heads,
            cos_sin,
            queries=queries,
            bias=bias,
            scale=heads.size**-0.5,
            query_norm=Weight(f"{name}.q_norm.weight", (heads.size,), offset=norm_offset),
            key_norm=Weight(f"{name}.k_norm.weight", (heads.size,), offset=norm_offset),
            eps=norm_eps(config),
        ).choosing(choice)
        return linear(Glu(gate, attended, SIGMOID), f"{name}.o_proj", x.width, bias=bias)

    return block


def rope_by_layer_type(config: Config, *, sliding: bool, window_theta: float) -> Config:
    """The RoPE settings of the window layers, or of the full ones.

    A theta or a scaling at the top of the config is the full layers'.
    """
    by_type = config.section("rope_parameters")
    if not set(by_type.values) <= set(LAYER_TYPES):
        raise config.invalid("rope_parameters", f"an object for {' and for '.join(LAYER_TYPES)}")
    values = {**config.values, "rope_parameters": by_type.section(LAYER_TYPES[sliding]).values}
    values[rope.TRAINED_CONTEXT] = None  # at the top, it is not for any one kind of layer
    if sliding:
        values |= {"rope_theta": window_theta, "rope_scaling": None}
    return rope.rope_parameters(Config(values, config.source))


def same_windows(config: Config) -> list[int | None] | None:
    """One window for all layers, for a family in which `layer_types` means nothing."""
    if not config.has("sliding_window"):
        return None
    return [config.count("sliding_window") for _ in common.layers(config)]


def sliding_windows(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window: by `layer_types` if the config has them, else by the family's rule."""
    layers = common.layers(config)
    if not config.has("sliding_window"):
        return [None for _ in layers]
    types = config.values.get("layer_types") or [LAYER_TYPES[slides(layer)] for layer in layers]
    if (
        not isinstance(types, list)
        or len(types) < len(layers)
        or any(kind not in LAYER_TYPES for kind in types)
    ):
        expected = f"{' or '.join(LAYER_TYPES)} for each of the {len(layers)} layers"
        raise config.invalid("layer_types", expected)
    window = config.count("sliding_window")
    return [window if types[layer] == SLIDING else None for layer in layers]

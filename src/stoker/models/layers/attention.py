"""Self-attention as families have it: the heads, their projections and the windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.checkpoint.config import Config
from stoker.graph.ops import Attention, Node, RopeTable, Weight
from stoker.models.layers import common, rope
from stoker.models.layers.common import MAX_HEAD_SIZE, Block, linear, norm_eps

LAYER_TYPES = ("full_attention", "sliding_attention")


class Heads(NamedTuple):
    """How many query and KV heads a layer has, and their size."""

    num_query: int
    num_kv: int
    size: int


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
    return {
        "key_scale": Weight(f"{name}.k_scale", (1,), default=1.0, alternative=both),
        "value_scale": Weight(f"{name}.v_scale", (1,), default=1.0, alternative=both),
    }


def attend(
    x: Node,
    name: str,
    heads: Heads,
    cos_sin: RopeTable,
    *,
    bias: bool = False,
    has_v_proj: bool = True,
    **options: Any,
) -> Attention:
    """The projections of `x` and the attention over them. `options` are the op's."""
    queries = linear(x, f"{name}.q_proj", heads.num_query * heads.size, bias=bias)
    keys = linear(x, f"{name}.k_proj", heads.num_kv * heads.size, bias=bias)
    values = linear(x, f"{name}.v_proj", keys.width, bias=bias) if has_v_proj else keys
    return Attention(queries, keys, values, cos_sin, heads.size, **options, **cache_scales(name))


def self_attention(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    head_norms: bool = False,
    sinks: bool = False,
    windows: list[int | None] | None = None,
) -> Block:
    """Llama's attention block, with the options in which families differ."""
    heads = attention_heads(config)
    cos_sin = rope.rope_table(rope.rope_parameters(config), heads.size)

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        attended = attend(
            x,
            name,
            heads,
            cos_sin,
            bias=qkv_bias,
            scale=heads.size**-0.5,
            window=windows[layer] if windows else None,
            query_norm=Weight(f"{name}.q_norm.weight", (heads.size,)) if head_norms else None,
            key_norm=Weight(f"{name}.k_norm.weight", (heads.size,)) if head_norms else None,
            eps=norm_eps(config),
            sinks=Weight(f"{name}.sinks", (heads.num_query,)) if sinks else None,
        )
        return linear(attended, f"{name}.o_proj", x.width, bias=output_bias)

    return block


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
    return [window if types[layer] == "sliding_attention" else None for layer in layers]

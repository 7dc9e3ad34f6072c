"""DeepSeek-V4's attention: a short window, and beyond it one pooled entry for each group of tokens.

All heads share one key, which is also the value. So the result has turned with the keys, and is
turned back by the query's position. RoPE is on the last columns of a head, in adjacent pairs.
"""

from __future__ import annotations

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Attention,
    Compress,
    Entries,
    GroupNorm,
    HeadLinear,
    Node,
    RopeTable,
    Rotate,
    Slice,
    SumIndexer,
    Weight,
)
from stoker.models.layers.attention import cache_scales
from stoker.models.layers.common import MAX_HEAD_SIZE, Block, linear, norm, norm_eps
from stoker.models.layers.indexer import MAX_CHOSEN


def compressed_attention(
    config: Config, cos_sin: RopeTable, group: int = 0, *, is_indexed: bool = False
) -> Block:
    """The block. With no `group` it has only the window. Indexed groups overlap."""
    heads, size = config.count("num_attention_heads"), config.count("head_dim")
    if heads % (output_groups := config.count("o_groups")):
        raise config.invalid("o_groups", f"a divisor of the {heads} attention heads")
    low_shape = config.count("o_lora_rank"), heads // output_groups * size

    def compressor(x: Node, name: str, size: int) -> Entries:
        width = size * (1 + is_indexed)
        values, gates = (linear(x, f"{name}.{part}_proj", width) for part in ("kv", "gate"))
        bias = Weight(f"{name}.position_bias", (group * width,), stored_as=(group, width))
        pooled = Compress(values, group, gates, bias, overlaps=is_indexed, carried=cos_sin)
        normed = norm(Slice(pooled, 0, size), f"{name}.kv_norm", config)
        return Entries(_turned(normed, Slice(pooled, size, pooled.width), size), group)

    def indexer(x: Node, low: Node, name: str) -> SumIndexer:
        heads = config.count("index_n_heads")
        size = config.count("index_head_dim", minimum=cos_sin.width, maximum=MAX_HEAD_SIZE)
        weights, keys = linear(x, f"{name}.scorer.weights_proj", heads), compressor(x, name, size)
        queries = _turned(linear(low, f"{name}.q_b_proj", heads * size), cos_sin, size)
        return SumIndexer(queries, keys, config.count("index_topk", maximum=MAX_CHOSEN), weights)

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        low = linear(x, f"{name}.q_a_proj", config.count("q_lora_rank"))
        keys = norm(linear(x, f"{name}.kv_proj", size), f"{name}.kv_norm", config)
        low = norm(low, f"{name}.q_a_norm", config)
        queries = linear(low, f"{name}.q_b_proj", heads * size)
        entries = compressor(x, f"{name}.compressor", size) if group else None
        choice = indexer(x, low, f"{name}.compressor.indexer") if is_indexed else None
        attended = Attention(
            _turned(GroupNorm(queries, size, None, norm_eps(config)), cos_sin, size),
            _turned(keys, cos_sin, size),
            None,
            None,
            size,
            scale=size**-0.5,
            window=config.count("sliding_window"),
            sinks=Weight(f"{name}.sinks", (heads,)),
            key_scale=cache_scales(name)["key_scale"],
            entries=entries,
        ).choosing(choice)
        grouped = Weight(f"{name}.o_a_proj.weight", low_shape, output_groups, per_head=True)
        narrowed = HeadLinear(_turned(attended, cos_sin, size, backwards=True), grouped)
        return linear(narrowed, f"{name}.o_b_proj", x.width)

    return block


def _turned(x: Node, rope: Node, size: int, *, backwards: bool = False) -> Node:
    return Rotate(x, rope, size, start=size - rope.width, adjacent=True, backwards=backwards)

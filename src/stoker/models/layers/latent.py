"""Multi-head latent attention, as DeepSeek has it, always in its absorbed form.

A token caches one latent and one rotary key for all heads. `kv_b_proj` would expand the latent to
each head's key and value. Instead its key half turns each query into the latent's space, and its
value half follows the attention. Prompts go the same way, so that they get the bits of decoding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Attention,
    HeadLinear,
    Node,
    Norm,
    PositionScale,
    RopeTable,
    SumIndexer,
    Weight,
)
from stoker.models.layers.attention import cache_scales
from stoker.models.layers.common import MAX_HEAD_SIZE, Block, linear, side_by_side

INNER_EPS = 1e-6  # of the two norms within the block, whatever `rms_norm_eps` says

# Gives a layer's indexer, from its input, its queries' latent, the name of its `self_attn` and its
# number. It may be an earlier layer's, or None for a layer that reads all keys.
Chooser = Callable[[Node, Node, str, int], SumIndexer | None]


def rotary_size(config: Config) -> int:
    size = config.count("qk_rope_head_dim", 64, minimum=0, maximum=MAX_HEAD_SIZE)
    if size % 2:
        raise config.invalid("qk_rope_head_dim", "even")
    return size


def score_gain(rope: Config) -> float:
    """What YaRN multiplies whole scores by, beside the magnitude of the cosines and sines."""
    if rope.text("rope_type") == "default" or not rope.values.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(1, rope.number("factor")))) ** 2


def latent_attention(
    config: Config,
    cos_sin: RopeTable | None,
    gain: float = 1.0,
    position_scale: PositionScale | None = None,
    choose: Chooser | None = None,
    eps: float = INNER_EPS,
) -> Block:
    """The block. Without `cos_sin`, any rotary parts are there but do not turn."""
    heads, bias = config.count("num_attention_heads"), config.flag("attention_bias")
    if config.count("num_key_value_heads", heads) != heads:
        raise config.invalid("num_key_value_heads", f"{heads}, one for each attention head")
    latent, plain, value = (
        config.count(key, maximum=MAX_HEAD_SIZE)
        for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    rotary = rotary_size(config)
    if cos_sin and not rotary:
        raise config.invalid("qk_rope_head_dim", "a whole number from 2")
    pairs = rotary if cos_sin and config.flag("rope_interleave") else 0

    def project(x: Node, name: str, size: int, count: int, bias: bool) -> tuple[Node, Node | None]:
        """Both parts of so many heads, each stored as `[plain | rotary]`."""
        if not rotary:
            return linear(x, name, count * size, bias=bias), None
        first, second = side_by_side(size, rotary)
        return (
            linear(x, name, count * size, bias=bias, within=first),
            linear(x, name, count * rotary, bias=bias, within=second, adjacent_pairs=pairs),
        )

    def query_source(x: Node, name: str) -> tuple[Node, str]:
        """What the queries are projected from, and by which matrix."""
        if not config.has("q_lora_rank"):
            return x, f"{name}.q_proj"
        low = linear(x, f"{name}.q_a_proj", config.count("q_lora_rank"), bias=bias)
        norm = Weight(f"{name}.q_a_layernorm.weight", (low.width,))
        return Norm(low, norm, eps), f"{name}.q_b_proj"

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        keys, rotary_keys = project(x, f"{name}.kv_a_proj_with_mqa", latent, 1, bias)
        low, projection = query_source(x, name)
        plain_queries, rotary_queries = project(low, projection, plain, heads, bias=False)
        indexer = choose(x, low, name, layer) if choose else None
        of_keys, of_values = side_by_side(plain, value)
        half = partial(Weight, f"{name}.kv_b_proj.weight", experts=heads, per_head=True)
        absorb = half((latent, plain), within=of_keys, transposed=True)
        expand = half((value, latent), within=of_values)
        attended = Attention(
            HeadLinear(plain_queries, absorb),
            keys,
            None,
            cos_sin,
            latent,
            scale=gain * (plain + rotary) ** -0.5,
            key_norm=Weight(f"{name}.kv_a_layernorm.weight", (latent,)),
            eps=eps,
            key_scale=cache_scales(name)["key_scale"],
            position_scale=position_scale,
            rotary_queries=rotary_queries,
            rotary_keys=rotary_keys,
        ).choosing(indexer)
        return linear(HeadLinear(attended, expand), f"{name}.o_proj", x.width, bias=bias)

    return block

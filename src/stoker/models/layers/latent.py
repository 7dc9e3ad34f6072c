"""Multi-head latent attention, as DeepSeek has it, always in its absorbed form.

A token caches one latent and one rotary key for all heads. `kv_b_proj` would expand the latent to
each head's key and value. Instead its key half turns each query into the latent's space, and its
value half follows the attention. Prompts go the same way, so that they get the bits of decoding.
"""

from __future__ import annotations

import math

from stoker.checkpoint.config import Config
from stoker.graph.ops import Attention, HeadLinear, Node, Norm, PositionScale, RopeTable, Weight
from stoker.models.layers.attention import cache_scales
from stoker.models.layers.common import MAX_HEAD_SIZE, Block, linear, side_by_side

INNER_EPS = 1e-6  # of the two norms within the block, whatever `rms_norm_eps` says


def rotary_size(config: Config) -> int:
    size = config.count("qk_rope_head_dim", 64, maximum=MAX_HEAD_SIZE)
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
) -> Block:
    """The block. Without `cos_sin`, the rotary parts are there but do not turn."""
    heads, bias = config.count("num_attention_heads"), config.flag("attention_bias")
    if config.count("num_key_value_heads", heads) != heads:
        raise config.invalid("num_key_value_heads", f"{heads}, one for each attention head")
    latent, plain, value = (
        config.count(key, maximum=MAX_HEAD_SIZE)
        for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    rotary = rotary_size(config)
    pairs = rotary if cos_sin and config.flag("rope_interleave") else 0

    def project(x: Node, name: str, size: int, count: int, bias: bool) -> tuple[Node, Node]:
        """Both parts of so many heads, each stored as `[plain | rotary]`."""
        first, second = side_by_side(size, rotary)
        return (
            linear(x, name, count * size, bias=bias, within=first),
            linear(x, name, count * rotary, bias=bias, within=second, adjacent_pairs=pairs),
        )

    def queries(x: Node, name: str) -> tuple[Node, Node]:
        if not config.has("q_lora_rank"):
            return project(x, f"{name}.q_proj", plain, heads, bias=False)
        low = linear(x, f"{name}.q_a_proj", config.count("q_lora_rank"), bias=bias)
        low = Norm(low, Weight(f"{name}.q_a_layernorm.weight", (low.width,)), INNER_EPS)
        return project(low, f"{name}.q_b_proj", plain, heads, bias=False)

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        keys, rotary_keys = project(x, f"{name}.kv_a_proj_with_mqa", latent, 1, bias)
        plain_queries, rotary_queries = queries(x, name)
        both, (of_keys, of_values) = f"{name}.kv_b_proj.weight", side_by_side(plain, value)
        absorb = Weight(both, (latent, plain), heads, True, of_keys, per_head=True)
        expand = Weight(both, (value, latent), heads, False, of_values, per_head=True)
        attended = Attention(
            HeadLinear(plain_queries, absorb),
            keys,
            None,
            cos_sin,
            latent,
            scale=gain * (plain + rotary) ** -0.5,
            key_norm=Weight(f"{name}.kv_a_layernorm.weight", (latent,)),
            eps=INNER_EPS,
            key_scale=cache_scales(name)["key_scale"],
            position_scale=position_scale,
            rotary_queries=rotary_queries,
            rotary_keys=rotary_keys,
        )
        return linear(HeadLinear(attended, expand), f"{name}.o_proj", x.width, bias=bias)

    return block

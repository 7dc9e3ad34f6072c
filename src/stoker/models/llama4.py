"""Llama 4: attention within chunks, but every fourth layer sees all tokens and has no RoPE.

Each token goes through a shared expert and one routed one, whose input is what its score weighs.
"""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Add, Attention, Combine, Graph, Node, PositionScale, Route
from stoker.models import text_config
from stoker.models.layers import attention, common
from stoker.models.layers.common import FULL, Block, glu, linear
from stoker.models.layers.experts import experts, routing, separate, stacked
from stoker.models.multimodal import text_only
from stoker.models.smollm3 import layers_with_rope

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "attn_scale": 0.1,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
}
CHUNKED = "chunked_attention"


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**DEFAULTS)
    turns, has_chunks = layers_with_rope(config), config.has("attention_chunk_size")
    blocks = {kind: _attention(config, turns, chunked=kind == CHUNKED) for kind in (CHUNKED, FULL)}
    mixer = common.by_layer_type(
        config, blocks, lambda layer: CHUNKED if has_chunks and turns[layer] else FULL
    )
    graph = common.decoder(config, mixer, _feed_forward(config))
    return text_only(graph, whole, "language_model.model.")


def _attention(config: Config, turns: list[bool], *, chunked: bool) -> Block:
    heads, bias = attention.attention_heads(config), config.flag("attention_bias")
    ropes, has_norms = attention.rope_tables(config, turns), config.flag("use_qk_norm", True)
    # The model norms its heads after RoPE, and the op before. Only a pure rotation allows both.
    if has_norms and any(table and table.magnitude != 1 for table in ropes):
        raise config.invalid("use_qk_norm", "false where RoPE scales the heads, as YaRN does")
    growth = None
    if all(map(config.values.get, ("attn_temperature_tuning", "attn_scale"))):  # true, or once 4
        period = config.count("floor_scale", 8192)
        growth = PositionScale(config.number("attn_scale"), period, offset=1)

    def block(x: Node, name: str, layer: int) -> Node:
        name, is_normed = f"{name}.self_attn", has_norms and turns[layer]
        queries, keys, values = attention.project(x, name, heads, bias=bias, adjacent_pairs=True)
        attended = Attention(
            queries,
            keys,
            values,
            ropes[layer],
            heads.size,
            scale=heads.size**-0.5,
            window=config.count("attention_chunk_size") if chunked else None,
            chunked=chunked,
            position_scale=None if turns[layer] else growth,
            **attention.weightless_head_norms(name, heads, config) if is_normed else {},
            **attention.cache_scales(name),
        )
        return linear(attended, f"{name}.o_proj", x.width, bias=bias)

    return block


def _feed_forward(config: Config) -> Block:
    activation, width = common.activation(config), config.count("intermediate_size")
    step = config.count("interleave_moe_layer_step", 1)
    sparse = common.layer_numbers(config, "moe_layers", common.layers(config)[step - 1 :: step])

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.feed_forward"
        if layer not in sparse:
            return glu(x, name, config.count("intermediate_size_mlp", 16_384), activation)
        num_experts, k = routing(config)
        if k != 1:
            raise config.invalid("num_experts_per_tok", "1 in this family")
        logits = linear(x, f"{name}.router", num_experts)
        weighed = Combine(x, Route(logits, 1, renormalise=False, scoring="sigmoid"))
        layouts = [stacked(f"{name}.experts", width, transposed=True), separate(f"{name}.experts")]
        routed = experts(weighed, Route(logits, 1, renormalise=True), width, activation, layouts)
        return Add(routed, glu(x, f"{name}.shared_expert", width, activation))

    return block

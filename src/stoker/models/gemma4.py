"""Gemma 4: Gemma 3's layout, with wider heads in the full layers.

Its sizes differ in four options: one projection for keys and values, experts beside each MLP, an
extra input for each layer, and last layers that read the caches of earlier ones.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Add,
    Attention,
    Glu,
    Graph,
    Node,
    Norm,
    RopeTable,
    Route,
    Scale,
    Slice,
    Weight,
)
from stoker.models import text_config
from stoker.models.gemma4_vision import build_tower
from stoker.models.layers import gemma, rope
from stoker.models.layers.attention import Heads, attend, attention_heads
from stoker.models.layers.common import Block, glu, linear, norm, norm_eps, token_table
from stoker.models.layers.experts import experts, routing, separate, stacked
from stoker.models.multimodal import text_only

__all__ = ["build", "build_tower"]

DEFAULTS = {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
UNIFIED_DEFAULTS = {  # the 12B has a model type of its own, and the same decoder
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
LAYER_KEYS = {"head_dim", "num_key_value_heads"}  # those that `per_layer_config` may change
FULL_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def build(whole: Config) -> Graph:
    config = text_config(whole)
    if "unified" in whole.text("model_type"):
        config = config.with_defaults(**UNIFIED_DEFAULTS)
    config = config.with_defaults(**gemma.DEFAULTS, **DEFAULTS)
    if not config.has("rope_parameters"):
        config = Config({**config.values, "rope_parameters": FULL_ROPE}, config.source)
    windows = [*gemma.windows(config)[:-1], None]  # the last layer is always full
    first_shared = max(0, len(windows) - config.count("num_kv_shared_layers", 0, minimum=0))
    if set(windows[:first_shared]) != set(windows):
        raise config.invalid("num_kv_shared_layers", "few enough to leave a layer of each type")

    table = token_table(config)
    x = gemma.embed(table, config.count("hidden_size"), config)
    add_input = _per_layer_inputs(x, config)
    attention = _attention(config, windows, first_shared)
    for layer in range(len(windows)):
        name = f"model.layers.{layer}"
        attended = attention(norm(x, f"{name}.input_layernorm", config), f"{name}.self_attn", layer)
        x = Add(x, norm(attended, f"{name}.post_attention_layernorm", config))
        doubled = layer >= first_shared and config.flag("use_double_wide_mlp")
        mixed = _feed_forward(x, name, config.count("intermediate_size") * (1 + doubled), config)
        x = Add(x, norm(mixed, f"{name}.post_feedforward_layernorm", config))
        x = Scale(add_input(x, name, layer), weight=Weight(f"{name}.layer_scalar", (1,)))
    unused = tuple(f"*.layers.{i}.self_attn.[kv]_*" for i in range(first_shared, len(windows)))
    graph = gemma.finish(norm(x, "model.norm", config), table, config, unused)
    return text_only(graph, whole, "model.language_model.")


def changes_by_layer(config: Config) -> dict[int, Mapping[str, object]]:
    layers = config.section("per_layer_config")
    for key in layers.values:
        is_known = set(layers.section(key).values) <= LAYER_KEYS
        if not (key.isdecimal() and len(key) < 10 and is_known):
            raise layers.invalid(key, "a layer's number with its head_dim and KV heads only")
    return {int(key): layers.section(key).values for key in layers.values}


def _heads(config: Config, layer: int, sliding: bool, own: Mapping[str, object]) -> Heads:
    changes = dict(own)
    if not sliding and not config.has("per_layer_config"):
        changes["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    source = f"{config.source}, for layer {layer}" if changes else config.source
    return attention_heads(Config(ChainMap(changes, config.values), source))  # type: ignore[arg-type]


def _attention(config: Config, windows: list[int | None], first_shared: int) -> Block:
    bias, changes = config.flag("attention_bias"), changes_by_layer(config)
    owners: dict[int | None, Attention] = {}  # for each window, the last layer with a cache

    @cache
    def rope_table(sliding: bool, head_size: int) -> RopeTable:
        return rope.rope_table(gemma.rope_parameters(config, sliding=sliding), head_size)

    def block(x: Node, name: str, layer: int) -> Node:
        window = windows[layer]
        sliding = window is not None
        heads = _heads(config, layer, sliding, changes.get(layer, {}))
        query_norm = Weight(f"{name}.q_norm.weight", (heads.size,))
        if layer < first_shared:
            attended = owners[window] = attend(
                x,
                name,
                heads,
                rope_table(sliding, heads.size),
                bias=bias,
                has_v_proj=sliding or not config.flag("attention_k_eq_v"),
                scale=1.0,
                window=window,
                query_norm=query_norm,
                key_norm=Weight(f"{name}.k_norm.weight", (heads.size,)),
                normalise_values=True,
                eps=norm_eps(config),
            )
        else:
            owner = owners[window]
            if heads != (owner.num_heads, owner.num_kv_heads, owner.head_size):
                raise config.invalid("per_layer_config", "alike for layers that share a cache")
            attended = replace(
                owner,
                queries=linear(x, f"{name}.q_proj", owner.width, bias=bias),
                query_norm=query_norm,
                keys=None,
                values=None,
                key_norm=None,
                normalise_values=False,
                borrows=owner,
            )
        return linear(attended, f"{name}.o_proj", x.width, bias=bias)

    return block


def _feed_forward(x: Node, name: str, width: int, config: Config) -> Node:
    activation = gemma.activation(config)
    dense = glu(
        norm(x, f"{name}.pre_feedforward_layernorm", config), f"{name}.mlp", width, activation
    )
    if not config.flag("enable_moe_block"):
        return dense
    dense = norm(dense, f"{name}.post_feedforward_layernorm_1", config)

    num_experts, k = routing(config, "top_k_experts")
    normed = Norm(x, Weight(f"{name}.router.scale", (x.width,)), norm_eps(config))
    logits = linear(Scale(normed, x.width**-0.5), f"{name}.router.proj", num_experts)
    expert_scale = Weight(f"{name}.router.per_expert_scale", (num_experts,))
    route = Route(logits, k, renormalise=True, expert_scale=expert_scale)
    older = config.has("expert_intermediate_size") and not config.has("moe_intermediate_size")
    width = config.count("expert_intermediate_size" if older else "moe_intermediate_size")
    routed = experts(
        norm(x, f"{name}.pre_feedforward_layernorm_2", config),
        route,
        width,
        activation,
        [stacked(f"{name}.experts", width), separate(f"{name}.experts")],
    )
    return Add(dense, norm(routed, f"{name}.post_feedforward_layernorm_2", config))


def _per_layer_inputs(embedded: Node, config: Config) -> Block:
    """Each layer adds its own slice of a second embedding and of a projection of the first."""
    width = config.count("hidden_size_per_layer_input", 0, minimum=0)
    if not width:
        return lambda x, name, layer: x
    rows = config.count("vocab_size_per_layer_input")
    if rows < config.count("vocab_size"):
        raise config.invalid("vocab_size_per_layer_input", "at least vocab_size")
    total = config.count("num_hidden_layers") * width
    looked_up = gemma.embed(
        Weight("model.embed_tokens_per_layer.weight", (rows, total)), width, config
    )
    projected = Scale(
        linear(embedded, "model.per_layer_model_projection", total), embedded.width**-0.5
    )

    def block(x: Node, name: str, layer: int) -> Node:
        columns = layer * width, (layer + 1) * width
        normed = norm(Slice(projected, *columns), "model.per_layer_projection_norm", config)
        own = Scale(Add(normed, Slice(looked_up, *columns)), 2**-0.5)
        gated = Glu(linear(x, f"{name}.per_layer_input_gate", width), own, gemma.activation(config))
        widened = linear(gated, f"{name}.per_layer_projection", x.width)
        return Add(x, norm(widened, f"{name}.post_per_layer_input_norm", config))

    return block

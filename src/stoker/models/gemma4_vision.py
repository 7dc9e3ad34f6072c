"""Gemma 4's towers, for tiles of any shape: a transformer, or in the 12B a mere projection."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Add,
    Attention,
    Clamp,
    Embed,
    Fused,
    Glu,
    Input,
    IntInput,
    Linear,
    Node,
    Norm,
    Pool,
    Scale,
    Weight,
)
from stoker.models import text_config
from stoker.models.layers import common, gemma
from stoker.models.layers.attention import attention_heads
from stoker.models.layers.common import either, norm, norm_eps
from stoker.models.layers.rope import rope_parameters
from stoker.models.multimodal import (
    PATCH_ROPE,
    PATCH_X,
    PATCH_Y,
    PIXEL_VALUES,
    Tower,
    tower_graph,
)

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "max_position_embeddings": 131_072,
    "rope_theta": 100,
}
_TOWER, _PROJECTION = "model.vision_tower", "model.embed_vision.embedding_projection"


def build_tower(whole: Config) -> Tower:
    text = text_config(whole).with_defaults(**gemma.DEFAULTS)
    build = _transformer
    if "unified" in whole.text("model_type"):
        build, text = _embedder, text.with_defaults(use_bidirectional_attention="vision")
    tower = build(whole.section("vision_config").with_defaults(**DEFAULTS), text)
    is_bidirectional = text.values.get("use_bidirectional_attention") == "vision"
    return replace(
        tower,
        bidirectional=(lambda layer: layer.window is not None) if is_bidirectional else None,
        stand_in=text.count("pad_token_id", 0, minimum=0),
    )


def _transformer(config: Config, text: Config) -> Tower:
    width, patch = config.count("hidden_size"), config.count("patch_size")
    head_size = attention_heads(config).size
    if head_size % 4:
        raise config.invalid("head_dim", "a multiple of 4")
    pixels, cos_sin = Input(PIXEL_VALUES, 3 * patch**2), Input(PATCH_ROPE, head_size)
    stride = config.count("position_embedding_size", 10_240)
    table = (f"{_TOWER}.patch_embedder.position_embedding_table",)
    x = _positions(table, stride, width, stacked=True)
    x = Add(x, common.linear(pixels, f"{_TOWER}.patch_embedder.input_proj", width))
    for layer in common.layers(config):
        x = _layer(x, f"{_TOWER}.encoder.layers.{layer}", cos_sin, config)

    x = Pool(x, "mean")
    if config.flag("standardize"):  # `(x * root - bias) * scale`, with both signs turned
        x = Scale(x, -(width**0.5), bias=Weight(f"{_TOWER}.std_bias", (width,)))
        x = Scale(x, -1.0, Weight(f"{_TOWER}.std_scale", (width,)))
    else:
        x = Scale(x, width**0.5)
    vectors = common.linear(Norm(x, None, norm_eps(config)), _PROJECTION, text.count("hidden_size"))
    rope = rope_parameters(config)
    if rope.text("rope_type") not in ("default", "axial"):
        raise rope.invalid("rope_type", "axial")
    theta, quarter = rope.number("rope_theta"), head_size // 4
    frequencies = [theta ** (-number / quarter) for number in range(quarter)]

    def turns(y: NDArray[Any], x: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The cosines and sines of x, then of y."""
        angles = [np.outer(axis, frequencies) for axis in (x, y)]
        waves = [wave(angle) for angle in angles for wave in (np.cos, np.sin)]
        return {PATCH_ROPE: np.concatenate(waves, axis=1, dtype=np.float32)}

    return Tower(
        "gemma4",
        tower_graph(vectors, stride**2),
        patch,
        config.count("pooling_kernel_size", maximum=stride),
        stride,
        centres=True,
        place_inputs=turns,
    )


def _layer(x: Node, name: str, cos_sin: Node, config: Config) -> Node:
    def clamp(x: Node, name: str) -> Node:
        if not config.flag("use_clipped_linears"):
            return x
        return Clamp(x, Weight(f"{name}_min", (1,)), Weight(f"{name}_max", (1,)))

    def linear(x: Node, part: str, width: int) -> Node:
        product = common.linear(clamp(x, f"{name}.{part}.input"), f"{name}.{part}.linear", width)
        return clamp(product, f"{name}.{part}.output")

    heads, normed = attention_heads(config), norm(x, f"{name}.input_layernorm", config)
    attended = Attention(
        linear(normed, "self_attn.q_proj", heads.num_query * heads.size),
        linear(normed, "self_attn.k_proj", heads.num_kv * heads.size),
        linear(normed, "self_attn.v_proj", heads.num_kv * heads.size),
        cos_sin,
        heads.size,
        scale=1.0,
        query_norm=Weight(f"{name}.self_attn.q_norm.weight", (heads.size,)),
        key_norm=Weight(f"{name}.self_attn.k_norm.weight", (heads.size,)),
        normalise_values=True,
        eps=norm_eps(config),
        bidirectional=True,
        rope_parts=2,
    )
    mixed = linear(attended, "self_attn.o_proj", x.width)
    x = Add(x, norm(mixed, f"{name}.post_attention_layernorm", config))
    normed, wide = norm(x, f"{name}.pre_feedforward_layernorm", config), "intermediate_size"
    gate, up = (linear(normed, f"mlp.{part}_proj", config.count(wide)) for part in ("gate", "up"))
    mixed = linear(Glu(gate, up, gemma.activation(config)), "mlp.down_proj", x.width)
    return Add(x, norm(mixed, f"{name}.post_feedforward_layernorm", config))


def _embedder(config: Config, text: Config) -> Tower:
    """A whole cell is one patch."""
    patch = config.count("patch_size") * config.count("pooling_kernel_size")
    width = config.count("mm_embed_dim", 3840)
    stride = config.count("mm_posemb_size", 1120)

    def names(part: str) -> tuple[str, ...]:
        return f"model.vision_embedder.{part}", f"model.embed_vision.{part}"

    def layer_norm(x: Node, part: str) -> Node:
        scale, bias = (either(names(f"{part}.{kind}"), (x.width,)) for kind in ("weight", "bias"))
        return Norm(x, scale, 1e-5, bias, centered=True)

    x = layer_norm(Input(PIXEL_VALUES, 3 * patch**2), "patch_ln1")
    dense = either(names("patch_dense.weight"), (width, x.width))
    x = layer_norm(Linear(x, dense, either(names("patch_dense.bias"), (width,))), "patch_ln2")
    x = Add(x, _positions(names("pos_embedding"), stride, width, stacked=False))
    x = Norm(Pool(layer_norm(x, "pos_norm"), "first"), None, norm_eps(config))
    nested = "model.embed_vision.multimodal_embedder.embedding_projection.weight"
    projection = either((f"{_PROJECTION}.weight", nested), (text.count("hidden_size"), width))
    return Tower("gemma4", tower_graph(Linear(x, projection), stride**2), patch, 1, stride)


def _positions(names: tuple[str, ...], size: int, width: int, *, stacked: bool) -> Node:
    """One tensor holds a table for x and one for y, stacked or with their rows in turn."""

    def axis(number: int, coordinate: str) -> Node:
        stored_as = (2, size, width) if stacked else (size, 2, width)
        run = size if stacked else 1
        within = Fused(number * run, run, 2 * run)
        table = either(names, (size, width), within=within, stored_as=stored_as)
        return Embed(table, IntInput(coordinate))

    return Add(axis(0, PATCH_X), axis(1, PATCH_Y))

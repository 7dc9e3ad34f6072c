"""Qwen's vision towers, which read a picture of any shape whole, or two frames of a video."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Activate,
    Activation,
    Add,
    Attention,
    Embed,
    Input,
    IntInput,
    Linear,
    Multiply,
    Node,
    Norm,
    Pool,
    Weight,
)
from stoker.models import mrope, text_config
from stoker.models.layers import common, rope
from stoker.models.layers.common import linear
from stoker.models.multimodal import (
    INPUTS_EMBEDS,
    PATCH_ROPE,
    PIXEL_VALUES,
    WINDOW_FIRST,
    WINDOW_LAST,
    Tower,
    deepstack,
    tower_graph,
)

_SHARED = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN3 = _SHARED | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "out_hidden_size": 3584,
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
QWEN2_5 = _SHARED | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "out_hidden_size": 3584,
    "patch_size": 14,
    "window_size": 112,
}
ROOT, EPS = "model.visual", 1e-6
MAX_SIDE = 2**14  # in patches; the tower itself has no bound
_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))

Integers = NDArray[np.intp]


def qwen3_tower(whole: Config, *, has_deepstack: bool, sections: list[int]) -> Tower:
    """Qwen3-VL's, which its successors have without DeepStack. `sections` is M-RoPE's default."""
    config = _settings(whole, QWEN3)
    activation = common.activation(config, default="gelu_pytorch_tanh")
    tapped = _layer_list(config, "deepstack_visual_indexes", [8, 16, 24]) if has_deepstack else []
    count = config.count("num_position_embeddings")
    table = Weight(f"{ROOT}.pos_embed.weight", (count, config.count("hidden_size")))
    norm, joined = partial(common.layer_norm, eps=EPS), partial(_joined, config)

    def mlp(x: Node, name: str) -> Node:
        wide = linear(x, f"{name}.linear_fc1", config.count("intermediate_size"), bias=True)
        return linear(Activate(wide, activation), f"{name}.linear_fc2", x.width, bias=True)

    x: Node = Add(_interpolated(table), _patches(config, bias=True))
    cos_sin = Input(PATCH_ROPE, _head_size(config))
    taps: dict[str, Node] = {}
    for layer in common.layers(config, "depth"):
        x = _block(x, layer, cos_sin, norm, mlp)
        if layer in tapped:
            name = f"{ROOT}.deepstack_merger_list.{tapped.index(layer)}"
            merged = _merged(norm(joined(x), f"{name}.norm"), f"{name}.linear_fc", "12", config)
            taps[deepstack(len(taps))] = merged
    name = f"{ROOT}.merger"
    vectors = _merged(joined(norm(x, f"{name}.norm")), f"{name}.linear_fc", "12", config)
    turns, corners = _turns(config), partial(_corners, math.isqrt(count))
    return _tower(
        "qwen3_vl",
        {INPUTS_EMBEDS: vectors, **taps},
        config,
        place_inputs=lambda y, x: turns(y, x) | corners(y, x),
        rope_axes=partial(mrope.interleaved_axes, _text_rope(whole, sections)),
    )


def qwen2_5_tower(whole: Config) -> Tower:
    """RMSNorms and GLUs, and no table of positions. Most layers attend within square windows."""
    config = _settings(whole, QWEN2_5)
    activation = common.activation(config)
    unbounded = _layer_list(config, "fullatt_block_indexes", [7, 15, 23, 31])
    cell_side = config.count("patch_size") * config.count("spatial_merge_size")
    within = {"first_key": IntInput(WINDOW_FIRST), "last_key": IntInput(WINDOW_LAST)}

    def norm(x: Node, name: str) -> Node:
        return Norm(x, Weight(f"{name}.weight", (x.width,)), EPS)

    def mlp(x: Node, name: str) -> Node:
        return common.glu(x, name, config.count("intermediate_size"), activation, bias=True)

    x, cos_sin = _patches(config, bias=False), Input(PATCH_ROPE, _head_size(config))
    for layer in common.layers(config, "depth"):
        x = _block(x, layer, cos_sin, norm, mlp, **({} if layer in unbounded else within))
    joined = _joined(config, norm(x, f"{ROOT}.merger.ln_q"))
    return _tower(
        "qwen2_5_vl",
        {INPUTS_EMBEDS: _merged(joined, f"{ROOT}.merger.mlp.", "02", config)},
        config,
        window=config.count("window_size", minimum=cell_side) // cell_side,
        place_inputs=_turns(config),
        rope_axes=partial(mrope.consecutive_axes, _text_rope(whole, [16, 24, 24])),
    )


def _settings(whole: Config, defaults: Mapping[str, Any]) -> Config:
    config = whole.section("vision_config")
    aliased = {key: config.count(alias) for alias, key in _ALIASES.items() if config.has(alias)}
    config = Config({**defaults, **config.values, **aliased}, config.source)
    common.require(config, in_channels=3)
    if config.count("out_hidden_size") != (width := text_config(whole).count("hidden_size")):
        raise config.invalid("out_hidden_size", f"the decoder's hidden_size, {width}")
    return config


def _layer_list(config: Config, key: str, default: list[int]) -> list[int]:
    common.layer_numbers(config, key)
    return list(config.values[key]) if config.has(key) else default


def _text_rope(whole: Config, sections: list[int]) -> Config:
    text = text_config(whole).with_defaults(max_position_embeddings=1)
    return rope.rope_parameters(text).with_defaults(mrope_section=sections)


def _head_size(config: Config) -> int:
    width, heads = config.count("hidden_size"), config.count("num_heads")
    if width % (4 * heads):
        raise config.invalid("num_heads", f"a divisor of a quarter of hidden_size, {width}")
    return width // heads


def _tower(family: str, outputs: Mapping[str, Node], config: Config, **options: Any) -> Tower:
    return Tower(
        family,
        tower_graph(outputs, MAX_SIDE**2),
        config.count("patch_size"),
        config.count("spatial_merge_size"),
        MAX_SIDE,
        colours_first=True,
        frames=config.count("temporal_patch_size"),
        **options,
    )


def _patches(config: Config, *, bias: bool) -> Node:
    """The convolution's stride is its size, so it is one matrix."""
    name, width = f"{ROOT}.patch_embed.proj", config.count("hidden_size")
    kernel = (3, config.count("temporal_patch_size"), *[config.count("patch_size")] * 2)
    pixels = Input(PIXEL_VALUES, math.prod(kernel))
    matrix = Weight(f"{name}.weight", (width, pixels.width), stored_as=(width, *kernel))
    return Linear(pixels, matrix, Weight(f"{name}.bias", (width,)) if bias else None)


def _block(
    x: Node,
    layer: int,
    cos_sin: Node,
    norm: common.Normaliser,
    mlp: Callable[[Node, str], Node],
    **keys: Any,
) -> Node:
    name, size = f"{ROOT}.blocks.{layer}", cos_sin.width
    normed = norm(x, f"{name}.norm1")
    q, k, v = common.split_linear(normed, f"{name}.attn.qkv", [x.width] * 3, bias=True)
    attended = Attention(q, k, v, cos_sin, size, size**-0.5, bidirectional=True, **keys)
    x = Add(x, linear(attended, f"{name}.attn.proj", x.width, bias=True))
    return Add(x, mlp(norm(x, f"{name}.norm2"), f"{name}.mlp"))


def _joined(config: Config, x: Node) -> Node:
    return Pool(x, "joined", config.count("spatial_merge_size") ** 2)


def _merged(cells: Node, stem: str, numbers: str, config: Config) -> Node:
    x = Activate(linear(cells, stem + numbers[0], cells.width, bias=True), Activation("gelu"))
    return linear(x, stem + numbers[1], config.count("out_hidden_size"), bias=True)


def _turns(config: Config) -> Callable[[Integers, Integers], dict[str, NDArray[Any]]]:
    """Half of a head's pairs turn by the patch's row, and half by its column."""
    settings = rope.rope_parameters(config.with_defaults(max_position_embeddings=MAX_SIDE))
    if settings.text("rope_type") not in ("default", "axial"):
        raise settings.invalid("rope_type", "axial")
    quarter = _head_size(config) // 4
    frequencies = settings.number("rope_theta") ** -(np.arange(quarter) / quarter)

    def inputs(y: Integers, x: Integers) -> dict[str, NDArray[Any]]:
        angles = np.outer(np.arange(max(y.max(), x.max()) + 1), frequencies)
        waves = [wave[axis] for wave in (np.cos(angles), np.sin(angles)) for axis in (y, x)]
        return {PATCH_ROPE: np.concatenate(waves, axis=1, dtype=np.float32)}

    return inputs


def _interpolated(table: Weight) -> Node:
    """The square table of positions, resized bilinearly: each patch mixes four of its rows."""
    parts: Iterator[Node] = (
        Multiply(Embed(table, IntInput(f"corner {corner}")), Input(f"share {corner}", 1))
        for corner in _CORNERS
    )
    return reduce(Add, parts)


def _corners(side: int, y: Integers, x: Integers) -> dict[str, NDArray[Any]]:
    """The inputs of `_interpolated`. The table's corners are those of the picture."""
    places = np.stack([axis * (side - 1) / max(1, axis.max()) for axis in (y, x)], axis=1)
    inputs = {}
    for corner in _CORNERS:
        near = places.astype(np.intp) + corner
        inputs[f"corner {corner}"] = near.clip(max=side - 1) @ (side, 1)
        inputs[f"share {corner}"] = (1 - abs(places - near)).prod(axis=1, keepdims=True)
    return inputs

"""SigLIP's vision transformer, the tower of Gemma 3 and Idefics3, for square tiles of one size."""

from __future__ import annotations

from typing import Any

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Activate,
    Add,
    Attention,
    Embed,
    Input,
    IntInput,
    Linear,
    Node,
    Norm,
    Weight,
)
from stoker.models.layers import common
from stoker.models.multimodal import PATCH_INDEX, PIXEL_VALUES

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
LARGEST_SIDE = 4096
MODEL_TYPE = "siglip_vision_model"


def patches_per_side(config: Config) -> int:
    side = config.count("image_size", maximum=LARGEST_SIDE)
    return side // config.count("patch_size", maximum=side)


def encode(config: Config, roots: tuple[str, ...]) -> Node:
    """A row for each patch. A checkpoint has the tower under any of the names in `roots`."""
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if width % heads:
        raise config.invalid("num_attention_heads", f"a divisor of hidden_size, {width}")
    head_size, patch = width // heads, config.count("patch_size")
    activation = common.activation(config, "hidden_act", "gelu_pytorch_tanh")

    def weight(name: str, *shape: int, **options: Any) -> Weight:
        return common.either(tuple(f"{root}.{name}" for root in roots), shape, **options)

    def linear(x: Node, name: str, outputs: int, **options: Any) -> Node:
        matrix = weight(f"{name}.weight", outputs, x.width, **options)
        return Linear(x, matrix, weight(f"{name}.bias", outputs))

    def norm(x: Node, name: str) -> Node:
        scale, bias = weight(f"{name}.weight", width), weight(f"{name}.bias", width)
        return Norm(x, scale, config.number("layer_norm_eps"), bias, centered=True)

    places = weight("embeddings.position_embedding.weight", patches_per_side(config) ** 2, width)
    x: Node = Embed(places, IntInput(PATCH_INDEX))
    pixels, kernel = Input(PIXEL_VALUES, 3 * patch**2), (width, 3, patch, patch)
    x = Add(x, linear(pixels, "embeddings.patch_embedding", width, stored_as=kernel))
    for layer in common.layers(config):
        name = f"encoder.layers.{layer}"
        normed = norm(x, f"{name}.layer_norm1")
        q, k, v = (linear(normed, f"{name}.self_attn.{part}_proj", width) for part in "qkv")
        attended = Attention(q, k, v, None, head_size, head_size**-0.5, bidirectional=True)
        x = Add(x, linear(attended, f"{name}.self_attn.out_proj", width))
        normed = norm(x, f"{name}.layer_norm2")
        wide = linear(normed, f"{name}.mlp.fc1", config.count("intermediate_size"))
        x = Add(x, linear(Activate(wide, activation), f"{name}.mlp.fc2", width))
    return norm(x, "post_layernorm")

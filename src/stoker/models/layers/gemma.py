"""What the Gemmas share: scaled embeddings, two kinds of layer and capped logits."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.ops import Activation, Embed, Graph, Node, Scale, SoftCap, Weight
from stoker.models.layers import common
from stoker.models.layers.attention import rope_by_layer_type, self_attention, sliding_windows

# Published configs leave out keys that have these values.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


def activation(config: Config) -> Activation:
    return common.activation(config, "hidden_activation", "gelu_pytorch_tanh")


def embed(table: Weight, width: int, config: Config) -> Node:
    """The tokens' embeddings, scaled.

    Times the root of `width`, which is first rounded to the model's type, as in training.
    """
    dtype = config.text("dtype", config.text("torch_dtype", "bfloat16"))
    root = math.sqrt(width)
    step = 2.0 ** (math.frexp(root)[1] - SIGNIFICANT_BITS.get(dtype, 24))
    return Scale(Embed(table), round(root / step) * step)


def windows(config: Config, usual_period: int = 6) -> list[int | None]:
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.invalid("use_bidirectional_attention", "off for text, in this family")
    config.count("sliding_window")  # it cannot be null: a layer's window also decides its RoPE
    period = config.count("sliding_window_pattern", usual_period)
    return sliding_windows(config, lambda layer: (layer + 1) % period != 0)


def rope_parameters(config: Config, *, sliding: bool) -> Config:
    theta = config.number("rope_local_base_freq", 1e4)
    return rope_by_layer_type(config, sliding=sliding, window_theta=theta)


def decoder(config: Config, **options: Any) -> Graph:
    """Gemma 2 and 3, with these options of `self_attention`."""
    norm = partial(common.norm, config=config, offset=1.0)  # every norm multiplies by 1 + weight
    bias, scale = config.flag("attention_bias"), config.number("query_pre_attn_scalar", 256) ** -0.5
    attention = self_attention(
        config, qkv_bias=bias, output_bias=bias, norm_offset=1.0, scale=scale, **options
    )

    def mlp(x: Node, name: str, layer: int) -> Node:
        return common.glu(x, f"{name}.mlp", config.count("intermediate_size"), activation(config))

    table = common.token_table(config)
    x = embed(table, config.count("hidden_size"), config)
    x = common.stack(x, common.sandwich_layer(attention, mlp, norm, norm), config)
    return finish(norm(x, "model.norm"), table, config)


def finish(x: Node, table: Weight, config: Config, harmless: tuple[str, ...] = ()) -> Graph:
    logits = common.head(x, table, config)
    if config.has("final_logit_softcapping"):
        logits = SoftCap(logits, config.number("final_logit_softcapping"))
    context = config.count("max_position_embeddings")  # it already counts any RoPE scaling
    return Graph({LOGITS: logits}, context, harmless=(*common.HARMLESS, *harmless))

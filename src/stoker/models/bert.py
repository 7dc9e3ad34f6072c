"""BERT, MiniLM, E5 and BGE: learned positions and token types, and a LayerNorm after each sum."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from stoker.checkpoint.config import Config
from stoker.contracts.batch import HIDDEN_STATES, TOKEN_TYPE_IDS
from stoker.graph.ops import (
    POSITIONS,
    Activate,
    Activation,
    Add,
    Attention,
    Embed,
    Graph,
    IntInput,
    Node,
    Norm,
    Weight,
)
from stoker.models.layers.common import activation, either, layers, linear

dense = partial(linear, bias=True)

HARMLESS = (
    *("*embeddings.position_ids", "*embeddings.token_type_ids", "*pooler.dense.*"),
    *("cls.*", "lm_head.*", "vocab_*"),  # the heads of pre-training
)
PROJECTIONS = ("attention.self.query", "attention.self.key", "attention.self.value")


class Names(NamedTuple):
    """What a family calls the parts of BERT."""

    prefix: str
    layers: str = "encoder.layer"
    projections: tuple[str, ...] = PROJECTIONS
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    activation_key: str = "hidden_act"
    width_key: str = "hidden_size"
    inner_width_key: str = "intermediate_size"
    heads_key: str = "num_attention_heads"
    layers_key: str = "num_hidden_layers"


def build(config: Config) -> Graph:
    return encoder(config, Names("bert."))


def classifier(x: Node, config: Config, num_labels: int) -> Node:
    pooled = Activate(dense(x, "model.pooler.dense", x.width), Activation("tanh"))
    return dense(pooled, "classifier", num_labels)


def encoder(
    config: Config,
    names: Names,
    *,
    first_position: int = 0,
    has_token_types: bool = True,
    distance_bias: Weight | None = None,
) -> Graph:
    """The graph, up to each token's hidden state."""
    width, heads = config.count(names.width_key), config.count(names.heads_key)
    if width % heads:
        raise config.invalid(names.heads_key, f"a divisor of {names.width_key}, {width}")
    if config.text("position_embedding_type", "absolute") != "absolute":
        raise config.invalid("position_embedding_type", '"absolute"')
    for key in ("is_decoder", "add_cross_attention"):
        if config.flag(key):
            raise config.invalid(key, "false, since this family runs as an encoder")
    size = width // heads

    def norm(x: Node, name: str) -> Node:
        weight = either((f"{name}.weight", f"{name}.gamma"), (width,))
        bias = either((f"{name}.bias", f"{name}.beta"), (width,))
        return Norm(x, weight, config.number("layer_norm_eps", 1e-12), bias, centered=True)

    def table(name: str, rows: int) -> Weight:
        return Weight(f"model.embeddings.{name}_embeddings.weight", (rows, width))

    def layer(x: Node, at: str) -> Node:
        queries, keys, values = (dense(x, at + part, width) for part in names.projections)
        attended = Attention(
            queries,
            keys,
            values,
            None,
            size,
            size**-0.5,
            bidirectional=True,
            distance_bias=distance_bias,
        )
        x = Add(x, dense(attended, at + names.attention_output, width))
        x = norm(x, at + names.attention_norm)
        inner = dense(x, at + names.up, config.count(names.inner_width_key))
        activated = Activate(inner, activation(config, names.activation_key, "gelu"))
        return norm(Add(x, dense(activated, at + names.down, width)), at + names.mlp_norm)

    x: Node = Embed(table("word", config.count("vocab_size")))
    if has_token_types:
        types = table("token_type", config.count("type_vocab_size", 2))
        x = Add(x, Embed(types, IntInput(TOKEN_TYPE_IDS)))
    places = config.count("max_position_embeddings", 512, minimum=first_position + 1)
    positions = range(-first_position, places - first_position)
    x = Add(x, Embed(table("position", places), POSITIONS, held=positions))
    x = norm(x, "model.embeddings.LayerNorm")
    for number in layers(config, names.layers_key):
        x = layer(x, f"model.{names.layers}.{number}.")
    return Graph({HIDDEN_STATES: x}, positions.stop, HARMLESS, (names.prefix, ""), whole_spans=True)

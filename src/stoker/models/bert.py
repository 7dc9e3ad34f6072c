"""BERT, MiniLM, E5 and BGE: learned positions and token types, and a LayerNorm after each sum."""

from __future__ import annotations

from functools import partial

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
from stoker.models.layers.common import activation, layers, linear

dense = partial(linear, bias=True)

HARMLESS = (
    *("*embeddings.position_ids", "*embeddings.token_type_ids", "*pooler.dense.*"),
    *("cls.*", "lm_head.*"),  # the heads of pre-training
)


def build(config: Config) -> Graph:
    return encoder(config, "bert.", first_position=0)


def classifier(x: Node, num_labels: int) -> Node:
    pooled = Activate(dense(x, "model.pooler.dense", x.width), Activation("tanh"))
    return dense(pooled, "classifier", num_labels)


def encoder(config: Config, prefix: str, first_position: int) -> Graph:
    """The graph, up to each token's hidden state. `prefix` is where checkpoints have it."""
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if width % heads:
        raise config.invalid("num_attention_heads", f"a divisor of hidden_size, {width}")
    if config.text("position_embedding_type", "absolute") != "absolute":
        raise config.invalid("position_embedding_type", '"absolute"')
    for key in ("is_decoder", "add_cross_attention"):
        if config.flag(key):
            raise config.invalid(key, "false, since this family runs as an encoder")
    size = width // heads

    def norm(x: Node, name: str) -> Node:
        def vector(part: str, older: str) -> Weight:
            alternative = Weight(f"{name}.LayerNorm.{older}", (width,))
            return Weight(f"{name}.LayerNorm.{part}", (width,), alternative=alternative)

        eps = config.number("layer_norm_eps", 1e-12)
        return Norm(x, vector("weight", "gamma"), eps, vector("bias", "beta"), centered=True)

    def add_and_norm(x: Node, inner: Node, name: str) -> Node:
        return norm(Add(x, dense(inner, f"{name}.dense", width)), name)

    def table(name: str, rows: int) -> Weight:
        return Weight(f"model.embeddings.{name}_embeddings.weight", (rows, width))

    words = config.count("vocab_size")
    types = config.count("type_vocab_size", 2)
    places = config.count("max_position_embeddings", 512, minimum=first_position + 1)
    positions = range(-first_position, places - first_position)
    x: Node = Embed(table("word", words))
    x = Add(x, Embed(table("token_type", types), IntInput(TOKEN_TYPE_IDS)))
    x = Add(x, Embed(table("position", places), POSITIONS, held=positions))
    x = norm(x, "model.embeddings")
    for layer in layers(config):
        name = f"model.encoder.layer.{layer}"
        queries, keys, values = (
            dense(x, f"{name}.attention.self.{part}", width) for part in ("query", "key", "value")
        )
        attended = Attention(queries, keys, values, None, size, size**-0.5, bidirectional=True)
        x = add_and_norm(x, attended, f"{name}.attention.output")
        inner = dense(x, f"{name}.intermediate.dense", config.count("intermediate_size"))
        activated = Activate(inner, activation(config, default="gelu"))
        x = add_and_norm(x, activated, f"{name}.output")
    return Graph({HIDDEN_STATES: x}, positions.stop, HARMLESS, (prefix, ""), whole_spans=True)

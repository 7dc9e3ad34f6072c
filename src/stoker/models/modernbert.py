"""ModernBERT: an encoder with RoPE and a GLU, whose layers mostly see a window to either side."""

from __future__ import annotations

from stoker.checkpoint.config import Config
from stoker.contracts.batch import HIDDEN_STATES
from stoker.graph.ops import Activate, Add, Attention, Embed, Glu, Graph, Node, RopeTable, Weight
from stoker.models.layers import common, rope
from stoker.models.layers.attention import LAYER_TYPES, sliding_windows
from stoker.models.layers.common import linear, split_linear

DEFAULTS = {"max_position_embeddings": 8192, "global_rope_theta": 160_000, "local_rope_theta": 1e4}
HARMLESS = ("head.*", "decoder.*", "*.rotary_emb.*")  # the first two are of pre-training
POOLING = {"cls": "first", "mean": "mean"}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if width % (2 * heads):
        raise config.invalid("num_attention_heads", f"such that heads of {width} in all are even")
    size = width // heads
    common.require(config, head_dim=size)
    full, local = (_rope_table(config, size, sliding=sliding) for sliding in (False, True))

    def attention(x: Node, name: str, window: int | None) -> Node:
        bias = config.flag("attention_bias")
        queries, keys, values = split_linear(x, f"{name}.Wqkv", [width] * 3, bias=bias)
        attended = Attention(
            queries,
            keys,
            values,
            local if window else full,
            size,
            size**-0.5,
            window,
            bidirectional=True,
            two_way_window=bool(window),
        )
        return linear(attended, f"{name}.Wo", width, bias=bias)

    def mlp(x: Node, name: str) -> Node:
        bias, inner = config.flag("mlp_bias"), config.count("intermediate_size")
        gate, up = split_linear(x, f"{name}.Wi", [inner] * 2, bias=bias)
        gated = Glu(gate, up, common.activation(config, "hidden_activation", "gelu"))
        return linear(gated, f"{name}.Wo", width, bias=bias)

    table = Weight("model.embeddings.tok_embeddings.weight", (config.count("vocab_size"), width))
    x = _norm(Embed(table), "model.embeddings.norm", config)
    for layer, window in enumerate(_windows(config)):
        name = f"model.layers.{layer}"
        normed = _norm(x, f"{name}.attn_norm", config) if layer else x
        x = Add(x, attention(normed, f"{name}.attn", window))
        x = Add(x, mlp(_norm(x, f"{name}.mlp_norm", config), f"{name}.mlp"))
    outputs = {HIDDEN_STATES: _norm(x, "model.final_norm", config)}
    context = config.count("max_position_embeddings")
    return Graph(outputs, context, HARMLESS, ("model.", ""), whole_spans=True)


def classifier(x: Node, config: Config, num_labels: int) -> Node:
    x = linear(x, "head.dense", x.width, bias=config.flag("classifier_bias"))
    x = Activate(x, common.activation(config, "classifier_activation", "gelu"))
    return linear(_norm(x, "head.norm", config), "classifier", num_labels, bias=True)


token_classifier = classifier


def classifier_pooling(config: Config) -> str:
    if (name := config.text("classifier_pooling", "cls")) not in POOLING:
        raise config.invalid("classifier_pooling", " or ".join(POOLING))
    return POOLING[name]


def _norm(x: Node, name: str, config: Config) -> Node:
    eps = config.number("norm_eps", 1e-5)
    return common.layer_norm(x, name, eps, bias=config.flag("norm_bias"))


def _windows(config: Config) -> list[int | None]:
    radius = config.count("sliding_window", config.count("local_attention", 128) // 2)
    period = config.count("global_attn_every_n_layers", 3)
    config = Config({**config.values, "sliding_window": radius + 1}, config.source)
    return sliding_windows(config, lambda layer: layer % period != 0)


def _rope_table(config: Config, size: int, *, sliding: bool) -> RopeTable:
    """Unlike Gemma's, a scaling at the top of the config is for both kinds of layer."""
    by_type, theta = config.section("rope_parameters"), config.number("global_rope_theta")
    if not set(by_type.values) <= set(LAYER_TYPES):
        raise config.invalid("rope_parameters", f"an object for {' and for '.join(LAYER_TYPES)}")
    own = {
        "rope_parameters": by_type.section(LAYER_TYPES[sliding]).values,
        "rope_theta": config.number("local_rope_theta", theta) if sliding else theta,
    }
    parameters = rope.rope_parameters(Config({**config.values, **own}, config.source))
    return rope.rope_table(parameters, size)

"""The parts that families share. Names such as `model.layers.0.mlp` are the checkpoint's."""

from __future__ import annotations

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.ops import Activation, Add, Embed, Glu, Graph, Linear, Node, Norm, Weight
from stoker.graph.roles import own_head
from stoker.models.layers import rope

Block = Callable[[Node, str, int], Node]  # of its input, its layer's name and its layer's number

ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], Activation("silu")),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], Activation("gelu_tanh")),
    "gelu": Activation("gelu"),
    "relu": Activation("relu"),
}
HARMLESS = ("*lm_head.weight", "*.rotary_emb.*")  # a head that is unused, and RoPE tables
# Building a graph loops over these, so a damaged config could hang a start.
MAX_LAYERS, MAX_EXPERTS, MAX_HEAD_SIZE = 512, 1024, 4096


def layers(config: Config, key: str = "num_hidden_layers") -> range:
    return range(config.count(key, maximum=MAX_LAYERS))


def activation(config: Config, key: str = "hidden_act", default: str = "silu") -> Activation:
    name = config.text(key, default)
    if name not in ACTIVATIONS:
        raise config.invalid(key, f"one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def linear(x: Node, name: str, width: int, *, bias: bool = False, transposed: bool = False) -> Node:
    weight = Weight(f"{name}.weight", (width, x.width), transposed=transposed)
    return Linear(x, weight, Weight(f"{name}.bias", (width,)) if bias else None)


def norm(x: Node, name: str, config: Config, offset: float = 0.0) -> Node:
    return Norm(x, Weight(f"{name}.weight", (x.width,), offset=offset), norm_eps(config))


def norm_eps(config: Config) -> float:
    return config.number("rms_norm_eps", 1e-6)


def glu(x: Node, name: str, width: int, activation: Activation, *, bias: bool = False) -> Node:
    gate = linear(x, f"{name}.gate_proj", width, bias=bias)
    up = linear(x, f"{name}.up_proj", width, bias=bias)
    return linear(Glu(gate, up, activation), f"{name}.down_proj", x.width, bias=bias)


def gated_mlp(config: Config, *, bias: bool = False) -> Block:
    def block(x: Node, name: str, layer: int) -> Node:
        width = config.count("intermediate_size")
        return glu(x, f"{name}.mlp", width, activation(config), bias=bias)

    return block


def token_table(config: Config) -> Weight:
    shape = (config.count("vocab_size"), config.count("hidden_size"))
    return Weight("model.embed_tokens.weight", shape)


def head(x: Node, table: Weight, config: Config) -> Node:
    return Linear(x, table if config.flag("tie_word_embeddings") else own_head(table))


def decoder(config: Config, attention: Block, mlp: Block) -> Graph:
    """Llama's layout: each block reads a norm of the residual stream and adds to it."""
    table = token_table(config)
    x: Node = Embed(table)
    for layer in layers(config):
        name = f"model.layers.{layer}"
        x = Add(x, attention(norm(x, f"{name}.input_layernorm", config), name, layer))
        x = Add(x, mlp(norm(x, f"{name}.post_attention_layernorm", config), name, layer))
    return Graph(
        {LOGITS: head(norm(x, "model.norm", config), table, config)},
        max_context=rope.max_context(config, rope.rope_parameters(config)),
        harmless=HARMLESS,
    )

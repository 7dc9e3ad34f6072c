"""The parts that families share. Names such as `model.layers.0.mlp` are the checkpoint's."""

from __future__ import annotations

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Activation,
    Add,
    Attention,
    Embed,
    Glu,
    Graph,
    Linear,
    Node,
    Norm,
    Weight,
)
from stoker.models import rope

Block = Callable[[Node, str, int], Node]  # of its input, its name and its layer's number

ACTIVATIONS: dict[str, Activation] = {"silu": Activation("silu"), "swish": Activation("silu")}


def linear(x: Node, name: str, width: int, *, bias: bool = False) -> Node:
    weight = Weight(f"{name}.weight", (width, x.width))
    return Linear(x, weight, Weight(f"{name}.bias", (width,)) if bias else None)


def norm(x: Node, name: str, config: Config) -> Node:
    return Norm(x, Weight(f"{name}.weight", (x.width,)), norm_eps(config))


def norm_eps(config: Config) -> float:
    return config.number("rms_norm_eps", 1e-6)


def self_attention(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    head_norms: bool = False,
    windows: list[int | None] | None = None,
) -> Block:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if size % 2:
        raise config.invalid("head_dim", "even")
    rotation = rope.rotation(rope.rope_parameters(config), size)

    def block(x: Node, name: str, layer: int) -> Node:
        attended = Attention(
            linear(x, f"{name}.q_proj", heads * size, bias=qkv_bias),
            linear(x, f"{name}.k_proj", kv_heads * size, bias=qkv_bias),
            linear(x, f"{name}.v_proj", kv_heads * size, bias=qkv_bias),
            rotation,
            head_size=size,
            scale=size**-0.5,
            window=windows[layer] if windows else None,
            query_norm=Weight(f"{name}.q_norm.weight", (size,)) if head_norms else None,
            key_norm=Weight(f"{name}.k_norm.weight", (size,)) if head_norms else None,
            eps=norm_eps(config),
        )
        return linear(attended, f"{name}.o_proj", x.width, bias=output_bias)

    return block


def sliding_windows(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window: by `layer_types` if the config has them, else by the family's rule."""
    layers = range(config.count("num_hidden_layers"))
    if not config.has("sliding_window"):
        return [None for _ in layers]
    kinds = ["full_attention", "sliding_attention"]
    types = config.values.get("layer_types") or [kinds[slides(layer)] for layer in layers]
    if (
        not isinstance(types, list)
        or len(types) < len(layers)
        or any(t not in kinds for t in types)
    ):
        raise config.invalid("layer_types", f"{' or '.join(kinds)} for each layer")
    return [config.count("sliding_window") if types[i] == kinds[1] else None for i in layers]


def gated_mlp(config: Config, *, bias: bool = False) -> Block:
    width = config.count("intermediate_size")
    activation = ACTIVATIONS.get(config.text("hidden_act", "silu"))
    if activation is None:
        raise config.invalid("hidden_act", f"one of {', '.join(ACTIVATIONS)}")

    def block(x: Node, name: str, layer: int) -> Node:
        gate = linear(x, f"{name}.gate_proj", width, bias=bias)
        up = linear(x, f"{name}.up_proj", width, bias=bias)
        return linear(Glu(gate, up, activation), f"{name}.down_proj", x.width, bias=bias)

    return block


def decoder(config: Config, attention: Block, mlp: Block) -> Graph:
    """Llama's layout: each block reads a norm of the residual stream and adds to it."""
    shape = (config.count("vocab_size"), config.count("hidden_size"))
    table = Weight("model.embed_tokens.weight", shape)
    x: Node = Embed(table)
    for layer in range(config.count("num_hidden_layers")):
        name = f"model.layers.{layer}"
        normed = norm(x, f"{name}.input_layernorm", config)
        x = Add(x, attention(normed, f"{name}.self_attn", layer))
        normed = norm(x, f"{name}.post_attention_layernorm", config)
        x = Add(x, mlp(normed, f"{name}.mlp", layer))
    head = table if config.flag("tie_word_embeddings") else Weight("lm_head.weight", shape)
    return Graph(
        logits=Linear(norm(x, "model.norm", config), head),
        max_context=rope.max_context(config, rope.rope_parameters(config)),
        harmless=("lm_head.weight", "*.rotary_emb.*"),
    )

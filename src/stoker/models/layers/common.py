"""The parts that families share. Names such as `model.layers.0.mlp` are the checkpoint's."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.ops import (
    Activation,
    Add,
    Embed,
    Fused,
    Glu,
    Graph,
    Linear,
    Node,
    Norm,
    Scale,
    SoftCap,
    Weight,
)
from stoker.graph.roles import own_head
from stoker.models.layers import rope

Block = Callable[[Node, str, int], Node]  # of its input, its layer's name and its layer's number
Normaliser = Callable[[Node, str], Node]  # of its input and its module's name
LayerRule = Callable[[int], str]  # a layer's type by its number

FULL, SLIDING, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
OLDER_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}

SILU, SIGMOID = Activation("silu"), Activation("sigmoid")
ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], SILU),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], Activation("gelu_tanh")),
    "gelu": Activation("gelu"),
    "relu": Activation("relu"),
    "relu2": Activation("relu2"),
}
GLU_PARTS = ("gate_proj", "up_proj", "down_proj")
HARMLESS = ("*lm_head.weight", "*.rotary_emb.*")  # a head that is unused, and RoPE tables
# Building a graph loops over these, so a damaged config could hang a start.
MAX_LAYERS, MAX_EXPERTS, MAX_HEAD_SIZE = 512, 1024, 4096


def layers(config: Config, key: str = "num_hidden_layers") -> range:
    return range(config.count(key, maximum=MAX_LAYERS))


def spelling(config: Config, *keys: str) -> str:
    """The first of these names for one setting that the config has, or else the last."""
    return next(filter(config.has, keys), keys[-1])


def require(config: Config, **only: object) -> None:
    """Refuses any other value of these keys, on which transformers and vLLM would disagree."""
    for key, value in only.items():
        if config.has(key) and config.values[key] != value:
            raise config.invalid(key, f"{json.dumps(value)} in this family")


def layer_flags(config: Config, key: str, default: Callable[[int], object]) -> list[bool]:
    """For each layer, whether the config's list has other than 0, or else the family's rule."""
    flags = config.values.get(key) or [bool(default(layer)) for layer in layers(config)]
    if (
        not isinstance(flags, list)
        or len(flags) < len(layers(config))
        or not all(isinstance(each, int | float) for each in flags)
    ):
        raise config.invalid(key, f"a number for each of the {len(layers(config))} layers")
    return [bool(flags[layer]) for layer in layers(config)]


def layer_numbers(config: Config, key: str, default: Collection[int] = ()) -> Collection[int]:
    if (numbers := config.values.get(key)) is None:
        return default
    if not isinstance(numbers, list) or any(type(layer) is not int for layer in numbers):
        raise config.invalid(key, "a list of layer numbers")
    return set(numbers)


def layer_types(config: Config, key: str, known: Sequence[str]) -> list[str]:
    listed = config.values.get(key)
    if isinstance(listed, list) and 0 < len(listed) <= MAX_LAYERS:
        types = [OLDER_LAYER_TYPES.get(each, each) for each in map(str, listed)]
        if all(each in known for each in types):
            return types
    raise config.invalid(key, f"{' or '.join(known)} for each of at most {MAX_LAYERS} layers")


def by_layer_type(
    config: Config,
    blocks: Mapping[str, Block],
    default: LayerRule | None,
    key: str = "layer_types",
) -> Block:
    """In each layer, the block of its type: as the config lists it, else by the family's rule."""
    if default and not config.has(key):
        types = [default(layer) for layer in layers(config)]
    elif len(types := layer_types(config, key, tuple(blocks))) < len(layers(config)):
        raise config.invalid(key, f"a type for each of the {len(layers(config))} layers")
    return lambda x, name, layer: blocks[types[layer]](x, name, layer)


def activation(config: Config, key: str = "hidden_act", default: str = "silu") -> Activation:
    name = config.text(key, default)
    if name not in ACTIVATIONS:
        raise config.invalid(key, f"one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def clamped_silu(config: Config) -> Activation:
    require(config, hidden_act="silu")
    return Activation("clamped_silu", limit=config.number("swiglu_limit", 10))


def either(names: tuple[str, ...], shape: tuple[int, ...], **options: Any) -> Weight:
    """A weight that checkpoints have under any of these names."""
    others = either(names[1:], shape, **options) if names[1:] else None
    return Weight(names[0], shape, alternative=others, **options)


def linear(
    x: Node,
    name: str,
    width: int,
    *,
    bias: bool = False,
    transposed: bool = False,
    within: Fused | None = None,
    adjacent_pairs: int = 0,
) -> Node:
    rows = partial(Weight, within=within, adjacent_pairs=adjacent_pairs)
    weight = rows(f"{name}.weight", (width, x.width), transposed=transposed)
    return Linear(x, weight, rows(f"{name}.bias", (width,)) if bias else None)


def side_by_side(*sizes: int) -> list[Fused | None]:
    """The places of parts that follow each other in one tensor."""
    if len(sizes) == 1:
        return [None]
    ends = accumulate(sizes)
    return [Fused(end - size, size, sum(sizes)) for size, end in zip(sizes, ends, strict=True)]


def split_linear(
    x: Node, name: str, widths: Sequence[int], *, runs: int = 1, bias: bool = False
) -> list[Node]:
    """The parts of one stored linear layer, each as a layer of its own, which ranks can split.

    The parts take turns `runs` times, as when the tensor is laid out head by head.
    """
    places = side_by_side(*(width // runs for width in widths))
    return [
        linear(x, name, width, bias=bias, within=within)
        for width, within in zip(widths, places, strict=True)
    ]


def norm(x: Node, name: str, config: Config, offset: float = 0.0) -> Node:
    return Norm(x, Weight(f"{name}.weight", (x.width,), offset=offset), norm_eps(config))


def layer_norm(x: Node, name: str, eps: float, *, bias: bool = True) -> Node:
    weight, added = (Weight(f"{name}.{part}", (x.width,)) for part in ("weight", "bias"))
    return Norm(x, weight, eps, added if bias else None, centered=True)


def times(x: Node, factor: float) -> Node:
    return x if factor == 1 else Scale(x, factor)


def norm_eps(config: Config) -> float:
    return config.number("rms_norm_eps", 1e-6)


def glu(
    x: Node,
    name: str,
    width: int,
    activation: Activation,
    parts: Sequence[str] = GLU_PARTS,
    *,
    bias: bool = False,
) -> Node:
    gate, up = (linear(x, f"{name}.{part}", width, bias=bias) for part in parts[:2])
    return linear(Glu(gate, up, activation), f"{name}.{parts[2]}", x.width, bias=bias)


def gated_mlp(config: Config, *, bias: bool = False, function: Activation | None = None) -> Block:
    def block(x: Node, name: str, layer: int) -> Node:
        width = config.count("intermediate_size")
        return glu(x, f"{name}.mlp", width, function or activation(config), bias=bias)

    return block


def token_table(config: Config) -> Weight:
    shape = (config.count("vocab_size"), config.count("hidden_size"))
    return Weight("model.embed_tokens.weight", shape)


def head(x: Node, table: Weight, config: Config) -> Node:
    return Linear(x, table if config.flag("tie_word_embeddings") else own_head(table))


def decoder_layer(config: Config, attention: Block, mlp: Block, norm_offset: float = 0.0) -> Block:
    """Llama's layer: each block reads a norm of the residual stream and adds to it."""

    def block(x: Node, name: str, layer: int) -> Node:
        for part, branch in (("input_layernorm", attention), ("post_attention_layernorm", mlp)):
            x = Add(x, branch(norm(x, f"{name}.{part}", config, norm_offset), name, layer))
        return x

    return block


def post_norm_layer(config: Config, attention: Block, mlp: Block) -> Block:
    """OLMo 2's layer: each block reads the residual stream as it is, and its result is normed."""

    def block(x: Node, name: str, layer: int) -> Node:
        for part, branch in (("attention", attention), ("feedforward", mlp)):
            x = Add(x, norm(branch(x, name, layer), f"{name}.post_{part}_layernorm", config))
        return x

    return block


def sandwich_layer(attention: Block, mlp: Block, before: Normaliser, after: Normaliser) -> Block:
    """Gemma's layer: a norm before each block, and one after it."""

    def block(x: Node, name: str, layer: int) -> Node:
        attended = attention(before(x, f"{name}.input_layernorm"), name, layer)
        x = Add(x, after(attended, f"{name}.post_attention_layernorm"))
        mixed = mlp(before(x, f"{name}.pre_feedforward_layernorm"), name, layer)
        return Add(x, after(mixed, f"{name}.post_feedforward_layernorm"))

    return block


def stack(x: Node, block: Block, config: Config) -> Node:
    """`x` after all the layers."""
    for layer in layers(config):
        x = block(x, f"model.layers.{layer}", layer)
    return x


def language_model(
    config: Config,
    layer: Block,
    final_norm: Normaliser | None = None,
    *,
    embed: Callable[[Weight], Node] = Embed,
    rope_parameters: Config | None = None,
) -> Graph:
    """Embeddings, this layer many times, a norm and the head, under Llama's names."""
    table, final_norm = token_table(config), final_norm or partial(norm, config=config)
    x = final_norm(stack(embed(table), layer, config), "model.norm")
    rope_parameters = rope_parameters or rope.rope_parameters(config)
    return Graph(
        {LOGITS: head(x, table, config)},
        max_context=rope.max_context(config, rope_parameters),
        harmless=HARMLESS,
        notices=rope.notices(rope_parameters),
    )


def decoder(config: Config, attention: Block, mlp: Block, norm_offset: float = 0.0) -> Graph:
    """Llama's layout, with these blocks."""
    layer = decoder_layer(config, attention, mlp, norm_offset)
    return language_model(config, layer, partial(norm, config=config, offset=norm_offset))


def with_logits(graph: Graph, *, scale: float = 1.0, cap: float | None = None) -> Graph:
    """The graph with its logits scaled, and then softly capped."""
    logits = times(graph.outputs[LOGITS], scale)
    return replace(graph, outputs={LOGITS: SoftCap(logits, cap) if cap else logits})


def with_harmless(graph: Graph, *patterns: str) -> Graph:
    return replace(graph, harmless=(*graph.harmless, *patterns))

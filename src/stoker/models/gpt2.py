"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored as [in, out]."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.ops import (
    POSITIONS,
    Activate,
    Add,
    Attention,
    Embed,
    Graph,
    Node,
    Norm,
    Slice,
    Weight,
)
from stoker.models.layers.attention import cache_scales
from stoker.models.layers.common import HARMLESS, activation, head, layers, linear

conv1d = partial(linear, bias=True, transposed=True)

COMMON_NAMES = {  # other families' names for its sizes, which win over its own
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def build(config: Config) -> Graph:
    config = config.with_defaults(tie_word_embeddings=True)
    keys = {own: common if config.has(common) else own for common, own in COMMON_NAMES.items()}
    width, heads = config.count(keys["n_embd"]), config.count(keys["n_head"])
    if width % heads:
        raise config.invalid(keys["n_head"], f"a divisor of {keys['n_embd']}, {width}")
    if config.flag("add_cross_attention"):
        raise config.invalid("add_cross_attention", "false, since encoders are not supported")
    size, context = width // heads, config.count(keys["n_positions"], 1024)

    def norm(x: Node, name: str) -> Node:
        weight, bias = Weight(f"{name}.weight", (width,)), Weight(f"{name}.bias", (width,))
        return Norm(x, weight, config.number("layer_norm_epsilon", 1e-5), bias, centered=True)

    def attention(x: Node, name: str, layer: int) -> Node:
        scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        fused = conv1d(x, f"{name}.c_attn", 3 * width)
        queries, keys, values = (Slice(fused, i * width, (i + 1) * width) for i in range(3))
        attended = Attention(queries, keys, values, None, size, scale, **cache_scales(name))
        return conv1d(attended, f"{name}.c_proj", width)

    def mlp(x: Node, name: str) -> Node:
        inner = conv1d(x, f"{name}.c_fc", config.count("n_inner", 4 * width))
        activated = Activate(inner, activation(config, "activation_function", "gelu_new"))
        return conv1d(activated, f"{name}.c_proj", width)

    table = Weight("model.wte.weight", (config.count("vocab_size"), width))
    positions = Weight("model.wpe.weight", (context, width))
    x: Node = Add(Embed(table), Embed(positions, POSITIONS))
    for layer in layers(config, keys["n_layer"]):
        name = f"model.h.{layer}"
        x = Add(x, attention(norm(x, f"{name}.ln_1"), f"{name}.attn", layer))
        x = Add(x, mlp(norm(x, f"{name}.ln_2"), f"{name}.mlp"))
    return Graph(
        {LOGITS: head(norm(x, "model.ln_f"), table, config)},
        max_context=context,
        harmless=(*HARMLESS, "*.attn.bias", "*.attn.masked_bias"),  # stored causal masks
        prefixes=("", "transformer."),
    )

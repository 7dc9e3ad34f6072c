"""Gemma 3: a norm before and after each block, and five window layers to each full one."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import Add, Graph, Node, Weight
from stoker.models import blocks, gemma, rope, text_config
from stoker.models.attention import attend, attention_heads
from stoker.models.multimodal import text_only

DEFAULTS = {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**gemma.DEFAULTS, **DEFAULTS)
    if config.has("attn_logit_softcapping"):
        raise config.invalid("attn_logit_softcapping", "null, since capped scores are unsupported")
    norm = partial(blocks.norm, config=config, offset=1.0)  # every norm multiplies by 1 + weight
    heads, bias = attention_heads(config), config.flag("attention_bias")
    rotations = {
        sliding: rope.rotation(gemma.rope_parameters(config, sliding=sliding), heads.size)
        for sliding in (False, True)
    }

    def attention(x: Node, name: str, window: int | None) -> Node:
        attended = attend(
            x,
            name,
            heads,
            rotations[window is not None],
            bias=bias,
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            window=window,
            query_norm=Weight(f"{name}.q_norm.weight", (heads.size,), offset=1.0),
            key_norm=Weight(f"{name}.k_norm.weight", (heads.size,), offset=1.0),
            eps=blocks.norm_eps(config),
        )
        return blocks.linear(attended, f"{name}.o_proj", x.width, bias=bias)

    table = blocks.token_table(config)
    x = gemma.embed(table, config.count("hidden_size"), config)
    for layer, window in enumerate(gemma.windows(config)):
        name = f"model.layers.{layer}"
        attended = attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", window)
        x = Add(x, norm(attended, f"{name}.post_attention_layernorm"))
        normed = norm(x, f"{name}.pre_feedforward_layernorm")
        width = config.count("intermediate_size")
        mixed = blocks.glu(normed, f"{name}.mlp", width, gemma.activation(config))
        x = Add(x, norm(mixed, f"{name}.post_feedforward_layernorm"))
    graph = gemma.finish(norm(x, "model.norm"), table, config)
    return text_only(graph, whole, "language_model.model.")

"""Gemma 3: a norm before and after each block, and five window layers to each full one."""

import math
from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import Add, Graph, Linear, Node, Norm, Pool, Weight
from stoker.models import text_config
from stoker.models.layers import common, gemma, rope, siglip
from stoker.models.layers.attention import attend, attention_heads
from stoker.models.multimodal import Tower, text_only, tower_graph

DEFAULTS = {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**gemma.DEFAULTS, **DEFAULTS)
    if config.has("attn_logit_softcapping"):
        raise config.invalid("attn_logit_softcapping", "null, since capped scores are unsupported")
    norm = partial(common.norm, config=config, offset=1.0)  # every norm multiplies by 1 + weight
    heads, bias = attention_heads(config), config.flag("attention_bias")
    rope_tables = {
        sliding: rope.rope_table(gemma.rope_parameters(config, sliding=sliding), heads.size)
        for sliding in (False, True)
    }

    def attention(x: Node, name: str, window: int | None) -> Node:
        attended = attend(
            x,
            name,
            heads,
            rope_tables[window is not None],
            bias=bias,
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            window=window,
            query_norm=Weight(f"{name}.q_norm.weight", (heads.size,), offset=1.0),
            key_norm=Weight(f"{name}.k_norm.weight", (heads.size,), offset=1.0),
            eps=common.norm_eps(config),
        )
        return common.linear(attended, f"{name}.o_proj", x.width, bias=bias)

    table = common.token_table(config)
    x = gemma.embed(table, config.count("hidden_size"), config)
    for layer, window in enumerate(gemma.windows(config)):
        name = f"model.layers.{layer}"
        attended = attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", window)
        x = Add(x, norm(attended, f"{name}.post_attention_layernorm"))
        normed = norm(x, f"{name}.pre_feedforward_layernorm")
        width = config.count("intermediate_size")
        mixed = common.glu(normed, f"{name}.mlp", width, gemma.activation(config))
        x = Add(x, norm(mixed, f"{name}.post_feedforward_layernorm"))
    graph = gemma.finish(norm(x, "model.norm"), table, config)
    return text_only(graph, whole, "language_model.model.")


def build_tower(whole: Config) -> Tower:
    """SigLIP, averaged over each cell."""
    config = whole.section("vision_config").with_defaults(**siglip.DEFAULTS)
    if config.text("model_type", siglip.MODEL_TYPE) != siglip.MODEL_TYPE:
        raise config.invalid("model_type", siglip.MODEL_TYPE)
    across, tokens = siglip.patches_per_side(config), whole.count("mm_tokens_per_image", 256)
    cell = math.isqrt(across**2 // tokens)
    if cell**2 * tokens != across**2:
        raise whole.invalid("mm_tokens_per_image", f"the square of a divisor of {across}")
    roots = ("model.vision_tower.vision_model", "model.vision_tower")
    x: Node = Pool(siglip.encode(config, roots), "mean")
    name = "model.multi_modal_projector"
    scale = Weight(f"{name}.mm_soft_emb_norm.weight", (x.width,), offset=1.0)
    shape = (text_config(whole).with_defaults(**gemma.DEFAULTS).count("hidden_size"), x.width)
    projection = Weight(f"{name}.mm_input_projection_weight", shape, transposed=True)
    x = Linear(Norm(x, scale, config.number("layer_norm_eps")), projection)
    return Tower(
        "gemma3",
        tower_graph(x, across**2),
        config.count("patch_size"),
        cell,
        stride=across,
        side=config.count("image_size"),
        colours_first=True,
        bidirectional=lambda layer: True,
    )

"""Muse Glimmer: Gemma's norms, a gate on attention, and RoPE only within windows."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import Embed, Glu, Graph, Node, Norm, Weight
from stoker.models import text_config
from stoker.models.layers import attention, common, rope
from stoker.models.layers.common import SIGMOID, Block, linear
from stoker.models.multimodal import text_only

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}
# Keys of its first converter, which vLLM follows and transformers does not.
ALWAYS = dict.fromkeys(["use_qk_norm", "use_attn_output_gate", "normalize_tok_embeddings"], True)


def build(whole: Config) -> Graph:
    if whole.text("model_type") == "muse_glimmer" and not whole.has("text_config"):
        raise whole.invalid("text_config", "an object, as transformers' own converter writes it")
    config = text_config(whole).with_defaults(**DEFAULTS)
    common.require(config, **ALWAYS, scale_query_by=None)
    activation = common.activation(config, "hidden_activation")

    def mlp(x: Node, name: str, layer: int) -> Node:
        return common.glu(x, f"{name}.mlp", config.count("intermediate_size"), activation)

    def norm_after(x: Node, name: str) -> Node:
        weight = Weight(f"{name}.weight", (x.width,), offset=1.0)
        return Norm(x, weight, config.number("post_norm_eps", 1e-8))

    norm_before = partial(common.norm, config=config, offset=1.0)
    graph = common.language_model(
        config,
        common.sandwich_layer(_attention(config), mlp, norm_before, norm_after),
        embed=lambda table: Norm(Embed(table), None, common.norm_eps(config)),
    )
    scale = config.number("output_multiplier", 26**-0.5)
    graph = common.with_logits(graph, scale=scale, cap=config.number("final_logit_softcapping", 20))
    return text_only(graph, whole, "model.language_model.")


def _attention(config: Config) -> Block:
    def is_local(layer: int) -> bool:
        return (len(common.layers(config)) - 1 - layer) % 4 != 0

    heads, bias = attention.attention_heads(config), config.flag("attention_bias")
    windows = attention.sliding_windows(config, is_local)
    ropes = attention.rope_tables(config, common.layer_flags(config, "layer_rope_theta", is_local))
    theta = rope.rope_parameters(config).number("rope_theta")
    if not {*(config.values.get("layer_rope_theta") or ())} <= {0, theta}:
        raise config.invalid("layer_rope_theta", f"0 or {theta:g} for each layer")

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        gate = linear(x, f"{name}.gate_proj", heads.num_query * heads.size)
        attended = attention.attend(
            x,
            name,
            heads,
            ropes[layer],
            bias=bias,
            scale=config.number("qk_scale_factor", 3.87) * heads.size**-0.5,
            window=windows[layer],
            **attention.weightless_head_norms(name, heads, config),
        )
        return linear(Glu(gate, attended, SIGMOID), f"{name}.o_proj", x.width, bias=bias)

    return block

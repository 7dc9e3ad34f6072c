"""LFM3: LFM2 with windows too, a gate for each attention head, and a norm after each block."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Activate, Graph, Linear, Multiply, Node, Weight
from stoker.models import lfm2
from stoker.models.layers import common, rope
from stoker.models.layers.attention import attend, attention_heads, rope_by_layer_type
from stoker.models.layers.common import CONV, FULL, SIGMOID, SLIDING, Block, either, linear
from stoker.models.layers.recurrent import short_convolution

DEFAULTS = {"num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256}
ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def build(config: Config) -> Graph:
    own = {"norm_eps": config.number(common.spelling(config, "rms_norm_eps", "norm_eps"), 1e-5)}
    rope_parameters = config.section("rope_parameters").values or ROPE
    values = {**DEFAULTS, **config.values, **own, "rope_parameters": rope_parameters}
    config = lfm2.settings(Config(values, config.source))
    blocks = {
        CONV: short_convolution(config),
        SLIDING: _attention(config, sliding=True),
        FULL: _attention(config, sliding=False),
    }
    mixer = common.by_layer_type(config, blocks, _default_type)
    mlp = lfm2.mlp(config.count("intermediate_size"))
    norms_after = config.flag("use_sandwich_norm", True)
    return lfm2.decoder(config, mixer, mlp, _rope(config, sliding=False), norms_after=norms_after)


def _default_type(layer: int) -> str:
    return (SLIDING, CONV, FULL, CONV)[layer % 4] if layer else CONV


def _rope(config: Config, *, sliding: bool) -> Config:
    return rope_by_layer_type(config, sliding=sliding, window_theta=config.number("rope_theta"))


def _attention(config: Config, *, sliding: bool) -> Block:
    heads, bias = attention_heads(config), config.flag("attention_bias")
    cos_sin = rope.rope_table(_rope(config, sliding=sliding), heads.size)

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        names = (f"{name}.gate_proj.weight", f"{name}.g_proj.weight")
        gates = Linear(x, either(names, (heads.num_query, x.width)))
        attended: Node = attend(
            x,
            name,
            heads,
            cos_sin,
            bias=bias,
            scale=heads.size**-0.5,
            window=config.count("sliding_window") if sliding else None,
            query_norm=Weight(f"{name}.q_norm.weight", (heads.size,)),
            key_norm=Weight(f"{name}.k_norm.weight", (heads.size,)),
            eps=common.norm_eps(config),
        )
        if config.flag("use_attention_gate", True):
            attended = Multiply(attended, Activate(gates, SIGMOID))
        return linear(attended, f"{name}.o_proj", x.width, bias=bias)

    return block

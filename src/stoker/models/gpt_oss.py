"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamp."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Activation, Graph, Node, Route
from stoker.models.layers.attention import self_attention, sliding_windows
from stoker.models.layers.common import decoder, linear
from stoker.models.layers.experts import experts, routing, separate, stacked

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    if not config.has("rope_parameters") and not config.section("rope_scaling").values:
        config = Config({**config.values, "rope_parameters": YARN}, config.source)
    if config.text("hidden_act", "silu") not in ("silu", "swigluoai"):
        raise config.invalid("hidden_act", "silu, which for this family means its clamped SwiGLU")
    clamped = Activation(
        "clamped", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
    )
    num_experts, k = routing(config)
    width = config.count("intermediate_size")

    def mixture(x: Node, name: str, layer: int) -> Node:
        route = Route(linear(x, f"{name}.mlp.router", num_experts, bias=True), k, renormalise=True)
        layouts = [
            stacked(f"{name}.mlp.experts", width, interleaved=True, transposed=True),
            separate(f"{name}.mlp.experts"),  # this and the next come from llm-compressor
            separate(f"{name}.mlp.experts.experts"),
        ]
        return experts(x, route, width, clamped, layouts, bias=True)

    bias = config.flag("attention_bias", True)
    windows = sliding_windows(config, lambda layer: layer % 2 == 0)
    attention = self_attention(config, qkv_bias=bias, output_bias=bias, sinks=True, windows=windows)
    return decoder(config, attention, mixture)

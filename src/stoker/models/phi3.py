"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and perhaps partial RoPE or LongRoPE."""

from stoker.checkpoint.config import Config, merged
from stoker.graph.ops import Glu, Graph, Node
from stoker.models.layers.attention import Heads, same_windows, self_attention
from stoker.models.layers.common import activation, decoder, linear, split_linear
from stoker.models.layers.rope import TRAINED_CONTEXT

DEFAULTS = {"max_position_embeddings": 4096, TRAINED_CONTEXT: 4096, "rms_norm_eps": 1e-5}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    for key in ("rope_scaling", "rope_parameters"):
        scaling = config.section(key)
        if scaling.text("rope_type", scaling.text("type", "")) in ("su", "yarn"):  # its first names
            config = Config(merged(config.values, {key: {"rope_type": "longrope"}}), config.source)

    def mlp(x: Node, name: str, layer: int) -> Node:
        widths = [config.count("intermediate_size")] * 2
        gate, up = split_linear(x, f"{name}.mlp.gate_up_proj", widths)
        return linear(Glu(gate, up, activation(config)), f"{name}.mlp.down_proj", x.width)

    windows = same_windows(config)
    attention = self_attention(config, projections=_projections, windows=windows, partial_rope=True)
    return decoder(config, attention, mlp)


def _projections(x: Node, name: str, heads: Heads) -> list[Node]:
    counts = heads.num_query, heads.num_kv, heads.num_kv
    return split_linear(x, f"{name}.qkv_proj", [count * heads.size for count in counts])

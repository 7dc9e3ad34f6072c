"""StarCoder2: Llama's attention, with LayerNorm, biases and an MLP that has no gate."""

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import Activate, Add, Graph, Node
from stoker.models.layers import common
from stoker.models.layers.attention import same_windows, self_attention
from stoker.models.layers.common import linear

DEFAULTS = {"max_position_embeddings": 4096, "num_key_value_heads": 2, "tie_word_embeddings": True}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    bias, width = config.flag("use_bias", True), config.count("intermediate_size")
    norm = partial(common.layer_norm, eps=config.number("norm_epsilon", 1e-5))
    activation = common.activation(config, default="gelu_pytorch_tanh")
    attention = self_attention(
        config, qkv_bias=bias, output_bias=bias, windows=same_windows(config)
    )

    def block(x: Node, name: str, layer: int) -> Node:
        x = Add(x, attention(norm(x, f"{name}.input_layernorm"), name, layer))
        normed = norm(x, f"{name}.post_attention_layernorm")
        inner = Activate(linear(normed, f"{name}.mlp.c_fc", width, bias=bias), activation)
        return Add(x, linear(inner, f"{name}.mlp.c_proj", x.width, bias=bias))

    return common.language_model(config, block, norm)

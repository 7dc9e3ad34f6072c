"""Llama-Nemotron Super and Ultra: Llama whose layers differ in width, and may lack a block."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Add, Graph, Node
from stoker.models.layers import common
from stoker.models.layers.attention import self_attention
from stoker.models.layers.common import Block

WIDTH_MULTIPLE = 256
# What its search could also have chosen. vLLM runs none of them.
UNUSED = dict.fromkeys(["window_length", "num_sink_tokens", "sparsify"])


def build(config: Config) -> Graph:
    listed = config.values.get("block_configs")
    if not isinstance(listed, list) or len(listed) < len(common.layers(config)):
        raise config.invalid("block_configs", "an object for each layer")
    common.require(config, position_embedding_type="rope")

    def block(x: Node, name: str, layer: int) -> Node:
        blocks = Config({"block_configs": listed[layer]}).section("block_configs")
        for key, (part, make) in BLOCKS.items():
            if not (own := blocks.section(key)).flag("no_op"):
                common.require(own, **UNUSED, replace_with_linear=False)
                x = Add(x, make(config, own)(common.norm(x, f"{name}.{part}", config), name, layer))
        return x

    graph = common.language_model(config, block)
    if not graph.mixers:
        raise config.invalid("block_configs", "layers of which at least one has attention")
    return graph


def _attention(config: Config, own: Config) -> Block:
    heads, bias = config.count("num_attention_heads"), config.flag("attention_bias")
    kv_heads, rest = divmod(heads, own.count("n_heads_in_group"))
    if rest:
        raise own.invalid("n_heads_in_group", f"a divisor of the {heads} attention heads")
    return self_attention(
        _with(config, num_key_value_heads=kv_heads), qkv_bias=bias, output_bias=bias
    )


def _mlp(config: Config, own: Config) -> Block:
    least = int(2 * own.number("ffn_mult") * config.count("hidden_size") / 3)
    width = least + -least % WIDTH_MULTIPLE
    common.require(own, hidden_act=config.text("hidden_act", "silu"))
    return common.gated_mlp(_with(config, intermediate_size=width), bias=config.flag("mlp_bias"))


def _with(config: Config, **values: int) -> Config:
    return Config({**config.values, **values}, config.source)


BLOCKS = {"attention": ("input_layernorm", _attention), "ffn": ("post_attention_layernorm", _mlp)}

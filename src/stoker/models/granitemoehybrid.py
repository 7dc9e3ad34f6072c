"""Granite 4: Mamba-2 or attention, an MLP with or without experts, and four fixed factors."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Add, Glu, Graph, Linear, Node, Route
from stoker.models import granite
from stoker.models.layers import common, recurrent, rope
from stoker.models.layers.common import FULL, LINEAR, MAX_HEAD_SIZE, Block, linear
from stoker.models.layers.experts import experts, routing, separate, stacked

DEFAULTS = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    positions = config.text("position_embedding_type", "nope")
    if positions not in ("rope", "nope"):
        raise config.invalid("position_embedding_type", "rope or nope")
    turns = positions == "rope"
    blocks = {LINEAR: _mamba(config), FULL: granite.attention(config, turns=turns)}
    key = common.spelling(config, "layers_block_type", "layer_types")
    mixer = common.by_layer_type(config, blocks, lambda layer: LINEAR, key)
    return granite.decoder(config, mixer, _mlp(config), None if turns else rope.PLAIN)


def _mamba(config: Config) -> Block:
    def block(x: Node, name: str, layer: int) -> Node:
        heads, width = config.count("mamba_n_heads", 128), config.count("mamba_expand", 2) * x.width
        size, rest = divmod(width, heads)
        if rest or size > MAX_HEAD_SIZE:
            expected = f"a divisor of {width} that leaves heads of at most {MAX_HEAD_SIZE}"
            raise config.invalid("mamba_n_heads", expected)
        if config.values.get("mamba_d_head") not in (None, "auto", size):
            raise config.invalid("mamba_d_head", f"{size}, as the other sizes make it")
        mamba = recurrent.Mamba2(
            num_heads=heads,
            head_size=size,
            num_groups=recurrent.mamba_groups(config, "mamba_n_groups", 1, heads),
            state_size=config.count("mamba_d_state", 256, maximum=MAX_HEAD_SIZE),
            kernel_size=recurrent.kernel_size(config, "mamba_d_conv", 4),
            activation=common.activation(config),
            dt_limits=recurrent.dt_limits(config),
            eps=common.norm_eps(config),
            bias=config.flag("mamba_proj_bias"),
            convolution_bias=config.flag("mamba_conv_bias", True),
        )
        return mamba(x, f"{name}.mamba")

    return block


def _mlp(config: Config) -> Block:
    activation = common.activation(config)

    def shared(x: Node, name: str, layer: int) -> Node:
        widths = [config.count("shared_intermediate_size", 1024)] * 2
        gate, up = common.split_linear(x, f"{name}.shared_mlp.input_linear", widths)
        return linear(Glu(gate, up, activation), f"{name}.shared_mlp.output_linear", x.width)

    def with_experts(x: Node, name: str, layer: int) -> Node:
        num_experts, k = routing(config)
        moe, width = f"{name}.block_sparse_moe", config.count("intermediate_size")
        routers = (f"{moe}.router.layer.weight", f"{moe}.router.weight")
        logits = Linear(x, common.either(routers, (num_experts, x.width)))
        layouts = [
            stacked(moe, width, ("input_linear.weight", "output_linear.weight")),
            stacked(f"{moe}.experts", width),
            separate(f"{moe}.experts"),
        ]
        routed = experts(x, Route(logits, k, renormalise=True), width, activation, layouts)
        return Add(routed, shared(x, name, layer))

    return with_experts if config.count("num_local_experts", minimum=0) else shared

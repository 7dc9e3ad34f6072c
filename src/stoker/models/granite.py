"""Granite 3: Llama with fixed factors on its embeddings, scores, residuals and logits."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Embed, Graph
from stoker.models.layers import common
from stoker.models.layers.attention import self_attention
from stoker.models.layers.common import Block, times


def build(config: Config) -> Graph:
    config = config.with_defaults(max_position_embeddings=2048)
    mlp = common.gated_mlp(config, bias=config.flag("mlp_bias"))
    return decoder(config, attention(config), mlp)


def attention(config: Config, *, turns: bool = True) -> Block:
    bias, scale = config.flag("attention_bias"), config.number("attention_multiplier", 1)
    ropes = None if turns else [None for _ in common.layers(config)]
    return self_attention(config, qkv_bias=bias, output_bias=bias, ropes=ropes, scale=scale)


def decoder(
    config: Config, mixer: Block, mlp: Block, rope_parameters: Config | None = None
) -> Graph:
    def damped(block: Block) -> Block:
        factor = config.number("residual_multiplier", 1)
        return lambda x, name, layer: times(block(x, name, layer), factor)

    graph = common.language_model(
        config,
        common.decoder_layer(config, damped(mixer), damped(mlp)),
        embed=lambda table: times(Embed(table), config.number("embedding_multiplier", 1)),
        rope_parameters=rope_parameters,
    )
    return common.with_logits(graph, scale=1 / config.number("logits_scaling", 1))

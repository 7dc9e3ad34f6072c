"""LFM2 and LFM2.5: most layers have a short convolution in place of attention."""

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.ops import Add, Embed, Graph, Node, Weight
from stoker.models.layers import common, rope
from stoker.models.layers.attention import attend, attention_heads
from stoker.models.layers.common import CONV, FULL, SILU, Block, linear, norm, spelling
from stoker.models.layers.recurrent import short_convolution

DEFAULTS = {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "block_ffn_dim_multiplier": 1,
}
MLP_PARTS = ("w1", "w3", "w2")  # gate, up, down


def build(config: Config) -> Graph:
    config = settings(config)
    attending = common.layer_numbers(config, "full_attn_idxs", common.layers(config))
    mixer = mixers(config, lambda layer: FULL if layer in attending else CONV)
    return decoder(config, mixer, mlp(_mlp_width(config)), rope.rope_parameters(config))


def settings(config: Config) -> Config:
    """With the defaults, and with LFM's own keys under the names that other families use."""
    tied = config.flag(spelling(config, "tie_embedding", "tie_word_embeddings"), True)
    usual = {"rms_norm_eps": config.number("norm_eps", 1e-5), "tie_word_embeddings": tied}
    return Config({**DEFAULTS, **config.values, **usual}, config.source)


def mixers(config: Config, default_type: common.LayerRule | None) -> Block:
    heads = attention_heads(config)
    cos_sin = rope.rope_table(rope.rope_parameters(config), heads.size)

    def attention(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"
        attended = attend(
            x,
            name,
            heads,
            cos_sin,
            scale=heads.size**-0.5,
            query_norm=Weight(f"{name}.q_layernorm.weight", (heads.size,)),
            key_norm=Weight(f"{name}.k_layernorm.weight", (heads.size,)),
            eps=common.norm_eps(config),
        )
        return linear(attended, f"{name}.out_proj", x.width)

    blocks = {CONV: short_convolution(config), FULL: attention}
    return common.by_layer_type(config, blocks, default_type)


def mlp(width: int) -> Block:
    return lambda x, name, layer: common.glu(x, f"{name}.feed_forward", width, SILU, MLP_PARTS)


def decoder(
    config: Config, mixer: Block, mlp: Block, rope_parameters: Config, *, norms_after: bool = False
) -> Graph:
    """Llama's layout under other names. `embedding_norm` is the last norm, not the first."""

    def block(x: Node, name: str, layer: int) -> Node:
        for part, branch in (("operator", mixer), ("ffn", mlp)):
            y = branch(norm(x, f"{name}.{part}_norm", config), name, layer)
            x = Add(x, norm(y, f"{name}.post_{part}_norm", config) if norms_after else y)
        return x

    table, max_context = common.token_table(config), rope.max_context(config, rope_parameters)
    x = norm(common.stack(Embed(table), block, config), "model.embedding_norm", config)
    return Graph({LOGITS: common.head(x, table, config)}, max_context, harmless=common.HARMLESS)


def _mlp_width(config: Config) -> int:
    width = config.count(spelling(config, "block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if config.has("block_ffn_dim_multiplier"):
        width = int(width * config.number("block_ffn_dim_multiplier"))
        width += -width % config.count("block_multiple_of", 256)
    if not width:
        raise config.invalid("block_auto_adjust_ff_dim", "false, since it leaves the MLP no width")
    return width

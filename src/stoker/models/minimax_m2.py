"""MiniMax-M2 to M2.7: Mixtral with a sigmoid router, norms across all heads, and partial RoPE."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import mixtral
from stoker.models.layers import common
from stoker.models.layers.attention import attention_heads, normed_across_heads, self_attention

DEFAULTS = {
    "max_position_embeddings": 196_608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
# Published configs have these keys, which transformers does not read.
AS_PUBLISHED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "sliding_window": None,
}


def build(config: Config) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    common.require(config, **AS_PUBLISHED)
    size = attention_heads(config).size
    config = config.with_defaults(partial_rotary_factor=config.count("rotary_dim", size) / size)
    projections = normed_across_heads(config, bias=False)
    attention = self_attention(config, projections=projections, partial_rope=True)
    graph = common.decoder(config, attention, mixtral.mixture(config, sigmoid=True))
    first = len(common.layers(config))
    drafts = range(config.count("num_mtp_modules", 0, minimum=0, maximum=common.MAX_LAYERS))
    return common.with_harmless(graph, *(f"model.layers.{first + each}.*" for each in drafts))

"""GLM-5 to 5.2: DeepSeek-V3.2's layers, several of which may share one indexer's choice."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import deepseek_v32
from stoker.models.layers.common import Block

DEFAULTS = deepseek_v32.DEFAULTS | {
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}


def build(config: Config) -> Graph:
    return deepseek_v32.decoder(config.with_defaults(**DEFAULTS), layer)


def layer(config: Config) -> Block:
    return deepseek_v32.layer(config, adjacent=True)

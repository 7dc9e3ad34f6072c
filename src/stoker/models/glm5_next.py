"""GLM-5.3-Flash: Kimi's delta attention beside indexed latent attention, on four streams."""

from stoker.checkpoint.config import MAX_NUMBER, Config
from stoker.graph.ops import Compress, Entries, Graph, Linear, Node, SumIndexer, Weight
from stoker.models import kimi_linear, text_config
from stoker.models.layers import common, experts, indexer, rope
from stoker.models.layers.common import FULL, LINEAR, Block
from stoker.models.layers.indexer import INDEXED
from stoker.models.layers.latent import latent_attention
from stoker.models.layers.recurrent import kimi_delta_attention
from stoker.models.layers.streams import MixedStreams
from stoker.models.multimodal import text_only

DEFAULTS = {
    "max_position_embeddings": 1_048_576,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 288,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "linear_num_heads": 64,
    "linear_lower_bound": -5.0,
}
AS_PUBLISHED = {"mhc": True, "mla_use_nope": True, "index_kpool_always_select_tail": True}


def build(whole: Config) -> Graph:
    config = settings(whole)
    streams, attention = MixedStreams(config), _attention(config)
    delta = kimi_delta_attention(config, _log_decay_bound(config))
    mixers = {LINEAR: delta, INDEXED: attention, FULL: attention}
    mixer = common.by_layer_type(config, mixers, lambda i: LINEAR if (i + 1) % 4 else INDEXED)
    graph = common.language_model(
        config,
        streams.layer(mixer, _mlp(config)),
        lambda x, name: common.norm(streams.mean(x), name, config),
        embed=streams.embed,
        rope_parameters=rope.PLAIN,
    )
    graph = common.with_harmless(
        graph, *experts.draft_layers(config), *indexer.unread_tensors(config)
    )
    return text_only(graph, whole, "model.language_model.")


def settings(whole: Config) -> Config:
    text = text_config(whole)
    linear = text.section("linear_attn_config")
    common.require(text, qk_rope_head_dim=0, **AS_PUBLISHED)
    renamed = kimi_linear.renamed(linear, kimi_linear.LINEAR_KEYS)
    if linear.has("gate_lower_bound") or not linear.flag("safe_gate", True):
        usual = text.values.get("linear_lower_bound", DEFAULTS["linear_lower_bound"])
        renamed["linear_lower_bound"] = linear.values.get("gate_lower_bound", usual)
    return Config({**DEFAULTS, **text.values, **renamed}, text.source)


def layer(config: Config) -> Block:
    """That of the MTP head, which has one residual stream."""
    return common.decoder_layer(config, _attention(config), _mlp(config))


def _mlp(config: Config) -> Block:
    return experts.with_shared_experts(config, listed=True, activation=common.clamped_silu(config))


def _log_decay_bound(config: Config) -> float:
    match config.values.get("linear_lower_bound"):
        case None:
            return 0.0
        case int() | float() as bound if -MAX_NUMBER <= bound <= -1 / MAX_NUMBER:
            return float(bound)
    raise config.invalid("linear_lower_bound", "a negative number, or null")


def _attention(config: Config) -> Block:
    """The indexer is DeepSeek-V3.2's without RoPE, and with one key for each group of tokens."""
    group = config.count("index_kpool", 16, maximum=indexer.MAX_GROUP)
    count = indexer.groups_in_budget(config, "index_topk", group)
    config.count("q_lora_rank")  # its queries come from that latent

    def choose(x: Node, low: Node, name: str, layer: int) -> SumIndexer:
        queries, key, weights = indexer.projections(x, low, name, config)
        name, shape = f"{name}.indexer.index_kpool_compress", (group, key.width)
        gates = Linear(x, Weight(f"{name}_gate", (key.width, x.width)))
        bias = Weight(f"{name}_ape", (group * key.width,), stored_as=shape)
        return SumIndexer(
            queries, Entries(Compress(key, group, gates, bias), group), count, weights
        )

    eps = common.norm_eps(config)
    return latent_attention(config, None, choose=indexer.shared(config, choose), eps=eps)

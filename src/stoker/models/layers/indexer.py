"""DeepSeek's lightning indexer, which chooses the keys that latent attention reads."""

from __future__ import annotations

from functools import partial

from stoker.checkpoint.config import Config
from stoker.graph.ops import Entries, Node, RopeTable, Rotate, SumIndexer
from stoker.models.layers import common
from stoker.models.layers.common import MAX_HEAD_SIZE, layer_norm, linear
from stoker.models.layers.latent import Chooser

INDEXED = "indexed_attention"  # in `layer_types`
OWN, SHARED = "full", "shared"  # in `indexer_types`
KEY_EPS = 1e-6
MAX_CHOSEN = 2**16
MAX_GROUP = 1024  # tokens that are pooled into one


def groups_in_budget(config: Config, key: str, group: int) -> int:
    """How many groups of tokens an indexer chooses, where the config counts the tokens."""
    count, rest = divmod(config.count(key, 2048, maximum=MAX_CHOSEN), group)
    if rest:
        raise config.invalid(key, f"a multiple of the {group} tokens in a group")
    return count


def projections(x: Node, low: Node, name: str, config: Config) -> tuple[Node, Node, Node]:
    """The queries, the normed key and the heads' weights, from the arguments of a `Chooser`."""
    name, heads = f"{name}.indexer", config.count("index_n_heads")
    size = config.count("index_head_dim", maximum=MAX_HEAD_SIZE)
    key, weights = linear(x, f"{name}.wk", size), linear(x, f"{name}.weights_proj", heads)
    queries = linear(low, f"{name}.wq_b", heads * size)
    return queries, layer_norm(key, f"{name}.k_norm", KEY_EPS), weights


def rotary_indexer(config: Config, cos_sin: RopeTable, *, adjacent: bool) -> Chooser:
    """It scores every token, and the first columns of its heads turn."""
    size = config.count("index_head_dim", minimum=cos_sin.width)
    turned = partial(Rotate, rope=cos_sin, head_size=size, adjacent=adjacent)
    count = config.count("index_topk", maximum=MAX_CHOSEN)

    def choose(x: Node, low: Node, name: str, layer: int) -> SumIndexer:
        queries, key, weights = projections(x, low, name, config)
        return SumIndexer(turned(queries), Entries(turned(key)), count, weights)

    return choose


def shared(config: Config, own: Chooser) -> Chooser:
    """Layers that the config marks take the choice of the layer before. A draft head never does."""
    sharing = _sharing_layers(config)
    made: dict[int, SumIndexer | None] = {}

    def choose(x: Node, low: Node, name: str, layer: int) -> SumIndexer | None:
        if layer in sharing and layer - 1 not in made:
            raise config.invalid("indexer_types", f"{OWN} after a layer that has no attention")
        made[layer] = made[layer - 1] if layer in sharing else own(x, low, name, layer)
        return made[layer]

    return choose


def unread_tensors(config: Config) -> list[str]:
    """Patterns for the indexers that checkpoints keep in the layers that share another's."""
    return [f"*.layers.{layer}.self_attn.indexer.*" for layer in sorted(_sharing_layers(config))]


def _sharing_layers(config: Config) -> set[int]:
    """Those that have no indexer: by a list, by a pattern of letters, or by a period."""
    key = common.spelling(config, "indexer_types", "index_topk_pattern", "index_skip_topk_offset")
    types, layers = config.values.get(key), common.layers(config)
    if key == "index_skip_topk_offset":
        first, period = config.count(key, 2, minimum=0) - 1, config.count("index_topk_freq", 1)
        types = [SHARED if max(layer - first, 0) % period else OWN for layer in layers]
    elif isinstance(types, str):
        types = [{"F": OWN, "S": SHARED}.get(letter) for letter in types]
    if (
        not isinstance(types, list)
        or len(types) < len(layers)
        or any(kind not in (OWN, SHARED) for kind in types)
    ):
        raise config.invalid(key, f"{OWN} or {SHARED} for each of the {len(layers)} layers")
    if types[0] == SHARED:
        raise config.invalid(key, "such that the first layer has an indexer")
    return {layer for layer in layers if types[layer] == SHARED}

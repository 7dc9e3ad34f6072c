"""A multimodal checkpoint is a decoder, which can run alone, and a tower that gives it rows.

A family with a tower has a function `build_tower(config)` beside its `build`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from stoker.checkpoint.config import Config
from stoker.graph.ops import Attention, Embed, Given, Graph, Node, Scale, Weight
from stoker.models import family_of, within_limits

PREFIXES = ("model.", "model.language_model.", "language_model.model.")
VISION_MODULES = (
    *("vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector"),
    *("vision_model", "connector"),
)
MODULES = (*VISION_MODULES, "audio_tower", "embed_audio")


@dataclass(frozen=True)
class Tower:
    """From one tile of a picture to the decoder's embeddings, one for each cell of patches.

    The graph is given a row of pixel values for each patch, cell by cell. A patch's token is
    `x + stride * y`, its place in the tile.
    """

    family: str
    graph: Graph
    patch: int  # pixels along a patch's side
    cell: int  # patches along a cell's side
    stride: int
    side: int | None = None  # in pixels, if all tiles are the same square
    colours_first: bool = False  # a row is colour by colour, not pixel by pixel
    centres: bool = False  # it takes `2 * value - 1`
    frequencies: tuple[float, ...] = ()  # a row ends in the cosines and sines of x, then of y
    # The decoder's layers in which a tile's tokens see each other both ways, if there are any.
    bidirectional: Callable[[Attention], bool] | None = None
    stand_in: int | None = None  # the token that the decoder's other tables take them for


def text_only(graph: Graph, config: Config, prefix: str) -> Graph:
    """`config` is the whole one, and `prefix` is where the family publishes its decoder."""
    if not config.has("text_config"):
        return replace(graph, prefixes=PREFIXES)  # one cut from a multimodal model keeps its names
    audio = ("This model's audio tower is not loaded, so it takes no audio.",)
    return replace(
        graph,
        harmless=(*graph.harmless, *(f"{at}{name}.*" for name in MODULES for at in ("", "model."))),
        prefixes=tuple(dict.fromkeys([prefix, *PREFIXES])),
        notices=audio if config.has("audio_config") else (),
    )


def build_tower(config: Config) -> Tower | None:
    """For a config that `build_graph` has accepted."""
    family = family_of(config)
    if not (hasattr(family, "build_tower") and config.has("text_config")):
        return None
    tower: Tower = family.build_tower(config)
    return tower


def with_tower(decoder: Graph, tower: Tower) -> Graph:
    """The decoder, with the tower's rows in place of its own embeddings wherever they are given."""
    table = next(node for node in decoder.nodes if isinstance(node, Embed))
    scaled = (node for node in decoder.nodes if isinstance(node, Scale) and node.x is table)
    embedding = next(scaled, table)
    new: dict[Node, Node] = {}
    for node in decoder.nodes:
        copy = node.rewired(new)
        if isinstance(copy, Embed) and node is not table:
            copy = replace(copy, stand_in=tower.stand_in)
        elif isinstance(copy, Attention) and tower.bidirectional:
            copy = replace(copy, bidirectional=tower.bidirectional(copy))
        new[node] = Given(copy.width, copy) if node is embedding else copy
    return replace(decoder, logits=new[decoder.logits])


def tower_graph(vectors: Node, max_patches: int) -> Graph:
    harmless = ("*.head.*", "*.position_ids", "*.rotary_emb.*")  # SigLIP's pooling head is unused
    prefixes = ("model.", "")
    graph = Graph(vectors, max_patches, harmless, prefixes, ends_in_vectors=True, whole_spans=True)
    return within_limits(graph)


def either(names: tuple[str, ...], shape: tuple[int, ...], **options: Any) -> Weight:
    """A weight that checkpoints have under any of these names."""
    others = either(names[1:], shape, **options) if names[1:] else None
    return Weight(names[0], shape, alternative=others, **options)

"""A multimodal checkpoint is a decoder, which can run alone, and a tower that gives it rows.

A family with a tower has a function `build_tower(config)` beside its `build`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.config import Config
from stoker.graph.ops import Attention, Embed, Graph, Input, IntInput, Node, Scale
from stoker.models import family_of, within_limits

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from stoker.contracts.batch import Runs

PREFIXES = ("model.", "model.language_model.", "language_model.model.")
VISION_MODULES = (
    *("vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector"),
    *("vision_model", "connector", "visual", "vision_adapter", "vision_projection"),
)
MODULES = (*VISION_MODULES, "audio_tower", "embed_audio")

# A tower's inputs, for each patch. It reads those that it needs.
PIXEL_VALUES = "pixel_values"
PATCH_X, PATCH_Y = "patch_x", "patch_y"  # its place in the tile
PATCH_INDEX = "patch_index"  # `x + stride * y`
PATCH_ROPE = "patch_rope"  # the cosines and sines of x, then of y
# A decoder's inputs, for each token of a picture.
INPUTS_EMBEDS = "inputs_embeds"  # also the tower's output
TEXT_IDS = "text_ids"  # what its other tables of embeddings take the token for


@dataclass(frozen=True)
class Tower:
    """A vision encoder, and how it wants its pixels.

    From one tile of a picture to the decoder's embeddings, one for each cell of patches.

    The graph's tokens are the patches, cell by cell, with the inputs that are named above.
    """

    family: str
    graph: Graph
    patch: int  # pixels along a patch's side
    cell: int  # patches along a cell's side
    stride: int  # the most patches along a tile's side
    side: int | None = None  # in pixels, if all tiles are the same square
    colours_first: bool = False  # a row is colour by colour, not pixel by pixel
    centres: bool = False  # it takes `2 * value - 1`
    frequencies: tuple[float, ...] = ()  # of `PATCH_ROPE`
    # The decoder's layers in which a tile's tokens see each other both ways, if there are any.
    bidirectional: Callable[[Attention], bool] | None = None
    stand_in: int | None = None  # their `TEXT_IDS`, if the decoder reads any

    def decoder_inputs(self, embeddings: Sequence[tuple[int, NDArray[Any]]]) -> dict[str, Runs]:
        """A span's `inputs`, from runs of this tower's output at their positions in the prompt."""
        if self.stand_in is None:
            return {INPUTS_EMBEDS: embeddings}
        text_ids = [(position, [self.stand_in] * len(rows)) for position, rows in embeddings]
        return {INPUTS_EMBEDS: embeddings, TEXT_IDS: text_ids}


def text_only(graph: Graph, config: Config, prefix: str) -> Graph:
    """A multimodal checkpoint's decoder, which passes over the other tensors.

    `config` is the whole one, and `prefix` is where the family publishes its decoder.
    """
    if not config.has("text_config"):
        return replace(graph, prefixes=PREFIXES)  # one cut from a multimodal model keeps its names
    audio = ("This model's audio tower is not loaded, so it takes no audio.",)
    return replace(
        graph,
        harmless=(*graph.harmless, *(f"{at}{name}.*" for name in MODULES for at in ("", "model."))),
        prefixes=tuple(dict.fromkeys([prefix, *PREFIXES])),
        notices=(*graph.notices, *(audio if config.has("audio_config") else ())),
    )


def has_tower(config: Config) -> bool:
    """Whether this is a multimodal config, of a family whose vision tower is supported."""
    return hasattr(family_of(config), "build_tower") and config.has("text_config")


def build_tower(config: Config) -> Tower | None:
    """The vision tower, if there is one, for a config that `build_graph` has accepted."""
    return family_of(config).build_tower(config) if has_tower(config) else None


def with_tower(decoder: Graph, tower: Tower) -> Graph:
    """The decoder, with the inputs that `Tower.decoder_inputs` gives in place of embeddings."""
    table = next(node for node in decoder.nodes if isinstance(node, Embed))
    scaled = (node for node in decoder.nodes if isinstance(node, Scale) and node.x is table)
    embedding = next(scaled, table)

    def change(node: Node, copy: Node) -> Node:
        if isinstance(copy, Embed) and node is not table and tower.stand_in is not None:
            copy = replace(copy, ids=IntInput(TEXT_IDS, otherwise="token"))
        elif isinstance(copy, Attention) and tower.bidirectional:
            copy = replace(copy, bidirectional=tower.bidirectional(copy))
        return Input(INPUTS_EMBEDS, copy.width, copy) if node is embedding else copy

    return decoder.mapped(change)


def tower_graph(vectors: Node, max_patches: int) -> Graph:
    harmless = ("*.head.*", "*.position_ids", "*.rotary_emb.*")  # SigLIP's pooling head is unused
    prefixes = ("model.", "")
    graph = Graph({INPUTS_EMBEDS: vectors}, max_patches, harmless, prefixes, whole_spans=True)
    return within_limits(graph)

"""A multimodal checkpoint is a decoder, which can run alone, and a tower that gives it rows.

A family with a tower has a function `build_tower(config)` beside its `build`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.config import Config
from stoker.errors import StartError
from stoker.graph.ops import (
    Add,
    Attention,
    Embed,
    Graph,
    Input,
    IntInput,
    Node,
    Norm,
    RopeTable,
    Route,
    Scale,
)
from stoker.graph.select import select_outputs, unselected
from stoker.models import family_of, within_limits
from stoker.models.mrope import MRope, with_mrope

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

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
PATCH_ROPE = "patch_rope"  # cosines and sines, from `Tower.place_inputs`
WINDOW_FIRST, WINDOW_LAST = "window_first", "window_last"  # the patches of its window
# A decoder's inputs, for each token of a picture.
INPUTS_EMBEDS = "inputs_embeds"  # also the tower's output
TEXT_IDS = "text_ids"  # what its other tables of embeddings take the token for


def deepstack(layer: int) -> str:
    """A further output of a tower, which is added to a picture's rows after a decoder's layer."""
    return f"deepstack {layer}"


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
    frames: int = 1  # of a video, in one patch
    window: int = 0  # cells along the side of a window, if some layers attend within those
    # Further inputs, from each patch's row and column.
    place_inputs: Callable[[Array, Array], dict[str, Array]] = lambda y, x: {}
    rope_axes: Callable[[int], Array] | None = (
        None  # `MRope.axes` for so many of the decoder's pairs
    )
    # The decoder's layers in which a tile's tokens see each other both ways, if there are any.
    bidirectional: Callable[[Attention], bool] | None = None
    stand_in: int | None = None  # their `TEXT_IDS`, if the decoder reads any

    def mrope(self, decoder: Graph) -> MRope | None:
        """The decoder's, if pictures have it. Raises `StartError`."""
        if not (self.rope_axes and (tables := decoder.of_type(RopeTable))):
            return None
        return MRope(tables[0], self.rope_axes(len(tables[0].frequencies)))


def text_only(graph: Graph, config: Config, prefix: str) -> Graph:
    """A multimodal checkpoint's decoder, which passes over the other tensors.

    `config` is the whole one, and `prefix` is where the family publishes its decoder.
    """
    if not (config.has("text_config") or config.has("vision_config")):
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
    return hasattr(family_of(config), "build_tower") and config.has("vision_config")


def build_tower(config: Config) -> Tower | None:
    """The vision tower, if there is one, for a config that `build_graph` has accepted."""
    return family_of(config).build_tower(config) if has_tower(config) else None


def with_prompt_embeds(decoder: Graph, config: Config) -> Graph:
    """The decoder, with an input for what transformers' `get_input_embeddings()` gives."""
    table, *others = (node for node in decoder.nodes if isinstance(node, Embed))
    is_routed_by_id = any(each.table for each in decoder.of_type(Route))
    if is_routed_by_id or any(each.ids.otherwise == "token" for each in others):
        raise StartError(
            "This model's layers read token ids too, so it cannot have --enable-prompt-embeds."
        )
    if INPUTS_EMBEDS in decoder.inputs:  # for its tower
        return decoder
    model_type = config.text("model_type", "")
    embedding: Node = table
    if model_type.startswith("gemma"):  # Granite scales them later
        embedding = _scaled(decoder, table)
    elif model_type.startswith("muse_glimmer"):
        embedding = next(x for x in decoder.nodes if isinstance(x, Norm) and x.x is table)
    return decoder.mapped(
        lambda node, copy: Input(INPUTS_EMBEDS, copy.width, copy) if node is embedding else copy
    )


def _scaled(decoder: Graph, table: Node) -> Node:
    return next((x for x in decoder.nodes if isinstance(x, Scale) and x.x is table), table)


def with_tower(decoder: Graph, tower: Tower) -> Graph:
    """The decoder, with inputs for what the tower gives a picture's tokens."""
    num_added = len(tower.graph.outputs) - 1
    if reaches_end := 0 < num_added >= len(decoder.mixers):  # where only outputs have rows
        decoder = unselected(decoder)
    after_layer = _residuals(decoder) if num_added else {}
    table = next(node for node in decoder.nodes if isinstance(node, Embed))
    embedding = _scaled(decoder, table)

    def change(node: Node, copy: Node) -> Node:
        if isinstance(copy, Embed) and node is not table and tower.stand_in is not None:
            copy = replace(copy, ids=IntInput(TEXT_IDS, otherwise="token"))
        elif isinstance(copy, Attention) and tower.bidirectional:
            copy = replace(copy, bidirectional=tower.bidirectional(copy))
        elif node in after_layer and deepstack(after_layer[node]) in tower.graph.outputs:
            copy = Add(copy, Input(deepstack(after_layer[node]), copy.width))
        elif tower.rope_axes:
            copy = with_mrope(copy)
        return Input(INPUTS_EMBEDS, copy.width, copy) if node is embedding else copy

    decoder = decoder.mapped(change)
    return select_outputs(decoder) if reaches_end else decoder


def _residuals(decoder: Graph) -> dict[Node, int]:
    """The residual stream after each layer of Llama's layout, with that layer's number."""
    names = re.compile(r"model\.(layers\.\d+\.input_layer)?norm\.weight")
    norms = [x for x in decoder.of_type(Norm) if x.weight and names.fullmatch(x.weight.name)]
    return {norm.x: layer for layer, norm in enumerate(norms[1:])}


def tower_graph(outputs: Node | Mapping[str, Node], max_patches: int) -> Graph:
    """One output is the `INPUTS_EMBEDS`."""
    named = {INPUTS_EMBEDS: outputs} if isinstance(outputs, Node) else outputs
    harmless = ("*.head.*", "*.position_ids", "*.rotary_emb.*")  # SigLIP's pooling head is unused
    prefixes = ("model.", "")
    return within_limits(Graph(named, max_patches, harmless, prefixes, whole_spans=True))

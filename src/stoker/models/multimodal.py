"""Runs the decoder of a multimodal checkpoint as a text model."""

from __future__ import annotations

from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph

PREFIXES = ("model.", "model.language_model.", "language_model.model.")
MODULES = (
    *("vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector"),
    *("audio_tower", "embed_audio"),
)


def text_only(graph: Graph, config: Config, prefix: str) -> Graph:
    """`config` is the whole one, and `prefix` is where the family publishes its decoder."""
    if not config.has("text_config"):
        return replace(graph, prefixes=PREFIXES)  # one cut from a multimodal model keeps its names
    towers = "vision and audio towers are" if config.has("audio_config") else "vision tower is"
    return replace(
        graph,
        harmless=(*graph.harmless, *(f"{at}{name}.*" for name in MODULES for at in ("", "model."))),
        prefixes=tuple(dict.fromkeys([prefix, *PREFIXES])),
        notices=(f"This multimodal checkpoint runs as a text model: its {towers} not loaded.",),
    )

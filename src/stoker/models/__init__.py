"""One file for each family, named after its `model_type`, with a function `build(config)`."""

from __future__ import annotations

import importlib

from stoker.checkpoint.config import Config
from stoker.errors import StartError
from stoker.graph.ops import Graph

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def build_graph(config: Config) -> Graph:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise StartError(
            f"Models of type {family!r} are not supported; these are: {', '.join(FAMILIES)}."
        )
    graph: Graph = importlib.import_module(f"{__name__}.{family}").build(config)
    return graph

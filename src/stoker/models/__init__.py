"""One file for each family, named after its `model_type`, with a function `build(config)`."""

from __future__ import annotations

import importlib

from stoker.checkpoint.config import Config
from stoker.errors import StartError
from stoker.graph.ops import Graph

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SHARED_KEYS = ("bos_token_id", "eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings")


def text_config(config: Config) -> Config:
    """The decoder's settings. A multimodal config nests them, and keeps a few at its top."""
    if not config.has("text_config"):
        return config
    text = config.section("text_config")
    outer = {key: config.values[key] for key in SHARED_KEYS if config.has(key)}
    inherited = {key: value for key, value in outer.items() if not text.has(key)}
    return Config({**text.values, **inherited}, text.source)


def build_graph(config: Config) -> Graph:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise StartError(
            f"Models of type {family!r} are not supported; these are: {', '.join(FAMILIES)}."
        )
    graph: Graph = importlib.import_module(f"{__name__}.{family}").build(config)
    return graph

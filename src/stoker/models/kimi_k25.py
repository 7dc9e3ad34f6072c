"""Kimi K2.5 to K2.7: DeepSeek-V3's decoder, beside a vision tower."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import deepseek_v3, text_config
from stoker.models.layers.common import with_harmless
from stoker.models.layers.names import also_named
from stoker.models.multimodal import text_only

DECODERS = ("deepseek_v3", "kimi_k2")


def build(whole: Config) -> Graph:
    if not whole.has("text_config"):
        raise whole.invalid("text_config", "an object")
    config = text_config(whole.with_defaults(tie_word_embeddings=True))
    if config.text("model_type", DECODERS[0]) not in DECODERS:
        raise config.invalid("model_type", " or ".join(DECODERS))
    graph = with_harmless(deepseek_v3.build(config), "mm_projector.*", "model.mm_projector.*")
    graph = also_named(graph, ".layers.", ".blocks.")  # as transformers saves them
    return text_only(graph, whole, "language_model.model.")

"""Mistral Small 3 and 4, and Ministral 3: one of Mistral's decoders, beside a vision tower."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import family_of, text_config
from stoker.models.multimodal import text_only

DECODERS = ("mistral", "ministral3", "mistral4")


def build(whole: Config) -> Graph:
    if not whole.has("text_config"):
        raise whole.invalid("text_config", "an object")
    config = text_config(whole).with_defaults(model_type=DECODERS[0])
    if config.text("model_type") not in DECODERS:
        raise config.invalid("model_type", f"one of {', '.join(DECODERS)}")
    return text_only(family_of(config).build(config), whole, "language_model.model.")

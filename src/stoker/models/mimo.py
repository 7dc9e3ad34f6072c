"""MiMo-7B: Qwen2, beside a draft head that is not loaded."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import qwen2
from stoker.models.layers.common import with_harmless


def build(config: Config) -> Graph:
    return with_harmless(qwen2.build(config), "model.mtp_layers.*")

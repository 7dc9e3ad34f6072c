"""Draft heads, one file for each kind, with a function `build(config, target, tensors)`.

`tensors` are the names that the head's checkpoint has, and none if its weights are made up.
"""

from __future__ import annotations

from collections.abc import Collection

from stoker.checkpoint.config import Config
from stoker.graph.heads import HeadGraph, Target
from stoker.models import within_limits
from stoker.models.heads import eagle3, gemma4_assistant, mtp

BUILDERS = {"mtp": mtp.build, "eagle3": eagle3.build, "gemma4_assistant": gemma4_assistant.build}


def kind_of_head(config: Config, method: str) -> str | None:
    """What a checkpoint drafts with: a key of `BUILDERS`, or None for a whole model.

    Launch lines name one head by several methods, so the config decides where it can.
    """
    if config.values.get("model_type") in gemma4_assistant.MODEL_TYPES:
        return "gemma4_assistant"
    if config.has("speculators_model_type") or config.has("draft_vocab_size"):
        return "eagle3"
    return method if method in BUILDERS else None


def build_head(kind: str, config: Config, target: Target, tensors: Collection[str]) -> HeadGraph:
    head = BUILDERS[kind](config, target, tensors)
    within_limits(head)
    return head

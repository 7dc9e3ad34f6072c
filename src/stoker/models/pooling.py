"""Makes any family's graph end in one vector for each sequence."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

from stoker.checkpoint.config import Config
from stoker.contracts.batch import HIDDEN_STATES, POOLED
from stoker.graph.ops import Attention, Graph, Linear, Pool, Recurrence
from stoker.graph.select import select_outputs
from stoker.models import family_of, text_config
from stoker.models.layers.common import linear

Method = Literal["first", "last", "mean", "max"]

CLASSIFIER_WEIGHTS = ("score.*", "classifier.*")


def is_encoder(config: Config) -> bool:
    return hasattr(family_of(config), "classifier")


def unplaced_token_id(config: Config) -> int | None:
    """A token that the family gives no position, and that its graph therefore cannot take."""
    family = family_of(config)
    return family.unplaced_token_id(config) if hasattr(family, "unplaced_token_id") else None


def pooled(graph: Graph, config: Config, method: Method, num_labels: int | None) -> Graph:
    """A graph whose one output is `POOLED`: an embedding, or with `num_labels` a classifier's."""
    if graph.logits:
        graph = _without_head(graph, text_config(config))
    x = graph.outputs[HIDDEN_STATES]
    if method in ("mean", "max"):
        x = Pool(x, method)
    if num_labels is None:
        graph = replace(graph, harmless=(*graph.harmless, *CLASSIFIER_WEIGHTS))
    elif is_encoder(config):
        x = family_of(config).classifier(x, num_labels)
    else:
        x = linear(x, "score", num_labels)
    graph = replace(graph, outputs={POOLED: x})
    return select_outputs(graph, partial(Pool, kind="first")) if method == "first" else graph


def needs_whole_spans(graph: Graph) -> bool:
    """Whether a prompt must run in one step.

    Otherwise its vector is the last token's, so a prompt may come in chunks, or from a cache.
    """
    return graph.whole_spans or bool(graph.of_type(Pool))


def _without_head(graph: Graph, config: Config) -> Graph:
    *_, head = graph.of_type(Linear)
    prefixes = tuple(dict.fromkeys([*graph.prefixes, ""]))  # as a model with no head is saved
    graph = replace(graph, outputs={HIDDEN_STATES: head.x}, prefixes=prefixes)
    if config.flag("is_causal", True):
        return graph
    if graph.of_type(Recurrence):
        raise config.invalid("is_causal", "true in a model with recurrent layers")
    if any(layer.window or layer.borrows or layer.choice for layer in graph.of_type(Attention)):
        raise config.invalid("is_causal", "true in a model with windows, indexers or shared caches")
    graph = graph.mapped(
        lambda _, x: replace(x, bidirectional=True) if isinstance(x, Attention) else x
    )
    return replace(graph, whole_spans=True)

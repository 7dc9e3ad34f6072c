"""Makes any family's graph end in one vector for each sequence, or for each token."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

from stoker.checkpoint.config import Config
from stoker.contracts.batch import HIDDEN_STATES, POOLED
from stoker.graph.ops import Attention, Graph, Linear, Node, Pool, Recurrence
from stoker.graph.select import select_outputs
from stoker.models import family_of, text_config
from stoker.models.layers.common import either, linear

Method = Literal["first", "last", "mean", "max", "all"]  # the last keeps every token's row

CLASSIFIER_WEIGHTS = ("score.*", "classifier.*", "pre_classifier.*")


def is_encoder(config: Config) -> bool:
    return hasattr(family_of(config), "classifier")


def unplaced_token_id(config: Config) -> int | None:
    """A token that the family gives no position, and that its graph therefore cannot take."""
    family = family_of(config)
    return family.unplaced_token_id(config) if hasattr(family, "unplaced_token_id") else None


def usual_method(config: Config, *, classifies: bool) -> str:
    """How the family pools, unless its files or a flag say otherwise."""
    family = family_of(config)
    if classifies and hasattr(family, "classifier_pooling"):
        return str(family.classifier_pooling(config))
    return "first" if is_encoder(config) else "last"


def pooled(graph: Graph, config: Config, method: Method, num_labels: int | None) -> Graph:
    """A graph whose one output is `POOLED`: an embedding, or with `num_labels` a classifier's."""
    if graph.logits:
        graph = _without_head(graph, text_config(config))
    x = graph.outputs[HIDDEN_STATES]
    if method in ("mean", "max"):
        x = Pool(x, method)
    if num_labels is None:
        graph = replace(graph, harmless=(*graph.harmless, *CLASSIFIER_WEIGHTS))
    elif method == "all" and (is_encoder(config) or not _classifies_sequences(config)):
        x = getattr(family_of(config), "token_classifier", _token_classifier)(x, config, num_labels)
    elif is_encoder(config):
        x = family_of(config).classifier(x, config, num_labels)
    else:
        x = linear(x, "score", num_labels)
    graph = replace(graph, outputs={POOLED: x})
    return select_outputs(graph, partial(Pool, kind="first")) if method == "first" else graph


def _classifies_sequences(config: Config) -> bool:
    """A decoder of this kind scores every token, though it was trained on the last."""
    return "ForSequenceClassification" in str(config.values.get("architectures"))


def _token_classifier(x: Node, config: Config, num_labels: int) -> Node:
    weight = either(("classifier.weight", "score.weight"), (num_labels, x.width))
    bias = either(("classifier.bias", "score.bias"), (num_labels,))
    return Linear(x, weight, bias if config.flag("token_classification_bias", True) else None)


def _without_head(graph: Graph, config: Config) -> Graph:
    *_, head = graph.of_type(Linear)
    # As a model with no head is saved, alone or beside a tower.
    prefixes = tuple(dict.fromkeys([*graph.prefixes, "", "language_model."]))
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

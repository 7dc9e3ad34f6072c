"""Draft heads: small graphs that guess a model's next tokens from its hidden rows.

A head is attached to its model's graph as three more outputs, so the two share their embeddings,
their output matrix and their pages, and every pass takes them as one. A backend then runs that
graph as two programs, which have no node in common:

    the model  token t                    ->  LOGITS, and for every token the row TAP
    the head   token t + 1, DRAFT_STATE   ->  DRAFT_LOGITS of token t + 2, and a new DRAFT_STATE

The head's input at position t is the model's tap there, or beyond the model's last position its
own output at the position before.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from stoker.contracts.batch import DRAFT_STATE, HIDDEN_STATES, LOGITS, TAP
from stoker.graph.ops import (
    Embed,
    Graph,
    Linear,
    Node,
    Norm,
    ReadStreams,
    Weight,
    WriteStreams,
    ancestry,
)
from stoker.graph.select import select_outputs, unselected

DRAFT_LOGITS = "draft_logits"


class HeadWeight(Weight):
    """A head's own weight. It is not equal to one of the model's with the same name and shape."""


def is_of_head(weight: Weight) -> bool:
    return isinstance(weight.whole, HeadWeight)


class HeadGraph(Graph):
    """A head before it is attached. It reads nodes of its model, but lists only its own.

    Its outputs are `TAP`, `DRAFT_STATE`, and either `DRAFT_LOGITS` or the `HIDDEN_STATES` from
    which the model's output matrix makes them.
    """

    given: frozenset[Node] = frozenset()

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for node in ancestry(self.outputs.values()) if node not in self.given]

    @property
    def has_cache(self) -> bool:
        """If so, it must run over every token, and each draft takes a further position."""
        return any(node.cache for node in self.nodes)


class Target:
    """A model's graph as the builder of a head sees it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Copies: the head embeds other tokens, and a second reader would unfuse the model's norm.
        self.embedding = replace(graph.of_type(Embed)[0])
        *_, last = (node for node in graph.nodes if isinstance(node, Norm | ReadStreams))
        self.final_state = replace(last)
        # All the residual streams after the last layer, if the model has several.
        self.streams = next(reversed(graph.of_type(WriteStreams)), None)

    @property
    def residuals(self) -> list[Node]:
        """The residual stream before each layer, which is what its first norm reads, and after."""
        found: dict[str, Node] = {}
        for norm in self.graph.of_type(Norm):
            if norm.weight and (number := re.search(r"\.\d+\.", norm.weight.name)):
                found.setdefault(number[0], norm.x)
        return [*found.values(), self.final_state.inputs[0]]

    def head(self, outputs: Mapping[str, Node], **fields: Any) -> HeadGraph:
        """The graph of a head with these outputs. `fields` are those of a `Graph`."""
        given = frozenset([*self.graph.nodes, self.embedding, self.final_state])
        return _with_own_weights(HeadGraph(outputs, self.graph.max_context, given=given, **fields))


def output_matrix(model: Graph) -> Weight:
    return model.of_type(Linear)[-1].weight


def with_output_matrix(head: HeadGraph, matrix: Weight) -> HeadGraph:
    """The head with logits from this matrix, unless it has its own."""
    outputs = dict(head.outputs)
    if hidden := outputs.pop(HIDDEN_STATES, None):
        outputs[DRAFT_LOGITS] = Linear(hidden, matrix)
    return replace(head, outputs=outputs)


def attach(model: Graph, head: HeadGraph) -> Graph:
    """One graph with the outputs of both. What the tap reads is now computed for every token."""
    outputs = {**model.outputs, **with_output_matrix(head, output_matrix(model)).outputs}
    both = replace(model, outputs=outputs)
    return select_outputs(unselected(both))


def split_programs(graph: Graph) -> tuple[Graph, Graph | None]:
    """The model's outputs, and those of its head if it has one, whose logits are then `LOGITS`.

    A head that borrows caches still has the model's layers among its `nodes`.
    """
    if TAP not in graph.outputs:
        return graph, None
    outputs = dict(graph.outputs)
    own = {LOGITS: outputs.pop(DRAFT_LOGITS), DRAFT_STATE: outputs.pop(DRAFT_STATE)}
    return replace(graph, outputs=outputs), replace(graph, outputs=own)


def _with_own_weights(head: HeadGraph) -> HeadGraph:
    def change(_: Node, node: Node) -> Node:
        fields = vars(node).items()
        own: dict[str, Any] = {k: HeadWeight(**vars(w)) for k, w in fields if isinstance(w, Weight)}
        return replace(node, **own)

    return replace(head, outputs=head.mapped(change).outputs)

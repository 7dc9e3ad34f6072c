"""What a graph's matrices cost: in parameters, and in bytes and arithmetic for each token."""

from __future__ import annotations

import math
from collections.abc import Iterable

from stoker.graph.ops import Graph, Linear, Node, Weight, ancestry
from stoker.graph.spec import ModelSpec


def count_parameters(graph: Graph) -> int:
    learned = (weight for weight in graph.weights if weight.default is None)
    return sum(math.prod(weight.shape) * max(1, weight.experts) for weight in learned)


def weight_bytes_per_token(spec: ModelSpec, plain_bits: int) -> int:
    """The bytes of weights that one decode step of one sequence reads."""
    return sum(
        _matrix_bytes(spec, weight, plain_bits) for weight in _matrices_used(spec.graph.nodes)
    )


def flops_per_token(graph: Graph) -> int:
    """The arithmetic of the matrices that every token of a prompt passes through."""
    return 2 * sum(math.prod(weight.shape) for weight in _matrices_used(ancestry(graph.mixers)))


def _matrices_used(nodes: Iterable[Node]) -> list[Weight]:
    """An expert's matrix is listed once for each expert that a token is routed to."""
    return [
        node.weight
        for node in nodes
        if isinstance(node, Linear)
        for _ in range(node.route.k if node.route else 1)
    ]


def _matrix_bytes(spec: ModelSpec, weight: Weight, plain_bits: int) -> int:
    form = spec.quantizations.get(weight)
    return form.num_bytes(*weight.shape) if form else math.prod(weight.shape) * plain_bits // 8

"""What a graph's matrices cost: in parameters, and in bytes and arithmetic for each token."""

from __future__ import annotations

import math
from collections.abc import Iterable

from stoker.checkpoint.quantized import SCALE_BYTES
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.graph.backend import Job
from stoker.graph.ops import Graph, Linear, Node, Weight, ancestry


def count_parameters(graph: Graph) -> int:
    learned = (weight for weight in graph.weights if weight.default is None)
    return sum(math.prod(weight.shape) * max(1, weight.experts) for weight in learned)


def weight_bytes_per_token(job: Job) -> int:
    """What one decode step of one sequence reads."""
    return sum(_matrix_bytes(job, weight) for weight in _matrices_used(job.graph.nodes))


def flops_per_token(graph: Graph) -> int:
    """Of the matrices that every token of a prompt passes through."""
    return 2 * sum(math.prod(weight.shape) for weight in _matrices_used(ancestry(graph.attentions)))


def _matrices_used(nodes: Iterable[Node]) -> list[Weight]:
    """An expert's matrix is listed once for each expert that a token is routed to."""
    return [
        node.weight
        for node in nodes
        if isinstance(node, Linear)
        for _ in range(node.route.k if node.route else 1)
    ]


def _matrix_bytes(job: Job, weight: Weight) -> int:
    outputs, inputs = weight.shape
    form = job.quantizations.get(weight)
    if form is None:
        return outputs * inputs * FLOAT_BYTES[job.dtype]
    codes = -(-inputs // 2) if form.codes == "4bit" else inputs
    per_group = SCALE_BYTES[form.scale_dtype] + form.has_zeros
    return outputs * (codes + form.num_groups(inputs) * per_group)

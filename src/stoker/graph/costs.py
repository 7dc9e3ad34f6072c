"""What a graph's matrices cost: in parameters, and in bytes and arithmetic for each token."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from stoker.checkpoint.quantized import Quantization
from stoker.graph.heads import split_programs
from stoker.graph.lora import is_adapter_route
from stoker.graph.ops import Attention, Graph, Linear, Node, Select, Weight, ancestry
from stoker.graph.spec import ModelSpec


def count_parameters(graph: Graph) -> int:
    learned = (weight for weight in graph.weights if weight.default is None)
    return sum(math.prod(weight.shape) * max(1, weight.experts) for weight in learned)


def weight_bytes_per_token(spec: ModelSpec, plain_bits: int) -> int:
    """The bytes of weights that one decode step of one sequence reads."""
    model, _ = split_programs(spec.graph)
    return _bytes_read(spec, model.nodes, plain_bits)


def weight_bytes_per_draft(spec: ModelSpec, plain_bits: int) -> int:
    """Those that its draft head reads for one token."""
    whole = _bytes_read(spec, spec.graph.nodes, plain_bits)
    return whole - weight_bytes_per_token(spec, plain_bits)


def expert_traffic(spec: ModelSpec, plain_bits: int) -> tuple[float, float]:
    """The share of a token's bytes that are routed experts', and the share of those it wakes."""
    model, _ = split_programs(spec.graph)
    routed = [x for x in model.of_type(Linear) if x.route and not is_adapter_route(x.route)]
    if not routed:
        return 0.0, 1.0
    woken = _bytes_read(spec, routed, plain_bits)
    stored = sum(x.weight.experts * _matrix_bytes(spec, x.weight, plain_bits) for x in routed)
    return woken / weight_bytes_per_token(spec, plain_bits), woken / stored


def flops_per_token(graph: Graph) -> int:
    """The arithmetic of the matrices that every token of a prompt passes through."""
    return 2 * sum(math.prod(weight.shape) for weight in _matrices_used(_for_all_tokens(graph)))


def prompt_flops_by_form(spec: ModelSpec, tokens: int) -> Counter[Quantization | None]:
    """A whole prompt's arithmetic, by the form of the weights. Attention counts as unquantised."""
    flops: Counter[Quantization | None] = Counter({None: attention_flops(spec.graph, tokens)})
    for weight in _matrices_used(_for_all_tokens(spec.graph)):
        flops[spec.quantizations.get(weight)] += 2 * tokens * math.prod(weight.shape)
    return flops


def attention_flops(graph: Graph, tokens: int) -> int:
    """The arithmetic of both products of causal attention, over a whole prompt."""

    def keys_seen(window: int) -> int:
        return window * (window + 1) // 2 + (tokens - window) * window

    layers = (x for x in _for_all_tokens(graph) if isinstance(x, Attention))
    return sum(4 * x.width * keys_seen(min(x.window or tokens, tokens)) for x in layers)


def _for_all_tokens(graph: Graph) -> list[Node]:
    """The model's nodes that lead to its mixers, unless they have rows for the outputs alone."""
    nodes = ancestry(split_programs(graph)[0].mixers)
    selected: set[Node] = set()
    for node in nodes:
        if isinstance(node, Select) or not selected.isdisjoint(node.inputs):
            selected.add(node)
    return [node for node in nodes if node not in selected]


def key_costs(graph: Graph) -> dict[int | None, float]:
    """By window, the arithmetic of attending to one key, over that of a token's matrices."""
    flops: defaultdict[int | None, int] = defaultdict(int)
    for layer in graph.of_type(Attention):
        flops[layer.window] += 4 * layer.queries.width
    of_matrices = flops_per_token(graph)
    return {window: each / of_matrices for window, each in flops.items()}


def _bytes_read(spec: ModelSpec, nodes: Iterable[Node], plain_bits: int) -> int:
    return sum(_matrix_bytes(spec, weight, plain_bits) for weight in _matrices_used(nodes))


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

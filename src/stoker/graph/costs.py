"""What a graph's matrices cost: in parameters, and in bytes and arithmetic for each token."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stoker.checkpoint.quantized import Quantization
from stoker.graph.heads import split_programs
from stoker.graph.lora import is_adapter_route
from stoker.graph.ops import (
    Attention,
    DeltaRule,
    Graph,
    HeadLinear,
    Indexer,
    Linear,
    Node,
    Select,
    SelectiveScan,
    Weight,
    ancestry,
)
from stoker.graph.spec import ModelSpec


class KeyWork(NamedTuple):
    """A token's arithmetic for each token of its context, up to `window` of them."""

    flops: float
    window: int | None
    chunked: bool = False


def count_parameters(graph: Graph) -> int:
    learned = (weight for weight in graph.weights if weight.default is None and not weight.below)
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
    """A whole prompt's arithmetic, by the form of the weights. Mixers count as unquantised."""
    flops: Counter[Quantization | None] = Counter({None: mixer_flops(spec.graph, tokens)})
    for weight in _matrices_used(_for_all_tokens(spec.graph)):
        flops[spec.quantizations.get(weight)] += 2 * tokens * math.prod(weight.shape)
    return flops


def mixer_flops(graph: Graph, tokens: int) -> int:
    """A whole prompt's arithmetic in attention, and in the products with recurrent states."""
    products = {DeltaRule: 3, SelectiveScan: 2}  # a state is written, read, and perhaps recalled
    scans = [x for x in _for_all_tokens(graph) if isinstance(x, DeltaRule | SelectiveScan)]
    of_states = sum(2 * products[type(x)] * x.cached_values() for x in scans)
    return tokens * of_states + attention_flops(graph, tokens)


def attention_flops(graph: Graph, tokens: int) -> int:
    """The arithmetic of causal attention and of its indexers, over a whole prompt."""
    return round(sum(x.flops * _keys_seen(x, tokens) for x in key_work(_for_all_tokens(graph))))


def key_costs(graph: Graph) -> dict[int | None, float]:
    """By window, a prompt token's arithmetic for one key, over that for its matrices."""
    flops: defaultdict[int | None, float] = defaultdict(float)
    for work in key_work(_for_all_tokens(graph)):
        flops[work.window] += work.flops
    of_matrices = flops_per_token(graph)
    return {window: each / of_matrices for window, each in flops.items()}


def key_work(nodes: Iterable[Node]) -> Iterator[KeyWork]:
    """A choice costs as a window of its size does, and an entry counts for its group's tokens."""
    for node in nodes:
        if isinstance(node, Indexer):
            yield KeyWork(node.flops_per_key / node.keys.group, None)
        elif isinstance(node, Attention):
            lists = node.num_kv_heads if node.choice_by_head else 1
            chosen = node.choice.width // lists * node.choice_group if node.choice else None
            if node.entries:
                yield KeyWork(node.flops_per_key / node.entries.group, chosen)
            yield KeyWork(node.flops_per_key, node.window or chosen, node.chunked)


def _keys_seen(work: KeyWork, tokens: int) -> int:
    """By all the tokens of a prompt together."""
    window = min(work.window or tokens, tokens)
    first_window = window * (window + 1) // 2
    if not work.chunked:
        return first_window + (tokens - window) * window
    chunks, rest = divmod(tokens, window)
    return chunks * first_window + rest * (rest + 1) // 2


def _for_all_tokens(graph: Graph) -> list[Node]:
    """The model's nodes that lead to its mixers, unless they have rows for the outputs alone."""
    nodes = ancestry(split_programs(graph)[0].mixers)
    selected: set[Node] = set()
    for node in nodes:
        if isinstance(node, Select) or not selected.isdisjoint(node.inputs):
            selected.add(node)
    return [node for node in nodes if node not in selected]


def _bytes_read(spec: ModelSpec, nodes: Iterable[Node], plain_bits: int) -> int:
    return sum(_matrix_bytes(spec, weight, plain_bits) for weight in _matrices_used(nodes))


def _matrices_used(nodes: Iterable[Node]) -> list[Weight]:
    """A weight is listed once for each of its experts or heads that a token goes through."""
    used: list[Weight] = []
    for node in nodes:
        if isinstance(node, Linear):
            used += [node.weight] * (node.route.k if node.route else 1)
        elif isinstance(node, HeadLinear):
            used += [node.weight] * node.num_heads
    return used


def _matrix_bytes(spec: ModelSpec, weight: Weight, plain_bits: int) -> int:
    form = spec.quantizations.get(weight)
    return form.num_bytes(*weight.shape) if form else math.prod(weight.shape) * plain_bits // 8

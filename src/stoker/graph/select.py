"""Computes a graph's outputs only for the tokens that need them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

from stoker.contracts.batch import TAP
from stoker.graph.ops import Attention, Entries, Graph, Indexer, Node, Pool, Select, ancestry


def select_outputs(graph: Graph, keep: Callable[[Node], Node] = Select) -> Graph:
    """Drop the other tokens' rows right after the last op that mixes tokens.

    So a prompt skips the last layer's MLP as well as the head, unless a draft head taps it.
    A graph that pools has a row for each output already.
    """
    return graph if graph.of_type(Pool) else _select_after(graph, graph.mixers, keep)


def select_queries(graph: Graph) -> Graph:
    """The same for a backend whose attention can take queries for the outputs alone.

    Other tokens then go only as far as the last cache that they write to. So a prompt skips the
    last layer's attention too, and the whole of any later layers, which borrow their caches.
    """
    if TAP in graph.outputs or not graph.of_type(Select):
        return graph
    graph = unselected(graph)
    needed = [x for mixer in graph.mixers for x in _needed_for_all_tokens(mixer)]
    return _select_after(graph, needed, Select)


def unselected(graph: Graph) -> Graph:
    """The graph with a row for each token throughout."""
    return graph.mapped(lambda _, x: x.x if isinstance(x, Select) else x)


def _needed_for_all_tokens(mixer: Node) -> list[Node]:
    if isinstance(mixer, Indexer):
        return []
    if not isinstance(mixer, Attention):
        return [mixer]
    if mixer.is_latent:
        return [x for x in (mixer.keys, mixer.rotary_keys, mixer.rope) if x]
    # Queries that come with keys are one matrix with them.
    inputs = mixer.keys, mixer.values, mixer.rope, mixer.keys and mixer.queries
    return [x for x in inputs if x]


def _select_after(graph: Graph, needed: Iterable[Node], keep: Callable[[Node], Node]) -> Graph:
    taps = [x for name, x in graph.outputs.items() if name == TAP]
    for_all_tokens = set(ancestry([*needed, *taps])) | {x for x in graph.nodes if not x.inputs}
    selected: dict[Node, Node] = {}

    def select(node: Node) -> Node:
        if node in selected:
            return selected[node]
        # A route, and the k rows that follow it, cannot be selected, only computed again.
        if isinstance(node, Entries):
            return node
        if node in for_all_tokens and node not in graph.routed:
            selected[node] = keep(node)
        elif isinstance(node, Attention):
            owner = node.borrows
            if owner and owner not in for_all_tokens:
                owner = cast(Attention, select(owner))
            selected[node] = replace(
                node,
                queries=select(node.queries),
                rotary_queries=node.rotary_queries and select(node.rotary_queries),
                choice=node.choice and select(node.choice),
                borrows=owner,
            )
        else:
            selected[node] = node.rewired({x: select(x) for x in node.inputs})
        return selected[node]

    for node in graph.nodes:  # in order, which keeps the linears that will be fused together
        if node not in for_all_tokens:
            select(node)
    return graph.rewired({x: select(x) for x in graph.outputs.values() if x not in taps})

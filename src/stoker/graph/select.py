"""Computes a graph's outputs only for the tokens that need them."""

from __future__ import annotations

from collections.abc import Callable

from stoker.contracts.batch import TAP
from stoker.graph.ops import Graph, Node, Pool, Select, ancestry


def select_outputs(graph: Graph, keep: Callable[[Node], Node] = Select) -> Graph:
    """Drop the other tokens' rows right after the last op that mixes tokens.

    So a prompt skips the last layer's MLP as well as the head, unless a draft head taps it.
    A graph that pools has a row for each output already.
    """
    if graph.of_type(Pool):
        return graph
    taps = [x for name, x in graph.outputs.items() if name == TAP]
    for_all_tokens = set(ancestry(graph.mixers + taps)) | {x for x in graph.nodes if not x.inputs}
    selected: dict[Node, Node] = {}

    def select(node: Node) -> Node:
        if node not in selected:
            # A route, and the k rows that follow it, cannot be selected, only computed again.
            if node in for_all_tokens and node not in graph.routed:
                selected[node] = keep(node)
            else:
                selected[node] = node.rewired({x: select(x) for x in node.inputs})
        return selected[node]

    for node in graph.nodes:  # in order, which keeps the linears that will be fused together
        if node not in for_all_tokens:
            select(node)
    return graph.rewired({x: select(x) for x in graph.outputs.values() if x not in taps})

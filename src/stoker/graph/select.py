"""Computes logits only for the tokens that need them."""

from __future__ import annotations

from dataclasses import replace

from stoker.graph.ops import Graph, Node, Select, ancestry


def select_outputs(graph: Graph) -> Graph:
    """Drop the other tokens' rows as early as can be: right after the last attention.

    Only attention looks across rows, so a prompt skips the last layer's MLP as well as the head.
    """
    for_all_tokens = set(ancestry(graph.attentions)) | {x for x in graph.nodes if not x.inputs}
    selected: dict[Node, Node] = {}
    for node in graph.nodes:
        if node not in for_all_tokens:
            selected |= {x: Select(x) for x in node.inputs if x not in selected}
            selected[node] = node.rewired(selected)
    return replace(graph, logits=selected[graph.logits])

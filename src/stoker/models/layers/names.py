"""For families whose checkpoints differ in what they call a module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stoker.graph.ops import Graph, Node, Weight


def also_named(graph: Graph, usual: str, other: str) -> Graph:
    """The graph, whose tensors may each have `other` in place of `usual` in their names."""

    def renamed(weight: Weight) -> Weight:
        rest = weight.alternative and renamed(weight.alternative)
        return replace(weight, name=weight.name.replace(usual, other), alternative=rest)

    def joined(weight: Weight | None, last: Weight) -> Weight:
        return replace(weight, alternative=joined(weight.alternative, last)) if weight else last

    def change(_: Node, node: Node) -> Node:
        changes: dict[str, Any] = {
            key: joined(value, renamed(value))
            for key, value in vars(node).items()
            if isinstance(value, Weight) and usual in value.name
        }
        return replace(node, **changes) if changes else node

    return graph.mapped(change)

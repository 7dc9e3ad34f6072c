"""For families whose checkpoints differ in what they call a module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stoker.graph.ops import Graph, Node, Weight


def also_named(graph: Graph, usual: str, other: str) -> Graph:
    """The graph, whose tensors may each have `other` in place of `usual` in their names."""
    return also_spelled(graph, lambda name: name.replace(usual, other))


def also_spelled(graph: Graph, rename: Callable[[str], str]) -> Graph:
    """The graph, whose tensors may each have the name that `rename` makes of any of theirs."""

    def renamed(weight: Weight | None) -> Weight | None:
        if weight is None:
            return None
        name, rest = rename(weight.name), renamed(weight.alternative)
        return rest if name == weight.name else replace(weight, name=name, alternative=rest)

    def joined(weight: Weight | None, last: Weight) -> Weight:
        return replace(weight, alternative=joined(weight.alternative, last)) if weight else last

    def change(_: Node, node: Node) -> Node:
        changes: dict[str, Any] = {
            key: joined(value, others)
            for key, value in vars(node).items()
            if isinstance(value, Weight) and (others := renamed(value))
        }
        return replace(node, **changes) if changes else node

    return graph.mapped(change)

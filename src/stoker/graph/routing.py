"""Makes a graph report which experts each token chose, as its output `ROUTED_EXPERTS`."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from stoker.contracts.batch import ROUTED_EXPERTS
from stoker.graph.ops import Chosen, Concat, Graph, Linear, Node, Route, Select, ancestry


def expert_routes(graph: Graph) -> dict[int, Route]:
    """The route of each layer that has experts, by the number in their weights' names."""
    routes = {}
    for node in graph.of_type(Linear):
        if node.route:
            layer = next(filter(str.isdigit, node.weight.name.split(".")))
            routes[int(layer)] = node.route
    return dict(sorted(routes.items()))


def with_routed_experts(graph: Graph) -> Graph:
    """For a graph that has selected its outputs' rows, and has no adapters yet."""
    early: list[Node] = []  # with a row for each token
    late: list[Node] = []  # and for each output
    for route in expert_routes(graph).values():
        is_late = any(isinstance(x, Select) for x in ancestry([route]))
        (late if is_late else early).append(Chosen(route))
    parts = [Select(reduce(Concat, early)), *late] if early else late
    return replace(graph, outputs={**graph.outputs, ROUTED_EXPERTS: reduce(Concat, parts)})

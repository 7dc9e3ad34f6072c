"""Makes a graph report which experts each token chose, as its output `ROUTED_EXPERTS`."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from stoker.contracts.batch import ROUTED_EXPERTS
from stoker.graph.ops import Chosen, Concat, Graph, Linear, Node, Route, Select, Weight, ancestry


def layer_of(weight: Weight) -> int:
    """The first number in its name, or -1 for one outside the layers."""
    return int(next(filter(str.isdigit, weight.name.split(".")), -1))


def expert_routes(graph: Graph) -> dict[int, Route]:
    """The route of each layer that has experts."""
    routes = {layer_of(x.weight): x.route for x in graph.of_type(Linear) if x.route}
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

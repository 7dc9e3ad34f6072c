"""Gives linear layers slots for LoRA adapters: `y + up(down(x))`, with a slot as an expert."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stoker.graph import ops
from stoker.graph.bind import matrix_roles
from stoker.graph.ops import Add, Combine, Graph, Linear, Node, Route, Weight


class Factors(NamedTuple):
    """The slots' weights for one matrix of the model. A lower rank leaves zeros in them."""

    down: Weight
    up: Weight


class Term(NamedTuple):
    """The nodes by which the adapters add to a linear layer."""

    up: Linear
    combine: Combine
    total: Add


def adaptable(graph: Graph, modules: Collection[str] = ()) -> list[Weight]:
    """The matrices that take adapters, or those whose names end in one of `modules`."""
    endings = tuple(f".{name}.weight" for name in modules) or ".weight"
    roles = matrix_roles(graph)
    return [each for each in roles if roles[each] == "linear" and each.name.endswith(endings)]


def factors(matrix: Weight, slots: int, rank: int) -> Factors:
    module, (outputs, inputs) = matrix.name.removesuffix(".weight"), matrix.shape
    return Factors(
        Weight(f"{module}.lora_A.weight", (rank, inputs), slots, default=0.0),
        Weight(f"{module}.lora_B.weight", (outputs, rank), slots, default=0.0),
    )


def with_adapters(graph: Graph, matrices: Collection[Weight], slots: int, rank: int) -> Graph:
    wanted = set(matrices)
    readers: defaultdict[Node, list[Linear]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Linear) and node.weight in wanted:
            readers[node.x].append(node)

    pools = any(isinstance(node, ops.Pool) for node in graph.nodes)

    @cache
    def route(per_output: bool) -> Route:
        whole = ops.adapter_route(slots)
        kept = ops.Pool(whole.logits, "first") if pools else ops.Select(whole.logits)
        return replace(whole, logits=kept) if per_output else whole

    new: dict[Node, Node] = {}
    lows: dict[Node, Linear] = {}
    selected: set[Node] = set()  # with a row for each output
    for node in graph.nodes:
        if isinstance(node, ops.Select | ops.Pool) or not selected.isdisjoint(node.inputs):
            selected.add(node)
        if isinstance(node, Linear):
            # Linear layers of one input run as one, so all their first products come before them.
            for each in readers.pop(node.x, ()):
                down = factors(each.weight, slots, rank).down
                lows[each] = Linear(new[node.x], down, route=route(node in selected))
        new[node] = node.rewired(new)
        if isinstance(node, Linear) and node in lows:
            on = route(node in selected)
            up = Linear(lows[node], factors(node.weight, slots, rank).up, route=on)
            new[node] = Add(new[node], Combine(up, on))
    return replace(graph, logits=new[graph.logits])


def is_adapter_route(route: Route | None) -> bool:
    slots = route and route.logits
    slots = slots.x if isinstance(slots, ops.Select | ops.Pool) else slots
    return isinstance(slots, ops.AdapterSlot)


def adapter_terms(graph: Graph) -> dict[Node, Term]:
    """By linear layer, where only the sum is read. Tensor ranks may gather a layer first."""
    reads = Counter(x for node in graph.nodes for x in node.inputs)
    terms: dict[Node, Term] = {}
    for node in graph.nodes:
        match node:
            case Add(left=Linear(route=None) as base, right=Combine(x=Linear() as up) as combine):
                if is_adapter_route(up.route) and reads[base] == reads[up] == reads[combine] == 1:
                    terms[base] = Term(up, combine, node)
    return terms

"""Gives linear layers slots for LoRA adapters: `y + up(down(x))`, with a slot as an expert."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stoker.graph import ops
from stoker.graph.ops import Add, Combine, Graph, Linear, Node, Route, Weight
from stoker.graph.roles import matrix_roles


class Factors(NamedTuple):
    """The slots' weights for one matrix of the model. A lower rank leaves zeros in them."""

    down: Weight
    up: Weight


class Term(NamedTuple):
    """The nodes by which the adapters add to a linear layer."""

    down: Linear
    up: Linear
    combine: Combine
    total: Add


def adaptable(graph: Graph, modules: Collection[str] = ()) -> list[Weight]:
    """The matrices that take adapters, or those whose names end in one of `modules`."""
    endings = tuple(f".{name}.weight" for name in modules) or ".weight"
    linear = (each for each, role in matrix_roles(graph).items() if role == "linear")
    return [each for each in linear if each.name.endswith(endings) and not each.per_head]


def factors(matrix: Weight, slots: int, rank: int) -> Factors:
    """LoRA's A and B for one matrix of the model, with a slot for each adapter.

    Each part of a fused tensor has its own rows of B, and its own copy of A.
    """
    module, (outputs, inputs) = matrix.name.removesuffix(".weight"), matrix.shape
    if matrix.within:
        module += f"[{matrix.within.start}:]"
    return Factors(
        Weight(f"{module}.lora_A.weight", (rank, inputs), slots, default=0.0),
        Weight(f"{module}.lora_B.weight", (outputs, rank), slots, default=0.0),
    )


def with_adapters(graph: Graph, matrices: Collection[Weight], slots: int, rank: int) -> Graph:
    """The graph with LoRA on these matrices, for `slots` adapters of up to this rank."""
    wanted = set(matrices)
    pools = any(isinstance(node, ops.Pool) for node in graph.nodes)

    @cache
    def route(per_output: bool) -> Route:
        whole = ops.adapter_route(slots)
        kept = ops.Pool(whole.logits, "first") if pools else ops.Select(whole.logits)
        return replace(whole, logits=kept) if per_output else whole

    new: dict[Node, Node] = {}
    selected: set[Node] = set()  # with a row for each output
    for node in graph.nodes:
        if isinstance(node, ops.Select | ops.Pool) or not selected.isdisjoint(node.inputs):
            selected.add(node)
        on = route(node in selected)  # made first, as it must precede all that is fused with it
        new[node] = node.rewired(new)
        if isinstance(node, Linear) and node.weight in wanted:
            down, up = factors(node.weight, slots, rank)
            change = Linear(Linear(new[node.x], down, route=on), up, route=on)
            new[node] = Add(new[node], Combine(change, on))
    return graph.rewired(new)


def is_adapter_route(route: Route | None) -> bool:
    slots = route and route.logits
    slots = slots.x if isinstance(slots, ops.Select | ops.Pool) else slots
    return isinstance(slots, ops.AdapterSlot)


def adapter_terms(graph: Graph) -> dict[Node, Term]:
    """The LoRA term of each linear layer that a kernel may fuse it into.

    That is where only their sum is read: tensor ranks may gather a layer first.
    """
    reads = graph.num_reads
    terms: dict[Node, Term] = {}
    for node in graph.nodes:
        match node:
            case Add(Linear(route=None) as base, Combine(Linear(Linear() as down) as up) as both):
                is_alone = reads[base] == reads[up] == reads[both] == 1
                if is_adapter_route(up.route) and down.x is base.x and is_alone:
                    terms[base] = Term(down, up, both, node)
    return terms

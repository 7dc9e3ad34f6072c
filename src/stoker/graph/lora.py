"""Gives a model's matrices slots for LoRA adapters: `y + up(down(x))`, with a slot as an expert."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stoker.graph import ops
from stoker.graph.heads import split_programs
from stoker.graph.ops import Add, Combine, Embed, Graph, HeadLinear, Linear, Node, Route, Weight
from stoker.graph.roles import Role, matrix_roles, own_head, tied_table

# The targets that are no layer's name. Only the second is cheap enough to be the default.
ALL, LINEAR, EXPERTS = "all", "all-linear", "experts"


class Factors(NamedTuple):
    """The slots' weights for one matrix of the model. A lower rank leaves zeros in them."""

    down: Weight
    up: Weight
    gain: Weight  # DoRA's, like the next
    shift: Weight  # keeps the gain off a bias


class Term(NamedTuple):
    """The nodes by which the adapters add to a linear layer."""

    down: Linear
    up: Linear
    combine: Combine
    total: Add


def adaptable(graph: Graph, targets: Collection[str] = (LINEAR,)) -> dict[Weight, Role]:
    """The matrices that `targets` name, by their kind or by the end of their names.

    A tied head takes an adapter of its own, and so is listed as if it were not tied.
    """
    of_tokens = {node.table for node in graph.of_type(Embed) if node.ids == ops.TOKEN_IDS}
    roles = {w: x for w, x in matrix_roles(graph).items() if x != "embedding" or w in of_tokens}
    if table := tied_table(graph):
        roles[own_head(table)] = "head"
    endings = tuple(f".{name}.weight" for name in targets)
    return {
        matrix: role
        for matrix, role in roles.items()
        if role == "expert" or matrix.name.endswith(".weight")
        if ALL in targets
        or target_of(matrix, role) in targets
        or (role != "expert" and matrix.name.endswith(endings))
    }


def target_of(matrix: Weight, role: Role) -> str:
    """The target that gives this matrix slots, together with those that are like it."""
    if role == "linear" and not matrix.per_head:
        return LINEAR
    return EXPERTS if role == "expert" else matrix.name.split(".")[-2]


def factors(matrix: Weight, slots: int, rank: int, *, is_table: bool = False) -> Factors:
    """LoRA's A and B for one matrix of the model, with a slot for each adapter.

    Each part of a fused tensor has its own rows of B, and its own copy of A. A table of
    embeddings has a row of `down` for each token.
    """
    module, copies = matrix.name.removesuffix(".weight"), slots * (matrix.experts or 1)
    if matrix.within:
        module += f"[{matrix.within.start}:]"
    outputs, inputs = matrix.shape[:: -1 if is_table else 1]
    down = (inputs, rank) if is_table else (rank, inputs)
    scaled = inputs if scales_inputs(matrix) else outputs
    scaled *= matrix.experts if matrix.per_head else 1
    return Factors(
        Weight(f"{module}.lora_A.weight", down, copies, default=0.0),
        Weight(f"{module}.lora_B.weight", (outputs, rank), copies, default=0.0),
        Weight(f"{module}.lora_gain", (scaled,), slots, default=1.0),
        Weight(f"{module}.lora_shift", (scaled,), slots, default=0.0),
    )


def scales_inputs(matrix: Weight) -> bool:
    """Whether the stored rows, which DoRA scales, meet the op's inputs, as absorbed keys' do."""
    return matrix.per_head and matrix.transposed


def with_adapters(
    graph: Graph, matrices: Collection[Weight], slots: int, rank: int, *, dora: bool = False
) -> Graph:
    """The graph with LoRA on these matrices, for `slots` adapters of up to this rank."""
    model, _ = split_programs(graph)  # a draft head takes none, even on matrices that it shares
    wanted, own = set(matrices), set(model.nodes)
    tables = {node.table for node in model.of_type(Embed)}
    head = ([None, *model.of_type(Linear)])[-1]
    pools = any(isinstance(node, ops.Pool) for node in graph.nodes)

    @cache
    def route(per_output: bool) -> Route:
        whole = ops.adapter_route(slots)
        kept = ops.Pool(whole.logits, "first") if pools else ops.Select(whole.logits)
        return replace(whole, logits=kept) if per_output else whole

    @cache
    def route_after(experts: Route, on: Route) -> Route:
        return ops.AdapterRoute(experts, experts.k, renormalise=False, slots=on.logits)

    def adapted(base: Node, matrix: Weight, on: Route) -> Node:
        down, up, gain, shift = factors(matrix, slots, rank, is_table=isinstance(base, Embed))
        change: Node
        match base:
            case Linear(route=Route() as experts):
                both = route_after(experts, on)
                return Add(base, Linear(Linear(base.x, down, route=both), up, route=both))
            case Linear():
                change = Linear(Linear(base.x, down, route=on), up, route=on)
            case Embed():
                change = Linear(ops.AdapterEmbed(down, base.ids, base.held), up, route=on)
            case HeadLinear():
                if dora and scales_inputs(matrix):
                    base = replace(base, x=ops.AdapterScale(base.x, on.logits, gain))
                low = ops.AdapterHeadLinear(base.x, down, on.logits)
                change = ops.AdapterHeadLinear(low, up, on.logits)
        total = Add(base, Combine(change, on))
        if not dora or scales_inputs(matrix):
            return total
        has_bias = isinstance(base, Linear) and base.bias
        return ops.AdapterScale(total, on.logits, gain, shift if has_bias else None)

    new: dict[Node, Node] = {}
    selected: set[Node] = set()  # with a row for each output
    for node in graph.nodes:
        if isinstance(node, ops.Select | ops.Pool) or not selected.isdisjoint(node.inputs):
            selected.add(node)
        on = route(node in selected)  # made first, as it must precede all that is fused with it
        new[node] = node.rewired(new)
        if isinstance(node, Linear | HeadLinear | Embed) and node in own:
            matrix = node.table if isinstance(node, Embed) else node.weight
            if isinstance(node, Linear) and matrix in tables:
                matrix = own_head(matrix)
            if matrix in wanted:  # a GPU runs the head apart, so that has its own route
                new[node] = adapted(new[node], matrix, replace(on) if node is head else on)
    return graph.rewired(new)


def is_adapter_route(route: Route | None) -> bool:
    slots = route and route.logits
    slots = slots.x if isinstance(slots, ops.Select | ops.Pool) else slots
    return isinstance(route, ops.AdapterRoute) or isinstance(slots, ops.AdapterSlot)


def holds_slots(node: Node) -> bool:
    """Whether a node's weights are those of adapters."""
    if isinstance(node, Linear):
        return is_adapter_route(node.route)
    return isinstance(node, ops.AdapterEmbed | ops.AdapterHeadLinear | ops.AdapterScale)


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

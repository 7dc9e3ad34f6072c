"""Gathers linear layers, and the small ops around them, into single passes over memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stoker.checkpoint.quantized import Quantization
from stoker.graph.lora import Term, adapter_terms
from stoker.graph.ops import Activate, Activation, Add, Glu, Graph, Linear, Node, Norm, Weight


@dataclass(frozen=True, eq=False)
class FusedLinear:
    """Linear layers of one input, format and route, as one matrix."""

    x: Node
    norm: Norm | None  # of `x`, applied first
    linears: list[Linear]
    results: list[Node]  # what it computes, side by side
    activation: Activation | None = None
    gated: bool = False  # `linears` are the gate and the values of a GLU
    residual: Node | None = None  # added last
    terms: Sequence[Term | None] = ()  # for each linear, what its adapters add

    @property
    def inputs(self) -> list[Node]:
        return [self.x] if self.residual is None else [self.x, self.residual]


def fuse_linears(
    graph: Graph, quantizations: Mapping[Weight, Quantization] = {}, *, adapters: bool = False
) -> list[Node | FusedLinear]:
    """The graph in order of execution. A node that was fused away has no other reader.

    Linear layers of one input, format and route become one matrix, but a GLU's two keep to
    themselves, so that it can be fused too. With `adapters`, a linear layer takes in its adapters.
    """
    terms = adapter_terms(graph) if adapters else {}
    taken_in = {node for term in terms.values() for node in (term.down, term.up, term.combine)}
    taken_in -= {x.x for x in graph.nodes if isinstance(x, Linear) and x not in taken_in}
    readers: defaultdict[Node, list[Node | None]] = defaultdict(list)
    readers |= {x: [None] for x in graph.outputs.values()}  # the runner reads these
    siblings: defaultdict[object, list[Linear]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
        if isinstance(node, Linear) and node not in taken_in:
            form = quantizations.get(node.weight)
            siblings[node if form and form.reordered else (node.x, node.route, form)].append(node)

    def total(linear: Linear) -> Node:
        return terms[linear].total if linear in terms else linear

    groups: defaultdict[object, list[Linear]] = defaultdict(list)
    for key, linears in siblings.items():
        totals = set(map(total, linears))
        for linear in linears:
            groups[key, _glu_among(total(linear), totals, readers)].append(linear)

    order: dict[Node, Node | FusedLinear] = {x: x for x in graph.nodes if x not in taken_in}
    for linears in groups.values():
        x = linears[0].x
        norm: Norm | None = None
        if isinstance(x, Norm) and all(isinstance(node, Linear) for node in readers[x]):
            order.pop(x, None)
            norm = x
            x = norm.x
        sums = list(map(total, linears))
        match list(dict.fromkeys(node for each in sums for node in readers[each])):
            case [Glu() as glu] if len(sums) == 2 and {glu.gate, glu.up} == {*sums}:
                pair = [linears[sums.index(each)] for each in (glu.gate, glu.up)]
                fused = FusedLinear(x, norm, pair, [glu], glu.activation, gated=True)
            case [Activate() as activate] if len(linears) == 1:
                fused = FusedLinear(x, norm, linears, [activate], activate.activation)
            case [Add() as add] if [add.right] == sums and add.left is not add.right:
                fused = FusedLinear(x, norm, linears, [add], residual=add.left)
            case _:
                fused = FusedLinear(x, norm, linears, sums)
        if terms:
            fused = replace(fused, terms=[terms.get(node) for node in fused.linears])
        for node in {*linears, *sums} - {fused.results[0]}:
            del order[node]
        order[fused.results[0]] = fused
    return list(order.values())


def _glu_among(
    node: Node, siblings: set[Node], readers: Mapping[Node, list[Node | None]]
) -> Glu | None:
    """The GLU that alone reads this node and one of its siblings, if there is one."""
    match readers[node]:
        case [Glu() as glu] if all(x in siblings and readers[x] == [glu] for x in glu.inputs):
            return glu
    return None

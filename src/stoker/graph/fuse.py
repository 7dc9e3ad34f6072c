"""Gathers linear layers, and the small ops around them, into single passes over memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from stoker.checkpoint.quantized import Quantization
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

    @property
    def inputs(self) -> list[Node]:
        return [self.x] if self.residual is None else [self.x, self.residual]


def fuse_linears(
    graph: Graph, quantizations: Mapping[Weight, Quantization] = {}
) -> list[Node | FusedLinear]:
    """The graph in order of execution. A node that was fused away has no other reader."""
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    siblings: defaultdict[object, list[Linear]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
        if isinstance(node, Linear):
            form = quantizations.get(node.weight)
            siblings[node if form and form.reordered else (node.x, node.route, form)].append(node)

    steps: dict[Node, Node | FusedLinear] = {node: node for node in graph.nodes}
    for linears in siblings.values():
        x = linears[0].x
        norm: Norm | None = None
        if isinstance(x, Norm) and all(isinstance(node, Linear) for node in readers[x]):
            steps.pop(x, None)
            norm = x
            x = norm.x
        match list(dict.fromkeys(node for linear in linears for node in readers[linear])):
            case [Glu(gate=Linear() as gate, up=Linear() as up) as glu] if {gate, up} == {*linears}:
                fused = FusedLinear(x, norm, [gate, up], [glu], glu.activation, gated=True)
            case [Activate() as activate] if len(linears) == 1:
                fused = FusedLinear(x, norm, linears, [activate], activate.activation)
            case [Add() as add] if [add.right] == linears and add.left is not add.right:
                fused = FusedLinear(x, norm, linears, [add], residual=add.left)
            case _:
                fused = FusedLinear(x, norm, linears, list(linears))
        for node in linears:
            if node is not fused.results[0]:
                del steps[node]
        steps[fused.results[0]] = fused
    return list(steps.values())

"""Gathers linear layers, and the small ops around them, into single passes over memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from stoker.graph.ops import Activation, Add, Glu, Graph, Linear, Node, Norm


@dataclass(frozen=True, eq=False)
class FusedLinear:
    """The linear layers that read one input, as one matrix."""

    x: Node
    norm: Norm | None  # of `x`, applied first
    linears: list[Linear]
    activation: Activation | None  # if set, `linears` are the gate and the values of a GLU
    residual: Node | None  # added last
    results: list[Node]  # what it computes, side by side

    @property
    def inputs(self) -> list[Node]:
        return [self.x] if self.residual is None else [self.x, self.residual]


def fuse_linears(graph: Graph) -> list[Node | FusedLinear]:
    """The graph in order of execution. A node that was fused away has no other reader."""
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)

    steps: dict[Node, Node | FusedLinear] = {node: node for node in graph.nodes}
    for x in graph.nodes:
        linears = [node for node in readers[x] if isinstance(node, Linear)]
        if not linears:
            continue
        norm = x if isinstance(x, Norm) and len(readers[x]) == len(linears) else None
        activation, residual = None, None
        results: list[Node] = list(linears)
        match list(dict.fromkeys(node for linear in linears for node in readers[linear])):
            case [Glu(gate=Linear() as gate, up=Linear() as up) as glu] if {gate, up} == {*linears}:
                linears, activation, results = [gate, up], glu.activation, [glu]
            case [Add() as add] if [add.right] == linears and add.left is not add.right:
                residual, results = add.left, [add]
        for node in [*linears, *([norm] if norm else [])]:
            if node is not results[0]:
                del steps[node]
        source = norm.x if norm else x
        steps[results[0]] = FusedLinear(source, norm, linears, activation, residual, results)
    return list(steps.values())

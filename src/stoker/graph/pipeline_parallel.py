"""Cuts a graph, between its layers, into the stages of a pipeline."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from stoker.graph.ops import (
    Attention,
    Entries,
    Graph,
    HeadLinear,
    Indexer,
    Indexing,
    Linear,
    Node,
    Receive,
    Recurrence,
    Route,
    Send,
)


class Cut(NamedTuple):
    """A place where one stage may end and the next begin."""

    position: int  # in `graph.nodes`, of the first node after it
    crossing: list[Node]  # computed before it, and read after it
    work: int  # the parameters of the matrices before it


def layer_mixers(graph: Graph) -> list[Node]:
    """One op for each layer that mixes tokens. What only feeds another such op is none."""
    inner = {x for node in graph.of_type(Recurrence) for x in node.inputs}
    return [node for node in graph.mixers if node not in inner and not isinstance(node, Indexing)]


def possible_cuts(graph: Graph) -> list[Cut]:
    """The places where a stage may end.

    Between one layer's mixer and the next, the last of the places that the fewest values cross.

    A layer that borrows a cache stays in the stage of the layer that writes it, and one that has
    no mixer stays with the layer before.
    """
    last_reader = {x: node for node in graph.nodes for x in node.inputs}
    outputs = set(graph.outputs.values())  # which the last stage gives, wherever they are made
    borrowed = {layer.borrows for layer in graph.of_type(Attention)}
    mixers = set(layer_mixers(graph))
    live: list[Node] = []
    best: list[Cut | None] = []  # after each mixer
    work = 0
    for position, node in enumerate(graph.nodes[:-1], 1):
        live = [x for x in live if x in outputs or last_reader[x] is not node]
        live += [] if _is_free(node) else [node]
        work += _work(node)
        if node in mixers:
            best.append(None)
        if not best or any(x in borrowed or isinstance(x, Route | Entries) for x in live):
            continue
        if best[-1] is None or len(live) <= len(best[-1].crossing):
            best[-1] = Cut(position, live, work)
    return [cut for cut in best[:-1] if cut]


def split_stages(graph: Graph, count: int) -> list[Graph]:
    """Stages of about equal work. There must be `count - 1` possible cuts."""
    cuts, total = possible_cuts(graph), sum(map(_work, graph.nodes))
    chosen = [Cut(0, [], 0)]
    for stages_left in range(count, 1, -1):
        aim = chosen[-1].work + (total - chosen[-1].work) / stages_left
        misses = [abs(cut.work - aim) for cut in cuts[: len(cuts) - stages_left + 2]]
        index = misses.index(min(misses))
        chosen.append(cuts[index])
        cuts = cuts[index + 1 :]
    return [_stage(graph, *ends) for ends in pairwise([*chosen, Cut(len(graph.nodes), [], total)])]


def _stage(graph: Graph, start: Cut, end: Cut) -> Graph:
    new: dict[Node, Node] = {x: Receive(x.width, isinstance(x, Indexer)) for x in start.crossing}
    for node in graph.nodes[start.position : end.position]:
        new[node] = node.rewired(new)
    sends = {f"sent {number}": Send(new[x]) for number, x in enumerate(end.crossing)}
    return replace(graph, outputs=sends) if sends else graph.rewired(new)


def _is_free(node: Node) -> bool:
    """Whether any stage can compute it from the step alone."""
    source = node.logits if isinstance(node, Route) else node
    return not source.inputs and not source.weights


def _work(node: Node) -> int:
    if not isinstance(node, Linear | HeadLinear):
        return 0
    return math.prod(node.weight.shape) * max(1, node.weight.experts)

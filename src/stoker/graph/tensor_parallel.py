"""Gives one of several tensor ranks its share of a graph.

Attention and the inside of an MLP are wide, and their columns never mix until the linear layer
that narrows them again. A rank computes only its own columns of them, multiplies those by its
share of that layer's inputs, and the ranks add up the results. Embeddings and the head are dealt
out by token. Every rank computes the rest, which is small, for itself.

Of the ops that mix tokens, only attention has a rule for its split. Every rank computes any other
whole, unless it keeps a cache: each would then hold all of that, so the model is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

from stoker.checkpoint.quantized import GROUP_MULTIPLE, Quantization
from stoker.errors import StartError
from stoker.graph import ops
from stoker.graph.ops import AllGather, AllReduce, Attention, Combine, Linear, Node, Share, Weight

Forms = Mapping[Weight, Quantization]


class Indivisible(Exception):
    """The model cannot be split this many ways. The message says what it has too few of."""


def split_tensors(
    graph: ops.Graph, forms: Forms, rank: int, ranks: int, *, by_expert: bool = False
) -> ops.Graph:
    """One tensor rank's graph.

    With `by_expert`, each rank has some whole experts instead of a slice of every one.
    """
    split = _Split(graph, forms, rank, ranks, by_expert)
    for node in graph.nodes:
        split.add(node)
    return graph.rewired({x: split.gathered(x) or split.whole[x] for x in graph.outputs.values()})


def deal(count: int, ranks: int, unit: int = 1) -> list[range] | None:
    """Even runs that start at multiples of `unit`, the longer ones last. None if one is empty."""
    units = -(-count // unit)
    bounds = [min(count, units * rank // ranks * unit) for rank in range(ranks + 1)]
    return [range(*pair) for pair in pairwise(bounds)] if units >= ranks else None


def deal_heads(layer: Attention, ranks: int) -> list[range]:
    """The query heads of each rank: those of some KV heads, or some of those of one KV head."""
    sharing = layer.num_heads // layer.num_kv_heads
    if ranks > layer.num_heads:
        raise Indivisible(f"{layer.num_heads} attention heads")
    if runs := deal(layer.num_heads, ranks, sharing):
        return runs
    return [
        range(kv_head * sharing + run.start, kv_head * sharing + run.stop)
        for kv_head, group in enumerate(deal(ranks, layer.num_kv_heads) or ())
        for run in deal(sharing, len(group)) or ()
    ]


class _Split:
    """Builds every form of a node that a reader may want. The graph keeps those that are read."""

    def __init__(
        self, graph: ops.Graph, forms: Forms, rank: int, ranks: int, by_expert: bool
    ) -> None:
        self.whole: dict[Node, Node] = {}  # all of a node's result, as every rank has it
        self._forms, self._rank, self._ranks, self._by_expert = forms, rank, ranks, by_expert
        # This rank's term of the sum that is a node's result. A reader may go on from the term and
        # leave the sum for later, but only the sole reader, since a sum may write over its term.
        self._terms: dict[Node, Node] = {}
        self._num_reads, self._routed = graph.num_reads, graph.routed
        self._divisible: set[Node] = set()  # some columns of these cost only that part of the work
        # A further plain reader of a wide node, such as an adapter, splits it like the first.
        self._first_runs: dict[Node, list[range] | None] = {}
        self._columns = cache(self._new_columns)
        self._on_route = cache(self._new_on_route)

    def add(self, node: Node) -> None:
        if node.mixes_tokens or node.cache:
            self.whole[node] = self._mixer(node)
            return
        if term := self._term(node):
            if self._num_reads[node] == 1:
                self._terms[node] = term
            self.whole[node] = AllReduce(term)
            return
        passes_through = (
            node.is_columnwise or isinstance(node, ops.Slice | Combine) or _picks_rows(node)
        )
        if isinstance(node, Linear) or (passes_through and self._divisible.issuperset(_rows(node))):
            self._divisible.add(node)
        if isinstance(node, Linear) and not node.route and self._is_wide(node.x):
            # Its inputs cannot be split where the quantisation's groups end, so its outputs are.
            wide = self.gathered(node.x) if not _attention(node.x) else None
            self.whole[node.x] = wide or self.whole[node.x]
            self.whole[node] = self.gathered(node) or node.rewired(self.whole)
        else:
            self.whole[node] = node.rewired(self.whole)

    def _mixer(self, node: Node) -> Node:
        if isinstance(node, Attention):  # never whole on one rank, which would take all its cache
            self._divisible.add(node)
            return self._gather(node, self._heads(node))
        if node.cache:
            raise StartError(
                "--tensor-parallel-size cannot split the cache of this model's "
                f"{type(node).__name__} layers: leave it at 1, and use --pipeline-parallel-size."
            )
        return node.rewired(self.whole)

    def gathered(self, node: Node) -> Node | None:
        runs = deal(node.width, self._ranks, GROUP_MULTIPLE)
        return self._gather(node, runs) if runs and node in self._divisible else None

    def _gather(self, node: Node, runs: list[range]) -> Node:
        return AllGather(self._columns(node, runs[self._rank]), tuple(map(len, runs)))

    def _is_wide(self, node: Node) -> bool:
        is_inner = isinstance(node, ops.Glu | ops.Activate) or _attention(node) is not None
        return is_inner and node in self._divisible

    def _heads(self, layer: Attention) -> list[range]:
        return [_scaled(run, layer.head_size) for run in deal_heads(layer, self._ranks)]

    def _term(self, node: Node) -> Node | None:
        match node:
            case ops.Embed() if node.ids != ops.POSITIONS:
                if runs := deal(node.table.shape[0], self._ranks, GROUP_MULTIPLE):
                    ids = runs[self._rank]
                    return replace(node, table=_share(node.table, outputs=ids), held=ids)
            case Combine(x=Linear() as down) if self._is_wide(down.x) and (
                self._by_expert or down not in self._terms
            ):
                held = deal(node.route.width, self._ranks)
                if held is None:
                    raise Indivisible(f"{node.route.width} experts in a layer")
                return self._on_route(node, held[self._rank])
            case Linear() if self._is_wide(node.x):
                first = self._first_runs.setdefault(node.x, runs := self._inputs(node))
                if runs := runs if node.weight in self._forms else first:
                    own = runs[self._rank]
                    x, weight = self._columns(node.x, own), _share(node.weight, inputs=own)
                    return self._linear_term(node, x, weight)
            case Linear() if node.route and node.x in self._terms:
                return self._linear_term(node, self._terms[node.x], node.weight)
            case Combine() | ops.Add() if all(x in self._terms for x in _rows(node)):
                terms = {x: self._terms.get(x) or self.whole[x] for x in node.inputs}
                return node.rewired(terms)
        return None

    def _linear_term(self, node: Linear, x: Node, weight: Weight) -> Node:
        bias = node.bias if self._rank == 0 else None
        return _changed(node.rewired(self.whole), x=x, weight=weight, bias=bias)

    def _inputs(self, node: Linear) -> list[range] | None:
        """Each rank's inputs of a narrowing layer, or None if its format allows no such split."""
        form = self._forms.get(node.weight)
        if form and form.reordered:
            return None
        unit = math.lcm(GROUP_MULTIPLE, form.group_size or 1) if form else GROUP_MULTIPLE
        if layer := _attention(node.x):
            runs = self._heads(layer)
            return None if form and any(run.start % unit for run in runs) else runs
        return deal(node.x.width, self._ranks, unit)

    def _new_columns(self, node: Node, columns: range) -> Node:
        if node not in self._divisible:
            return ops.Slice(self.whole[node], columns.start, columns.stop)
        if isinstance(node, ops.Slice):
            return self._columns(node.x, range(node.start, node.stop)[columns.start : columns.stop])
        if isinstance(node, Attention):
            return self._some_heads(node, columns)
        parts = (
            {} if isinstance(node, Linear) else {x: self._columns(x, columns) for x in _rows(node)}
        )
        inputs = {x: parts.get(x) or self.whole[x] for x in node.inputs}
        shares = {w: _share(w, outputs=columns) for w in node.weights if w.shape[0] == node.width}
        return _reweighted(node.rewired(inputs), shares)

    def _some_heads(self, layer: Attention, columns: range) -> Node:
        size, sharing = layer.head_size, layer.num_heads // layer.num_kv_heads
        heads = range(columns.start // size, columns.stop // size)
        kv_columns = _scaled(range(heads[0] // sharing, heads[-1] // sharing + 1), size)
        inputs = {x: self.whole[x] for x in layer.inputs}
        inputs |= {x: self._columns(x, columns) for x in (layer.queries, layer.borrows) if x}
        inputs |= {x: self._columns(x, kv_columns) for x in (layer.keys, layer.values) if x}
        shares = {layer.sinks: _share(layer.sinks, outputs=heads)} if layer.sinks else {}
        return _reweighted(layer.rewired(inputs), shares)

    def _new_on_route(self, node: Node, held: range) -> Node:
        """A node between a route and its `Combine`, for only the experts that this rank holds."""
        if isinstance(node, ops.Route):
            return _changed(node.rewired(self.whole), held=held)
        inputs = {
            x: self._on_route(x, held) if x in self._routed else self.whole[x] for x in node.inputs
        }
        shares = {w: _share(w, experts=held) for w in node.weights if w.experts}
        return _reweighted(node.rewired(inputs), shares)


def _rows(node: Node) -> list[Node]:
    return [x for x in node.inputs if not isinstance(x, ops.Route)]


def _attention(node: Node) -> Attention | None:
    node = node.inputs[0] if _picks_rows(node) else node
    return node if isinstance(node, Attention) else None


def _picks_rows(node: Node) -> bool:
    return isinstance(node, ops.Select) or (isinstance(node, ops.Pool) and node.kind == "first")


def _scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)


def _share(
    whole: Weight,
    outputs: range | None = None,
    inputs: range | None = None,
    experts: range | None = None,
) -> Weight:
    outputs, inputs = outputs or range(whole.shape[0]), inputs or range(whole.shape[-1])
    experts = experts or range(whole.experts)
    return Weight(
        whole.name,
        (len(outputs), len(inputs))[: len(whole.shape)],
        len(experts),
        share=Share(whole, outputs.start, inputs.start, experts.start),
    )


def _reweighted(node: Node, new: Mapping[Weight, Weight]) -> Node:
    changes = {
        name: new[value]
        for name, value in vars(node).items()
        if isinstance(value, Weight) and value in new
    }
    return _changed(node, **changes)


def _changed(node: Node, **changes: Any) -> Node:
    return replace(node, **changes)

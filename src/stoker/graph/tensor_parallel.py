"""Gives one of several tensor ranks its share of a graph.

Attention, a recurrence and the inside of an MLP are wide, and their heads or columns never mix
until the linear layer that narrows them again. A rank computes only its own columns of them,
multiplies those by its share of that layer's inputs, and the ranks add up the results. Embeddings
and the head are dealt out by token. Every rank computes the rest, which is small, for itself. That
includes the latent of latent attention, which all heads read, so each rank caches all of it.
It includes indexers too, so all ranks make the same choice without exchanging a score.

An op that mixes tokens is split only by a rule here. Every rank computes any other whole, unless
it keeps a cache: each would then hold all of that, so the model is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

from stoker.checkpoint.quantized import GROUP_MULTIPLE, Quantization
from stoker.errors import StartError
from stoker.graph import ops
from stoker.graph.ops import AllGather, AllReduce, Attention, Combine, Linear, Node, Share, Weight
from stoker.records import Record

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


class Heads(Record):
    """An op's heads. Consecutive ones form a group that shares some inputs, such as a KV head."""

    kind: str  # for messages
    count: int
    num_groups: int
    own: tuple[Node | Weight | None, ...]  # what has an equal part for each head
    shared: tuple[Node | None, ...]  # and for each group

    def dealt(self, ranks: int) -> list[range]:
        """The heads of each rank: those of some groups, or some of those of one group."""
        sharing = self.count // self.num_groups
        if ranks > self.count:
            raise Indivisible(f"{self.count} {self.kind} heads")
        if runs := deal(self.count, ranks, sharing):
            return runs
        return [
            range(group * sharing + run.start, group * sharing + run.stop)
            for group, members in enumerate(deal(ranks, self.num_groups) or ())
            for run in deal(sharing, len(members)) or ()
        ]


def heads_of(op: Node) -> Heads | None:
    """How an op that mixes tokens divides into heads, if it does."""
    own: tuple[Node | Weight | None, ...]
    match op:
        case Attention():
            shared = op.keys, op.rotary_keys, op.values, op.choice if op.choice_by_head else None
            own = op.queries, op.rotary_queries, op.borrows, op.sinks, op.distance_bias
            return Heads("attention", op.num_heads, op.num_kv_heads, own, shared)
        case ops.DeltaRule():
            own = op.values, op.dt, op.beta, op.a_log, op.dt_bias
            groups = op.keys.width // op.key_size
            return Heads("linear attention", op.num_heads, groups, own, (op.queries, op.keys))
        case ops.SelectiveScan():
            own = op.x, op.dt, op.a_log, op.dt_bias, op.d
            return Heads("Mamba", op.num_heads, op.b.width // op.state_size, own, (op.b, op.c))
    return None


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
        mixers = (node for node in graph.mixers if not isinstance(node, ops.Indexing))
        mixed = (x for mixer in mixers for x in mixer.inputs)
        self._mixed = {x.x if isinstance(x, ops.Select) else x for x in mixed}
        # The layers of a low rank that make these are not worth a sum as wide as all the streams.
        self._stream_gates = {x.gates for x in graph.of_type(ops.ReadStreams)}
        self._divisible: set[Node] = set()  # some columns of these cost only that part of the work
        # Each rank's columns of a node that heads have made, which can be split in no other way.
        self._head_runs: dict[Node, list[range]] = {}
        # A further plain reader of a wide node, such as an adapter, splits it like the first.
        self._first_runs: dict[Node, list[range] | None] = {}
        self._columns = cache(self._new_columns)
        self._on_route = cache(self._new_on_route)

    def add(self, node: Node) -> None:
        if node.mixes_tokens or node.cache:
            self.whole[node] = self._mixer(node)
            return
        if node in self._stream_gates:
            self.whole[node] = node.rewired(self.whole)
            return
        if term := self._term(node):
            if self._num_reads[node] == 1:
                self._terms[node] = term
            self.whole[node] = AllReduce(term)
            return
        self._note_divisible(node)
        is_narrowing = isinstance(node, Linear) and not node.route and self._is_wide(node.x)
        if isinstance(node, Linear) and is_narrowing and node.x not in self._head_runs:
            # Its inputs cannot be split where the quantisation's groups end, so its outputs are.
            self.whole[node.x] = self.gathered(node.x) or self.whole[node.x]
        if isinstance(node, ops.Norm) and node in self._mixed:  # it spans all of a token's heads
            self.whole[node.x] = self.gathered(node.x) or self.whole[node.x]
        gathered = self.gathered(node) if is_narrowing or node in self._head_runs else None
        self.whole[node] = gathered or node.rewired(self.whole)

    def _note_divisible(self, node: Node) -> None:
        if isinstance(node, Linear):
            self._divisible.add(node)
            return
        if isinstance(node, ops.HeadLinear):  # its readers ask for whole heads
            runs = self._head_runs.get(node.x, [])
            if any(run.start % node.weight.shape[1] for run in runs):  # one spans several ranks
                return
            self._divisible.add(node)
            if runs:
                self._head_runs[node] = [_matching(run, node.x.width, node.width) for run in runs]
            return
        unit, rows = _column_unit(node), _rows(node)
        if not (unit and self._divisible.issuperset(rows)):
            return
        dealt = [self._head_runs[x] for x in rows if x in self._head_runs]
        if not dealt:
            if unit == 1:
                self._divisible.add(node)
            return
        runs, *others = dealt
        fits = runs[-1].stop == node.width and not any(run.start % unit for run in runs)
        if fits and all(each == runs for each in others):
            self._divisible.add(node)
            self._head_runs[node] = runs

    def _mixer(self, node: Node) -> Node:
        """A rank keeps only the cache or the state of its own columns."""
        if heads := heads_of(node):
            runs = [_scaled(run, node.width // heads.count) for run in heads.dealt(self._ranks)]
            self._divisible.add(node)
            self._head_runs[node] = runs
            return self._gather(node, runs)
        if isinstance(node, ops.Convolution):  # its reader says which columns
            self._divisible.add(node)
            return self.gathered(node) or node.rewired(self.whole)
        if node.cache and not isinstance(node, ops.Indexing):
            raise StartError(
                "--tensor-parallel-size cannot split the cache of this model's "
                f"{type(node).__name__} layers: leave it at 1, and use --pipeline-parallel-size."
            )
        return node.rewired(self.whole)

    def gathered(self, node: Node) -> Node | None:
        runs = self._head_runs.get(node) or deal(node.width, self._ranks, GROUP_MULTIPLE)
        return self._gather(node, runs) if runs and node in self._divisible else None

    def _gather(self, node: Node, runs: list[range]) -> Node:
        return AllGather(self._columns(node, runs[self._rank]), tuple(map(len, runs)))

    def _is_wide(self, node: Node) -> bool:
        if isinstance(node, ops.Norm | ops.GroupNorm):  # which may have had to gather the heads
            return node.x in self._head_runs
        is_inner = isinstance(node, ops.Glu | ops.Activate | ops.Multiply)
        return node in self._head_runs or (is_inner and node in self._divisible)

    def _term(self, node: Node) -> Node | None:
        match node:
            case ops.Embed() if node.ids != ops.POSITIONS:
                if runs := deal(node.table.shape[0], self._ranks, GROUP_MULTIPLE):
                    ids = runs[self._rank]
                    return replace(node, table=_share(node.table, outputs=ids), held=ids)
            case Combine(x=(Linear() as down) | ops.Add(Linear() as down)) if self._is_wide(
                down.x
            ) and (self._by_expert or down not in self._terms):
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
            # The second half of an adapter, or the way back from the experts' latent space.
            case Linear() if node.x in self._terms and (node.route or isinstance(node.x, Combine)):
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
        unit = form.granule if form else GROUP_MULTIPLE
        if runs := self._head_runs.get(node.x):
            return None if form and any(run.start % unit for run in runs) else runs
        return deal(node.x.width, self._ranks, unit)

    def _new_columns(self, node: Node, columns: range) -> Node:
        # Columns that heads have made are gathered by all ranks, also by one that needs no others.
        is_by_head = isinstance(node, ops.GroupNorm | ops.Rotate) and node.x not in self._head_runs
        unit = _column_unit(node) if is_by_head else None
        takes_heads = unit and columns.start % unit == columns.stop % unit == 0
        if node not in self._divisible and not takes_heads:
            return ops.Slice(self.whole[node], columns.start, columns.stop)
        if isinstance(node, ops.Slice):
            return self._columns(node.x, range(node.start, node.stop)[columns.start : columns.stop])
        if heads := heads_of(node):
            return self._some_heads(node, heads, columns)
        if isinstance(node, ops.HeadLinear):
            own = _matching(columns, node.width, node.num_heads)
            x = self._columns(node.x, _scaled(own, node.weight.shape[1]))
            held = _scaled(own, node.weight.experts // node.num_heads)  # an adapter's has more
            return _changed(node.rewired(self.whole), x=x, weight=_share(node.weight, experts=held))
        rows = [] if isinstance(node, Linear) else _rows(node)
        parts = {x: self._columns(x, _matching(columns, node.width, x.width)) for x in rows}
        inputs = {x: parts.get(x) or self.whole[x] for x in node.inputs}
        shares = {w: _share(w, outputs=columns) for w in node.weights if w.shape[0] == node.width}
        return _reweighted(node.rewired(inputs), shares)

    def _some_heads(self, node: Node, heads: Heads, columns: range) -> Node:
        own = _matching(columns, node.width, heads.count)
        groups = _matching(own, heads.count, heads.num_groups)
        inputs, shares = {x: self.whole[x] for x in node.inputs}, {}
        for x in heads.own:
            if isinstance(x, Node):
                inputs[x] = self._columns(x, _scaled(own, x.width // heads.count))
            elif x:
                shares[x] = _share(x, outputs=_scaled(own, x.shape[0] // heads.count))
        for x in filter(None, heads.shared):
            inputs[x] = self._columns(x, _scaled(groups, x.width // heads.num_groups))
        return _reweighted(node.rewired(inputs), shares)

    def _new_on_route(self, node: Node, held: range) -> Node:
        """A node between a route and its `Combine`, for only the experts that this rank holds."""
        if isinstance(node, ops.Route) and not isinstance(node, ops.AdapterRoute):
            return _changed(node.rewired(self.whole), held=held)
        inputs = {
            x: self._on_route(x, held) if x in self._routed else self.whole[x] for x in node.inputs
        }
        if isinstance(node, Linear) and isinstance(node.route, ops.AdapterRoute):
            held = _scaled(held, node.route.width // node.route.logits.width)
        shares = {w: _share(w, experts=held) for w in node.weights if w.experts}
        return _reweighted(node.rewired(inputs), shares)


def _rows(node: Node) -> list[Node]:
    """The inputs whose columns go with the node's own."""
    if isinstance(node, ops.Rotate | ops.AdapterScale):
        return [node.x]
    return [x for x in node.inputs if not isinstance(x, ops.Route)]


def _column_unit(node: Node) -> int | None:
    """The width of the runs of columns that an op computes apart, or None if it mixes them all."""
    match node:
        case ops.GroupNorm():
            return node.group_size
        case ops.Rotate():
            return node.head_size
        case ops.Multiply() if node.factors.width > 1:
            return node.width // node.factors.width
        case ops.Multiply() | ops.Slice() | Combine() | ops.Select() | ops.Pool(kind="first"):
            return 1
    return 1 if node.is_columnwise else None


def _matching(run: range, count: int, groups: int) -> range:
    """The groups that a run touches, where `count` things form so many equal groups."""
    return range(run.start * groups // count, -(-run.stop * groups // count))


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
        per_head=whole.per_head,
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

"""A head that is tied to the table of tokens, in a checkpoint that may store it all the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from stoker.checkpoint.tensors import TensorInfo
from stoker.graph.ops import Embed, Graph, Linear, Node, Weight
from stoker.graph.roles import own_head, tied_table
from stoker.weights import stored

CODE_PARTS = ("weight", "weight_packed", "qweight")  # a matrix has one of these in any format


class Tie(NamedTuple):
    """The tensor of each end, or None where the checkpoint has none."""

    table: str | None
    head: str | None


def stored_tie(graph: Graph, tensors: Mapping[str, TensorInfo]) -> Tie:
    """Which tensors a checkpoint has for the two ends of a tied matrix."""

    def tensor_of(weight: Weight) -> str | None:
        spellings = (each for at in graph.prefixes for each in stored.spellings(weight, at))
        names = (stored.part_name(each, part) for each in spellings for part in CODE_PARTS)
        return next((name for name in names if name in tensors), None)

    table = tied_table(graph)
    return Tie(tensor_of(table), tensor_of(own_head(table))) if table else Tie(None, None)


def untied(graph: Graph) -> Graph:
    """The head gets a matrix of its own."""
    return _with_ends(graph, table := _table(graph), own_head(table))


def tied_to_head(graph: Graph) -> Graph:
    """Both ends are the matrix that is stored as the head."""
    table = _table(graph)
    either = replace(table, alternative=own_head(table))
    return _with_ends(graph, either, either)


def _table(graph: Graph) -> Weight:
    table = tied_table(graph)
    assert table is not None
    return table


def _with_ends(graph: Graph, table: Weight, head: Weight) -> Graph:
    old = _table(graph)

    def change(node: Node, copy: Node) -> Node:
        if isinstance(copy, Embed) and copy.table == old:
            return replace(copy, table=table)
        if isinstance(copy, Linear) and copy.weight == old:
            return replace(copy, weight=head)
        return copy

    return graph.mapped(change)

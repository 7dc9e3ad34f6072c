"""The ops by which ranks pass rows to each other."""

from __future__ import annotations

from stoker.graph.ops.node import Node


class Exchange(Node):
    """Rows that pass between ranks. Those concerned meet the same exchanges in the same order."""


class AllReduce(Exchange):
    """The sum of `x` over the tensor ranks of this stage."""

    x: Node


class AllGather(Exchange):
    """The `x` of each tensor rank of this stage, side by side."""

    x: Node
    widths: tuple[int, ...]

    def _width(self) -> int:
        return sum(self.widths)


class Send(Exchange):
    """To the same tensor rank of the next stage. Nothing reads its result."""

    x: Node


class Receive(Exchange):
    """A row for each token, from the stage before."""

    columns: int
    is_choice: bool = False  # an `Indexer`'s whole numbers, which no type of 16 bits can hold

    def _width(self) -> int:
        return self.columns

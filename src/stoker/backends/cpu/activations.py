"""Gives each node's rows a place, and hands the place on once its last reader has run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.backends.cpu import abi
from stoker.backends.cpu.memory import Arena, round_up
from stoker.backends.cpu.weights import PANEL, STRIP
from stoker.contracts.runner import StepLimits
from stoker.graph.ops import Node


class Height(NamedTuple):
    """How many rows a node has in a step."""

    per_output: bool = False  # rows for each output of a step, not for each token
    repeat: int = 1  # how many for each


@dataclass
class Buffer:
    """Memory for the rows of one node, or of several side by side."""

    address: int
    stride: int
    height: Height
    pending_reads: int = 0

    def rows(self, width: int, first_column: int = 0) -> Any:
        return abi.Rows(self.address + 4 * first_column, width, self.stride, *self.height)


class Activations:
    """The plan of the activations' memory, made while the ops are lowered in order."""

    def __init__(self, address: int, limits: StepLimits, reads: Iterable[Node]) -> None:
        self.arena = Arena(address)
        self._limits, self._reads = limits, Counter(reads)
        self._homes: dict[Node, tuple[Buffer, int]] = {}  # with the node's first column
        self._free: defaultdict[tuple[int, Height], list[Buffer]] = defaultdict(list)

    def rows(self, node: Node | None) -> Any:
        if node is None:
            return abi.Rows()
        buffer, column = self._homes[node]
        return buffer.rows(node.width, column)

    def height(self, node: Node) -> Height:
        return self._homes[node][0].height

    def most_rows(self, height: Height) -> int:
        limits = self._limits
        return (limits.max_outputs if height.per_output else limits.max_tokens) * height.repeat

    def new_rows(self, node: Node, height: Height) -> Any:
        self.house(node, self.buffer(node.width, height), 0)
        return self.rows(node)

    def buffer(self, width: int, height: Height) -> Buffer:
        # The extra cache line is room for a vector past the end, and it keeps rows from all
        # falling into the same cache sets.
        stride = round_up(width, PANEL) + STRIP
        if free := self._free[stride, height]:
            return free.pop()
        return Buffer(self.arena.take(4 * self.most_rows(height) * stride), stride, height)

    def house(self, node: Node, buffer: Buffer, column: int) -> None:
        self._homes[node] = buffer, column
        buffer.pending_reads += self._reads[node]

    def house_within(self, node: Node, whole: Node, first_column: int) -> None:
        buffer, column = self._homes[whole]
        self.house(node, buffer, column + first_column)

    def finish_reading(self, node: Node) -> None:
        buffer, _ = self._homes[node]
        buffer.pending_reads -= 1
        if buffer.pending_reads == 0:
            self.release(buffer)

    def release(self, buffer: Buffer) -> None:
        self._free[buffer.stride, buffer.height].append(buffer)

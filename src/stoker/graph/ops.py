"""The ops that a model is made of.

A node is an op and also its result: a matrix with one row for each token and `width` columns.
Nodes hold their inputs and name the weights they expect, so building one reads no tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

Activation = Literal["silu"]


@dataclass(frozen=True)
class Weight:
    name: str  # in the checkpoint
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    # A node is made after its inputs, so this orders any graph.
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @property
    def inputs(self) -> list[Node]:
        return [value for value in vars(self).values() if isinstance(value, Node)]

    @property
    def weights(self) -> list[Weight]:
        return [value for value in vars(self).values() if isinstance(value, Weight)]

    def rewired(self, new: Mapping[Node, Node]) -> Node:
        """A copy that reads `new[x]` wherever this node reads an `x` that is in `new`."""
        changes: dict[str, Any] = {
            name: new[value]
            for name, value in vars(self).items()
            if isinstance(value, Node) and value in new
        }
        return replace(self, **changes)

    def __post_init__(self) -> None:
        _ = self.width  # now, while the inputs have theirs, rather than by deep recursion later


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Node):
    table: Weight  # [vocabulary, width]

    @cached_property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Node):
    """`x / sqrt(mean(x²) + eps) * weight`"""

    x: Node
    weight: Weight
    eps: float


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Node):
    x: Node
    weight: Weight  # [width, x.width]
    bias: Weight | None = None

    @cached_property
    def width(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False, repr=False)
class Glu(Node):
    """`activation(gate) * up`"""

    gate: Node
    up: Node
    activation: Activation


@dataclass(frozen=True, eq=False, repr=False)
class Add(Node):
    left: Node
    right: Node


@dataclass(frozen=True, eq=False, repr=False)
class Rotation(Node):
    """The cosines of `position * frequencies`, then the sines, all times `magnitude`."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """Causal attention over the sequence's cached keys and values, this step's included.

    Each query and key head is first normalised, if it has a norm, and then rotated: dimension `i`
    pairs with `i + head_size / 2`.
    """

    queries: Node
    keys: Node
    values: Node
    rotation: Rotation
    head_size: int
    scale: float
    window: int | None = None
    query_norm: Weight | None = None
    key_norm: Weight | None = None
    eps: float = 0.0

    @property
    def num_heads(self) -> int:
        return self.queries.width // self.head_size

    @property
    def num_kv_heads(self) -> int:
        return self.keys.width // self.head_size


@dataclass(frozen=True, eq=False, repr=False)
class Select(Node):
    """Keeps only the rows of the tokens that a step wants logits for."""

    x: Node


def ancestry(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, inputs first."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True)
class Graph:
    logits: Node
    max_context: int  # what the model was made for
    harmless: tuple[str, ...] = ()  # shell patterns for tensors that a checkpoint may have in vain

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestry([self.logits])

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in self.nodes for weight in node.weights))

    @property
    def attentions(self) -> list[Attention]:
        return [node for node in self.nodes if isinstance(node, Attention)]

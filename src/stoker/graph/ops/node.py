"""What every op has: its inputs, its weights and the traits that passes ask for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from typing import Any, ClassVar

from stoker.contracts.cache import CacheSpec
from stoker.graph.ops.weights import Weight
from stoker.records import Frozen


class Node(Frozen):
    """An op and its result. Passes ask for the traits below, and an op overrides those it has."""

    # Whether a token's row depends on other tokens' rows. It must then be computed for all.
    mixes_tokens: ClassVar[bool] = False
    # Whether each column depends on that column of the inputs alone, so that ranks may split it.
    is_columnwise: ClassVar[bool] = False

    # A node is made after its inputs, so this orders any graph.
    serial: int = field(default_factory=itertools.count().__next__, init=False)
    inputs: list[Node] = field(init=False)
    width: int = field(init=False)

    def __post_init__(self) -> None:
        inputs = [value for value in vars(self).values() if isinstance(value, Node)]
        object.__setattr__(self, "inputs", inputs)
        object.__setattr__(self, "width", self._width())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.serial}>"  # its fields would spell out the graph

    def _width(self) -> int:
        return self.inputs[0].width

    @property
    def cache(self) -> CacheSpec | None:
        """The state that it writes in one step to read in later ones."""
        return None

    def cached_values(self, head_multiple: int = 1) -> int:
        """How many values its `cache` has, with heads padded to this multiple.

        That is in a page if the cache is paged, and else for a sequence, in float32.
        """
        return 0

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


def ancestry(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, inputs first."""
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

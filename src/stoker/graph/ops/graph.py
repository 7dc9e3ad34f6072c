"""A whole model: its outputs, and the nodes that lead to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from stoker.contracts.batch import LOGITS
from stoker.contracts.cache import CacheSpec
from stoker.graph.ops.exchanges import Send
from stoker.graph.ops.node import Node, ancestry
from stoker.graph.ops.rows import POSITIONS, Chosen, Combine, Embed, Input, IntInput, Route
from stoker.graph.ops.weights import Weight
from stoker.records import Frozen

Op = TypeVar("Op", bound=Node)


class Graph(Frozen):
    """A model, or one rank's part of it: its outputs and all the nodes that they depend on.

    A token is sampled from the output called `LOGITS`, and any other is returned in
    `Sample.outputs`. The outputs of a pipeline's stage before the last are all `Send` nodes.
    """

    outputs: Mapping[str, Node]
    max_context: int  # what the model was made for
    harmless: tuple[str, ...] = ()  # shell patterns for tensors that a checkpoint may have in vain
    # What a checkpoint may have in place of the `model.` that starts a name, the published first.
    prefixes: tuple[str, ...] = ("model.",)
    notices: tuple[str, ...] = ()  # sentences for the user, such as which parts are left out
    page_groups: tuple[CacheSpec, ...] = ()  # given where several ranks must agree on them
    whole_spans: bool = False  # each span is a whole sequence, so no cache outlasts its layer

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestry(self.outputs.values())

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in self.nodes for weight in node.weights))

    @cached_property
    def inputs(self) -> dict[str, int | None]:
        """The named inputs, each with the width of its rows, or None for integers."""
        fields = (value for node in self.nodes for value in vars(node).values())
        integers = (each.name for each in fields if isinstance(each, IntInput) and each.name)
        return {node.name: node.width for node in self.of_type(Input)} | dict.fromkeys(integers)

    @property
    def logits(self) -> Node | None:
        return self.outputs.get(LOGITS)

    @property
    def returned(self) -> dict[str, Node]:
        """The outputs whose rows a runner gives back with its samples."""
        outputs = self.outputs.items()
        return {name: x for name, x in outputs if name != LOGITS and not isinstance(x, Send)}

    @cached_property
    def num_reads(self) -> Counter[Node]:
        """How often each node's result is needed: by other nodes, and as an output."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.outputs.values()])

    def rewired(self, new: Mapping[Node, Node]) -> Graph:
        """A copy that ends in `new[x]` for each output `x` that is in `new`."""
        return replace(self, outputs={name: new.get(x, x) for name, x in self.outputs.items()})

    def mapped(self, change: Callable[[Node, Node], Node]) -> Graph:
        """A copy with `change(node, copy)` for each node, whose `copy` reads the changed inputs."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(node, node.rewired(new))
        return self.rewired(new)

    @property
    def mixers(self) -> list[Node]:
        """The ops that mix tokens: one or a few for each layer."""
        return [node for node in self.nodes if node.mixes_tokens]

    @cached_property
    def routed(self) -> set[Node]:
        """The routes, and the nodes that have a row for each token and chosen expert."""
        found: set[Node] = set()
        for node in self.nodes:
            inherits = not isinstance(node, Chosen | Combine) and not found.isdisjoint(node.inputs)
            if isinstance(node, Route) or inherits:
                found.add(node)
        return found

    def of_type(self, kind: type[Op]) -> list[Op]:
        return [node for node in self.nodes if isinstance(node, kind)]

    @property
    def vocab_size(self) -> int:
        """Of the tokens that go in."""
        return self.logits.width if self.logits else self.of_type(Embed)[0].table.shape[0]

    @property
    def has_position_table(self) -> bool:
        """If so, no sequence can be longer than `max_context`, whatever the user allows."""
        return any(node.ids == POSITIONS for node in self.of_type(Embed))

"""The ops that only LoRA's slots need. `graph/lora.py` puts them into a model.

`slots` is an `AdapterSlot`, or its rows for the outputs. Slot 0 has no adapter. Where a weight
has a copy for each other slot and for each expert or head, the slots of one expert are adjacent.
"""

from __future__ import annotations

from stoker.graph.ops.node import Node
from stoker.graph.ops.rows import Embed, HeadLinear, Route
from stoker.graph.ops.weights import Weight


class AdapterEmbed(Embed):
    """Its table has an expert for each adapter. The row of a token without one is arbitrary."""


class AdapterRoute(Route, kw_only=True):
    """Sends each choice of the route `logits` on to that expert's copy for the token's adapter.

    It chooses nothing, and has no `Combine`. A product on it is only read by the next such, or
    added to the experts' own, and adds nothing to a token without an adapter.
    """

    slots: Node

    def _width(self) -> int:
        assert isinstance(self.logits, Route)
        return len(self.logits.held or range(self.logits.width)) * num_adapters(self.slots)


class AdapterHeadLinear(HeadLinear):
    """Each head has a matrix for each adapter. The row of a token without one is arbitrary."""

    slots: Node

    @property
    def num_heads(self) -> int:
        return self.weight.experts // num_adapters(self.slots)


class AdapterScale(Node):
    """`x * gain + shift` by the token's adapter, or `x` without one: DoRA's magnitudes."""

    is_columnwise = True

    x: Node
    slots: Node
    gain: Weight  # with an expert for each adapter, like the next
    shift: Weight | None = None


def num_adapters(slots: Node) -> int:
    return slots.width - 1

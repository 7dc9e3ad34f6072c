"""Spreads the tower's work on one tile over as many turns as its arithmetic takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker.graph.ops import Attention, Linear, Node, Pool
from stoker.models.multimodal import Tower

if TYPE_CHECKING:
    from stoker.backends.base import Slices

LEAST_ROWS = 48  # fewer would spend their time on reading the weights and the keys


class TowerCosts:
    """The arithmetic for one patch in each stage of `Slices`, in tokens of the decoder."""

    def __init__(self, tower: Tower, token_flops: int) -> None:
        self._window, self._token_flops = (tower.window * tower.cell) ** 2, token_flops
        self._layers: list[Attention | None] = [None]
        self._matrices = [0.0]
        pooled: set[Node] = set()
        for node in tower.graph.nodes:
            if isinstance(node, Pool) or not pooled.isdisjoint(node.inputs):
                pooled.add(node)
            if isinstance(node, Attention):
                self._layers.append(node)
                self._matrices.append(0)
            elif isinstance(node, Linear):
                patches = tower.cell**2 if node in pooled else 1
                self._matrices[-1] += 2 * math.prod(node.weight.shape) / patches

    def of(self, num_patches: int) -> list[float]:
        """In a tile of this size."""

        def attention(layer: Attention | None) -> int:
            if layer is None:
                return 0
            return layer.flops_per_key * (self._window if layer.first_key else num_patches)

        stages = zip(self._matrices, self._layers, strict=True)
        return [(flops + attention(layer)) / self._token_flops for flops, layer in stages]


class Progress:
    """One tile's way through the tower."""

    def __init__(self, slices: Slices, costs: Sequence[float], num_patches: int, cell: int) -> None:
        self.slices, self._costs, self._num_patches = slices, costs, num_patches
        self._unit = -(-LEAST_ROWS // cell**2) * cell**2 if slices.splits_rows else num_patches
        self._stage = self._row = 0

    @property
    def is_done(self) -> bool:
        return self._stage == len(self._costs)

    def spend(self, tokens: float) -> None:
        """Run what so many of the decoder's tokens pay for, and at least one piece."""
        least = self._unit
        while not self.is_done:
            cost, count = self._costs[self._stage], self._num_patches - self._row
            if count * cost > tokens:
                count = min(count, max(least, int(tokens / cost) // self._unit * self._unit))
            if count == 0:
                return
            self.slices.run(self._stage, range(self._row, self._row + count))
            tokens, least = tokens - count * cost, 0
            finished, self._row = divmod(self._row + count, self._num_patches)
            self._stage += finished

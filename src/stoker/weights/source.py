"""Where a backend gets the values of its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from stoker.checkpoint.quantized import Quantized
from stoker.checkpoint.tensors import Tensor
from stoker.graph.ops import Weight

Progress = Callable[[int], object]  # called with each further number of parameters loaded
# By a weight of the whole model and its expert (or 0): as a `WeightSource` would read that.
WeightValues = Mapping[tuple[Weight, int], Tensor | Quantized]


class WeightSource(Protocol):
    """A checkpoint, random values or an update, read one weight at a time."""

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        """In the weight's own shape, with each row contiguous.

        A plain tensor may have any type of float, and the backend converts it. One for a weight
        that the spec quantises is for the backend to quantise.
        """

    def release(self) -> None:
        """Says that what was read so far has been used, and need not stay in memory."""

"""A model that is ready to run: a list of calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stoker.backends.torch.device.inputs import Inputs
from stoker.graph.ops import Node

Values = dict[Node, Any]  # tensors of [rows, width], but for a route
Function = Callable[..., Any]  # of the step's `Inputs` and of what the instruction reads


class Call(NamedTuple):
    function: Function
    reads: list[Node]
    writes: list[Node]
    frees: list[Node]


def run(calls: Sequence[Call], inputs: Inputs | None, values: Values) -> Values:
    """Leaves in `values` what later calls need."""
    for function, arguments, results, frees in calls:
        found = function(inputs, *[values[node] for node in arguments])
        values.update(zip(results, found if len(results) > 1 else [found], strict=True))
        for node in frees:
            del values[node]
    return values

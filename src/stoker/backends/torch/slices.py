"""Runs a tower's step a layer at a time. What it has computed stays on the device in between."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stoker.backends.torch.body import Body
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows
from stoker.backends.torch.program import Values, run
from stoker.contracts.batch import Span
from stoker.graph.ops import Attention, Graph


class TorchSlices:
    """The `Slices` of a bound program. Even of the largest picture, a GPU's layer is short."""

    splits_rows = False

    def __init__(self, hardware: Hardware, graph: Graph, body: Body, span: Span) -> None:
        calls, rows = body.calls, BatchRows([span])
        starts = [at for at, call in enumerate(calls) if isinstance(call.writes[0], Attention)]
        self._stages = [calls[start:end] for start, end in pairwise([0, *starts, len(calls)])]
        self._hardware, self._returned = hardware, graph.returned
        self._values: Values = {}
        with hardware.running():
            body.fill(rows, rows.shape)
            self._inputs = body.read(rows.shape)

    def run(self, stage: int, rows: range) -> None:
        with self._hardware.running():
            run(self._stages[stage], self._inputs, self._values)

    def outputs(self) -> Mapping[str, NDArray[np.float32]]:
        with self._hardware.running():
            found = self._returned.items()
            return {name: self._values[node].float().cpu().numpy() for name, node in found}

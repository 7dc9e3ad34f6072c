"""The first half of a step: all that comes before the model's head."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from torch import Tensor

from stoker.backends.torch.cuda_graphs import CudaGraphs
from stoker.backends.torch.extras import ExtraBuffer
from stoker.backends.torch.inputs import BatchRows, InputBuffer, Inputs, Shape
from stoker.backends.torch.program import Call, Values, run


class Hidden(NamedTuple):
    """What a step's body leaves, with a row for each output."""

    values: Values
    last_tokens: Tensor  # that the rows came from


class Body(NamedTuple):
    """A program's body, with the buffers that it reads. Those may be changed after `fill`."""

    calls: list[Call]
    graphs: CudaGraphs
    inputs: InputBuffer
    extras: ExtraBuffer | None

    def fill(self, rows: BatchRows, shape: Shape) -> None:
        self.inputs.fill(rows, shape)
        if self.extras:
            self.extras.fill(rows)

    def run(self, shape: Shape) -> Hidden:
        return self.graphs.run(partial(self._forward, shape), shape)

    def read(self, shape: Shape) -> Inputs:
        inputs = self.inputs.read(shape)
        return inputs._replace(extras=self.extras.read(inputs, shape)) if self.extras else inputs

    def _forward(self, shape: Shape) -> Hidden:
        inputs = self.read(shape)
        last_tokens = inputs.token_ids.index_select(0, inputs.output_rows)
        return Hidden(run(self.calls, inputs, {}), last_tokens)

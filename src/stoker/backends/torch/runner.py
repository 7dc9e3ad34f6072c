"""Launches a step without waiting for the device, and collects it later."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.named import with_outputs
from stoker.backends.torch.cuda_graphs import CudaGraphs
from stoker.backends.torch.extras import ExtraBuffer
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows, InputBuffer, Shape
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.model_memory import ModelMemory
from stoker.backends.torch.outputs import PendingSamples
from stoker.backends.torch.program import Call, run
from stoker.backends.torch.tail import Hidden, Tail
from stoker.contracts.batch import TAP, Batch, Sample
from stoker.contracts.runner import Tag
from stoker.graph.spec import ModelSpec
from stoker.weights.source import WeightValues


class _Launched(NamedTuple):
    """A step in flight. Its results are on their way to the host until `wait` returns."""

    wait: Callable[[], None]
    pending: PendingSamples | None
    outputs: dict[str, Tensor]
    taps: Tensor | None


class TorchRunner:
    """The `Overlapping` runner of a bound program, whose halves are its body and its `Tail`."""

    def __init__(
        self,
        spec: ModelSpec,
        hardware: Hardware,
        ops: KernelSet,
        calls: tuple[list[Call], list[Call]],
        inputs: InputBuffer,
        graphs: CudaGraphs,
        memory: ModelMemory,
        head: TorchRunner | None = None,  # of a draft head
    ) -> None:
        self.head = head
        self._spec, self._hardware, self._memory = spec, hardware, memory
        self._body, self._inputs, self._graphs = calls[0], inputs, graphs
        self._tail = Tail(spec, hardware, ops, calls[1], graphs)
        self._begun: tuple[BatchRows, Hidden, Tensor | None] | None = None
        self._extras = ExtraBuffer(hardware, spec) if ExtraBuffer.is_needed(spec) else None
        self._tap = spec.graph.returned.get(TAP)
        self._taps: Tensor | None = None
        self._in_flight: deque[_Launched] = deque()

    def submit(self, batch: Batch) -> None:
        with self._hardware.running():
            self._finish(*self._begin(BatchRows(batch)))

    def begin(self, batch: Batch) -> None:
        with self._hardware.running():
            self._begun = self._begin(BatchRows(batch))

    def finish(self, batch: Batch) -> None:
        assert self._begun is not None
        (before, (values, last_tokens), taps), self._begun = self._begun, None
        rows = BatchRows(batch)
        with self._hardware.running():
            if 0 < len(rows.outputs) < len(before.outputs):
                kept = self._hardware.upload(rows.outputs_among(before)).view(torch.int64)
                values = {node: value[kept] for node, value in values.items()}
                last_tokens = last_tokens[kept]
            self._finish(rows, Hidden(values, last_tokens), taps)

    def collect(self) -> list[Sample]:
        wait, pending, outputs, self._taps = self._in_flight.popleft()
        wait()
        samples = pending.samples() if pending else []
        return with_outputs(samples, {name: rows.numpy() for name, rows in outputs.items()})

    def taps(self) -> NDArray[np.float32]:
        assert self._taps is not None
        return self._taps.numpy()

    def write(self, values: WeightValues) -> None:
        self._memory.write(values)

    def forget_weights(self) -> None:
        self._memory.forget_weights()

    def sleep(self, tags: Collection[Tag]) -> None:
        for runner in filter(None, [self, self.head]):
            runner._graphs.forget()
        self._memory.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        was_awake = self._memory.is_awake
        self._memory.wake(tags)
        if self._memory.is_awake and not was_awake:
            self.capture_ahead()

    def capture_ahead(self) -> None:
        """Runs the shapes that are not to wait for their first step, on nothing but padding."""
        for runner in filter(None, [self, self.head]):
            for shape in runner._graphs.shapes_ahead():
                with self._hardware.running():
                    runner._tail.capture(runner._run_body(BatchRows([]), shape), shape.outputs)

    def close(self) -> None:
        if self.head:
            self.head.close()
        if self._body:
            self._hardware.trim()  # which waits, as nothing may go while it is in use
            self._body, self._begun = [], None
            del self._tail, self._inputs, self._extras, self._graphs, self._memory
            self._hardware.trim()

    def _begin(self, rows: BatchRows) -> tuple[BatchRows, Hidden, Tensor | None]:
        hidden, taps = self._run_body(rows, self._graphs.padded(rows.shape)), None
        if self._tap:
            taps = self._hardware.download(hidden.values[self._tap][: len(rows.spans)].float())
        return rows, hidden, taps

    def _run_body(self, rows: BatchRows, shape: Shape) -> Hidden:
        self._inputs.fill(rows, shape)
        if self._extras:
            self._extras.fill(rows)
        return self._graphs.run(partial(self._forward, shape), shape)

    def _forward(self, shape: Shape) -> Hidden:
        inputs = self._inputs.read(shape)
        if self._extras:
            inputs = inputs._replace(extras=self._extras.read(inputs, shape))
        last_tokens = inputs.token_ids.index_select(0, inputs.output_rows)
        return Hidden(run(self._body, inputs, {}), last_tokens)

    def _finish(self, rows: BatchRows, hidden: Hidden, taps: Tensor | None) -> None:
        pending, outputs = self._tail.launch(rows, hidden) if len(rows.outputs) else (None, {})
        if pending and self._spec.limits.async_scheduling:
            self._inputs.keep_sampled(pending.on_device)
        self._in_flight.append(_Launched(self._hardware.mark(), pending, outputs, taps))

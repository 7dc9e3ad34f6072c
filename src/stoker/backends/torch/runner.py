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
from stoker.backends.torch.program import Call, Values, run
from stoker.backends.torch.sampler_inputs import SamplerBuffer, SamplerStep
from stoker.contracts.batch import TAP, Batch, Sample
from stoker.contracts.runner import Tag
from stoker.graph.spec import ModelSpec
from stoker.weights.source import WeightValues

Hidden = tuple[Values, Tensor]  # what the head reads, and the token that each row came from


class _Launched(NamedTuple):
    """A step in flight. Its results are on their way to the host until `wait` returns."""

    wait: Callable[[], None]
    pending: PendingSamples | None
    outputs: dict[str, Tensor]
    taps: Tensor | None


class TorchRunner:
    """The `Overlapping` runner of a bound program.

    A step is two CUDA graphs: the body, and the head with the sampler. So the second is padded by
    its own few rows, and can wait for a grammar's masks while the first runs. It keeps nothing but
    tokens, and so a step that wants more launches its head and sampler one by one.
    """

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
        self._spec, self._hardware, self._ops, self._memory = spec, hardware, ops, memory
        (self._body, self._tail), self._inputs, self._graphs = calls, inputs, graphs
        logits = spec.graph.logits
        self._sampler = SamplerBuffer(hardware, spec.limits, logits.width) if logits else None
        self._head_reads = {node for call in self._tail for node in call.reads}
        self._head_reads |= {logits} if logits else set()
        self._head_inputs: Values = {}  # where the head's graphs find them
        self._begun: tuple[BatchRows, Hidden, Tensor | None] | None = None
        self._extras = ExtraBuffer(hardware, spec) if ExtraBuffer.is_needed(spec) else None
        self._returned = spec.graph.returned
        self._tap = self._returned.pop(TAP, None)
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
            self._finish(rows, (values, last_tokens), taps)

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
                    values, last_tokens = runner._run_body(rows := BatchRows([]), shape)
                    if runner._sampler and not runner._returned:
                        runner._sampler.fill(
                            runner._sampler.encode(rows), shape.outputs, last_tokens
                        )
                        runner._replay_head(values, 0, shape.outputs)

    def close(self) -> None:
        if self.head:
            self.head.close()
        if self._body:
            self._hardware.trim()  # which waits, as nothing may go while it is in use
            self._body, self._tail = [], []
            del self._inputs, self._extras, self._sampler, self._head_inputs, self._begun
            del self._graphs, self._memory
            self._hardware.trim()

    def _begin(self, rows: BatchRows) -> tuple[BatchRows, Hidden, Tensor | None]:
        hidden, taps = self._run_body(rows, self._graphs.padded(rows.shape)), None
        if self._tap:
            taps = self._hardware.download(hidden[0][self._tap][: len(rows.spans)].float())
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
        return run(self._body, inputs, {}), inputs.token_ids.index_select(0, inputs.output_rows)

    def _finish(self, rows: BatchRows, hidden: Hidden, taps: Tensor | None) -> None:
        pending, outputs = self._run_head(rows, *hidden) if len(rows.outputs) else (None, {})
        self._in_flight.append(_Launched(self._hardware.mark(), pending, outputs, taps))

    def _run_head(
        self, rows: BatchRows, values: Values, last_tokens: Tensor
    ) -> tuple[PendingSamples | None, dict[str, Tensor]]:
        """Starts sending the samples and the other outputs to the host."""
        count, sampler, spec = len(rows.outputs), self._sampler, self._spec
        if sampler is None:
            return None, self._launch_head(values, count)[1] if self._returned else {}
        step = sampler.encode(rows)
        size = (
            None if step.wanted.logprobs or self._returned else self._graphs.padded_outputs(count)
        )
        params = sampler.fill(step, size or count, last_tokens)
        if size and params is sampler.read(size):
            return self._send(step, self._replay_head(values, count, size)), {}
        values, outputs = self._launch_head(
            self._fixed(values, count) if size else values, size or count
        )
        assert spec.graph.logits is not None
        sampled = self._ops.sample(logits := values[spec.graph.logits], params)
        pending = self._send(step, sampled.tokens)
        if step.wanted.logprobs:
            pending.add_logprobs(logits, params, sampled, spec.logprobs_mode)
        return pending, outputs

    def _launch_head(self, values: Values, size: int) -> tuple[Values, dict[str, Tensor]]:
        values = run(self._tail, None, {node: value[:size] for node, value in values.items()})
        download = self._hardware.download
        return values, {name: download(values[x].float()) for name, x in self._returned.items()}

    def _fixed(self, values: Values, count: int) -> Values:
        """The head's inputs at addresses that never change. Padding rows are earlier steps'."""
        for node in self._head_reads & values.keys():
            value, most = values[node], self._spec.limits.max_outputs
            if (fixed := self._head_inputs.get(node)) is None:
                fixed = self._head_inputs[node] = value.new_zeros(most, *value.shape[1:])
            fixed[:count] = value[:count]
        return self._head_inputs

    def _replay_head(self, values: Values, count: int, size: int) -> Tensor:
        """The tokens of so many rows, padded to `size`, once the sampler's buffer is filled."""
        sampler, logits, fixed = self._sampler, self._spec.graph.logits, self._fixed(values, count)

        def sample() -> Tensor:
            assert sampler and logits
            sampled = self._ops.sample(
                self._launch_head(fixed, size)[0][logits], sampler.read(size)
            )
            tokens: Tensor = sampled.tokens
            return tokens

        return self._graphs.run(sample, size)

    def _send(self, step: SamplerStep, tokens: Tensor) -> PendingSamples:
        tokens = tokens[: len(step.rows.outputs)]
        if self._spec.limits.async_scheduling:
            self._inputs.keep_sampled(tokens)
        return PendingSamples(self._hardware, step, tokens)

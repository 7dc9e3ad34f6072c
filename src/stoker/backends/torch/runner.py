"""Launches a step without waiting for the device, and collects it later."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.named import with_outputs
from stoker.backends.torch.body import Body, Hidden
from stoker.backends.torch.cuda_graphs import CudaGraphs
from stoker.backends.torch.extras import ExtraBuffer
from stoker.backends.torch.guesser import Guesser, HeadGuesser
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows, InputBuffer
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.model_memory import ModelMemory
from stoker.backends.torch.outputs import PendingSamples
from stoker.backends.torch.program import Call
from stoker.backends.torch.slices import TorchSlices
from stoker.backends.torch.tail import Tail
from stoker.backends.torch.verdicts import step_back
from stoker.contracts.batch import TAP, Batch, Sample, Span
from stoker.contracts.runner import Block, Runner, Tag
from stoker.graph.spec import ModelSpec
from stoker.weights.source import WeightValues


class _Begun(NamedTuple):
    """A step whose body has been launched."""

    rows: BatchRows
    hidden: Hidden
    taps: Tensor | None  # on their way to the host


class _Launched(NamedTuple):
    """A step in flight. Its results are on their way to the host until `wait` returns."""

    wait: Callable[[], None]
    pending: PendingSamples | None
    outputs: dict[str, Tensor]
    taps: Tensor | None


class TorchRunner:
    """The `Guessing` runner of a bound program, whose halves are its `Body` and its `Tail`."""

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
        extras = ExtraBuffer(hardware, spec) if ExtraBuffer.is_needed(spec) else None
        self._body = Body(calls[0], graphs, inputs, extras)
        self._tail = Tail(spec, hardware, ops, calls[1], graphs)
        self._guesser: Guesser | None = None
        self._draft_model: TorchRunner | None = None
        self._begun: _Begun | None = None
        self._tap = spec.graph.returned.get(TAP)
        self._taps: Tensor | None = None
        self._in_flight: deque[_Launched] = deque()
        self._is_closed = False

    def submit(self, batch: Batch) -> None:
        with self._hardware.running():
            rows = BatchRows(batch)
            self._finish(self._begin(rows), rows)

    def begin(self, batch: Batch) -> None:
        with self._hardware.running():
            self._begun = self._begin(BatchRows(batch))

    def finish(self, batch: Batch) -> None:
        assert self._begun is not None
        begun, self._begun = self._begun, None
        with self._hardware.running():
            self._finish(begun, BatchRows(batch))

    def guess_by_head(self, *, has_cache: bool, vocabulary: Sequence[int] | None) -> None:
        assert self.head is not None
        parts = self._hardware, self.head._body, self.head._tail
        with self._hardware.running():
            self._guesser = HeadGuesser(*parts, has_cache=has_cache, vocabulary=vocabulary)

    def guess_by_model(
        self, draft: Runner, agree: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        assert isinstance(draft, TorchRunner)
        self._draft_model = draft
        self._guesser = Guesser(self._hardware, self._body.inputs, draft._body, draft._tail)
        self._guesser.agree = agree

    def guess(self, batch: Batch, counts: Sequence[int]) -> None:
        assert self._guesser is not None
        known, pending = batch[: len(batch) - len(counts)], batch[len(batch) - len(counts) :]
        with self._hardware.running():
            if known and self._draft_model:
                self._draft_model._begin(BatchRows(known))
            if pending:
                self._guesser.guess(pending, counts)

    def guesses(self) -> list[list[int]]:
        assert self._guesser is not None
        return self._guesser.collect()

    def collect(self) -> list[Sample]:
        wait, pending, outputs, self._taps = self._in_flight.popleft()
        wait()
        samples = pending.samples() if pending else []
        return with_outputs(samples, {name: rows.numpy() for name, rows in outputs.items()})

    def slices(self, span: Span) -> TorchSlices:
        return TorchSlices(self._hardware, self._spec.graph, self._body, span)

    def taps(self) -> NDArray[np.float32]:
        assert self._taps is not None
        return self._taps.numpy()

    def write(self, values: WeightValues) -> None:
        self._memory.write(values)

    def forget_weights(self) -> None:
        self._memory.forget_weights()

    def checksums(self) -> list[dict[str, str]]:
        return [self._memory.checksums()]

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._memory.read_cache(blocks)

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        self._memory.write_cache(contents)

    def sleep(self, tags: Collection[Tag]) -> None:
        for runner in filter(None, [self, self.head]):
            runner._body.graphs.forget()
        self._memory.sleep(tags)
        if self._draft_model:
            self._draft_model.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        was_awake = self._memory.is_awake
        self._memory.wake(tags)
        if self._memory.is_awake and not was_awake:
            self.capture_ahead()
        if self._draft_model:
            self._draft_model.wake(tags)

    def capture_ahead(self) -> None:
        """Runs the shapes that are not to wait for their first step, on nothing but padding."""
        for runner in filter(None, [self, self.head]):
            for shape in runner._body.graphs.shapes_ahead():
                with self._hardware.running():
                    runner._body.fill(BatchRows([]), shape)
                    runner._tail.capture(runner._body.run(shape), shape.outputs)

    def close(self) -> None:
        if self._is_closed:
            return
        self._hardware.trim()  # which waits, as nothing may go while it is in use
        self._is_closed, self._begun, self._guesser = True, None, None
        for runner in filter(None, [self.head, self._draft_model]):
            runner.close()
        del self._body, self._tail, self._memory
        self._hardware.trim()

    def _begin(self, rows: BatchRows) -> _Begun:
        body, guesser = self._body, self._guesser
        body.fill(rows, shape := body.graphs.padded(rows.shape))
        if [span for span in rows.batch if span.num_unsure]:
            step_back(self._hardware, body.inputs, rows, shape)
        if guesser:
            guesser.put_drafts(rows, shape)
        hidden = body.run(shape)
        if self._tap is None:
            return _Begun(rows, hidden, None)
        taps = hidden.values[self._tap][: len(rows.spans)]
        if guesser:
            guesser.keep_taps(rows, taps)
        return _Begun(rows, hidden, None if guesser else self._hardware.download(taps.float()))

    def _finish(self, begun: _Begun, rows: BatchRows) -> None:
        hidden = begun.hidden
        if 0 < len(rows.outputs) < len(begun.rows.outputs):
            kept = self._hardware.upload_ints(rows.outputs_among(begun.rows))
            values = {node: value[kept] for node, value in hidden.values.items()}
            hidden = Hidden(values, hidden.last_tokens[kept])
        pending, outputs = self._tail.launch(rows, hidden) if len(rows.outputs) else (None, {})
        if pending and self._spec.limits.async_scheduling:
            self._body.inputs.keep_sampled(pending.on_device)
        launched = _Launched(self._hardware.mark(), pending, outputs, begun.taps)
        if self._guesser:
            self._guesser.follow(begun.rows, rows)
        self._in_flight.append(launched)

"""The end of a step: the model's head and the sampler, on the rows that have an output."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from torch import Tensor

from stoker.backends.torch.cuda_graphs import CudaGraphs
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.outputs import PendingSamples
from stoker.backends.torch.program import Call, Values, run
from stoker.backends.torch.sampler_inputs import SamplerBuffer
from stoker.contracts.batch import TAP
from stoker.graph.ops import Node
from stoker.graph.spec import ModelSpec


class Hidden(NamedTuple):
    """What a step's body leaves, with a row for each output."""

    values: Values
    last_tokens: Tensor  # that the rows came from


Results = tuple[PendingSamples | None, dict[str, Tensor]]  # the samples, and the other outputs


class Tail:
    """Launches the head and the sampler, and starts sending their results to the host.

    They have CUDA graphs of their own. So they are padded by their own few rows, and can wait for
    a grammar's masks while the body runs. A graph keeps only its tokens, and so a step that wants
    logprobs or other outputs has none.
    """

    def __init__(
        self,
        spec: ModelSpec,
        hardware: Hardware,
        ops: KernelSet,
        calls: list[Call],
        graphs: CudaGraphs,
    ) -> None:
        self._spec, self._hardware, self._ops = spec, hardware, ops
        self._calls, self._graphs, self._logits = calls, graphs, spec.graph.logits
        self._returned = {name: x for name, x in spec.graph.returned.items() if name != TAP}
        self._reads = {node for call in calls for node in call.reads}
        self._fixed: Values = {}  # those of them that the body gives, where the graphs find them
        if self._logits:
            self._sampler = SamplerBuffer(hardware, spec.limits, self._logits.width)
            self._reads.add(self._logits)

    def launch(self, rows: BatchRows, hidden: Hidden) -> Results:
        count, values = len(rows.outputs), hidden.values
        if self._logits is None:
            return None, self._download(self._project(values, count)) if self._returned else {}
        step, size = self._sampler.encode(rows), None
        if not (step.wanted.logprobs or self._returned):
            size = self._graphs.padded_outputs(count)
        params = self._sampler.fill(step, size or count, hidden.last_tokens)
        if size:
            values = self._fix(values, count)
            if params is self._sampler.read(size):
                tokens = self._graphs.run(partial(self._sample_fixed, self._logits, size), size)
                return PendingSamples(self._hardware, step, tokens[:count]), {}
        values = self._project(values, size or count)
        sampled = self._ops.sample(logits := values[self._logits], params)
        pending = PendingSamples(self._hardware, step, sampled.tokens[:count])
        if step.wanted.logprobs:
            pending.add_logprobs(logits, params, sampled, self._spec.logprobs_mode)
        return pending, self._download(values)

    def capture(self, hidden: Hidden, size: int) -> None:
        """Makes sure of the graph of this size, by running it on nothing but padding."""
        if self._logits and not self._returned:
            self._sampler.fill(self._sampler.encode(BatchRows([])), size, hidden.last_tokens)
            self._fix(hidden.values, 0)
            self._graphs.run(partial(self._sample_fixed, self._logits, size), size)

    def _project(self, values: Values, size: int) -> Values:
        return run(self._calls, None, {node: value[:size] for node, value in values.items()})

    def _download(self, values: Values) -> dict[str, Tensor]:
        download = self._hardware.download
        return {name: download(values[node].float()) for name, node in self._returned.items()}

    def _fix(self, values: Values, count: int) -> Values:
        """Copies them to addresses that never change. The rows beyond are earlier steps'."""
        for node in self._reads & values.keys():
            value = values[node]
            if node not in self._fixed:
                self._fixed[node] = value.new_zeros(self._spec.limits.max_outputs, *value.shape[1:])
            self._fixed[node][:count] = value[:count]
        return self._fixed

    def _sample_fixed(self, logits: Node, size: int) -> Tensor:
        values, params = self._project(self._fixed, size), self._sampler.read(size)
        tokens: Tensor = self._ops.sample(values[logits], params).tokens
        return tokens

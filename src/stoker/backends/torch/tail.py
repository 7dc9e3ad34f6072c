"""The end of a step: the model's head and the sampler, on the rows that have an output."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from stoker.backends.torch.body import Hidden
from stoker.backends.torch.cuda_graphs import CudaGraphs
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows
from stoker.backends.torch.interface import SamplerInputs
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.outputs import PendingSamples
from stoker.backends.torch.program import Call, Values, run
from stoker.backends.torch.sampler_inputs import SamplerBuffer
from stoker.contracts.batch import TAP
from stoker.graph.ops import Node
from stoker.graph.spec import ModelSpec

Outputs = dict[str, Tensor]  # those that a graph returns beside its logits


class Tail:
    """Launches the head and the sampler, and starts sending their results to the host.

    They have CUDA graphs of their own. So they are padded by their own few rows, and can wait for
    a grammar's masks while the body runs. A graph keeps no logits, and so a step that wants
    logprobs has none.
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
            self._reads |= {self._logits, *self._returned.values()}

    def launch(self, rows: BatchRows, hidden: Hidden) -> tuple[PendingSamples | None, Outputs]:
        """The samples and the other outputs, on their way to the host."""
        count, values = len(rows.outputs), hidden.values
        if self._logits is None:
            outputs = self._outputs(self._project(values, count)) if self._returned else {}
            return None, self._download(outputs)
        step = self._sampler.encode(rows)
        if not step.wanted.logprobs:
            params = self._sampler.fill(step, self._padded(count), hidden.last_tokens)
            tokens, outputs = self.sample(values, params, count)
            return PendingSamples(self._hardware, step, tokens), self._download(outputs)
        params = self._sampler.fill(step, count, hidden.last_tokens)
        values = self._project(values, count)
        sampled = self._ops.sample(logits := values[self._logits], params)
        pending = PendingSamples(self._hardware, step, sampled.tokens)
        pending.add_logprobs(logits, params, sampled, self._spec.logprobs_mode)
        return pending, self._download(self._outputs(values))

    def prepare(self, rows: BatchRows, last_tokens: Tensor) -> SamplerInputs:
        """For any number of calls of `sample`."""
        step = self._sampler.encode(rows)
        return self._sampler.fill(step, self._padded(len(rows.outputs)), last_tokens)

    def sample(self, values: Values, params: SamplerInputs, count: int) -> tuple[Tensor, Outputs]:
        """The tokens and the other outputs of so many rows. They last until the next graph runs."""
        assert self._logits is not None
        if has_graph := self._graphs.padded_outputs(count) is not None:
            values = self._fix(values, count)
        forward = partial(self._sample, self._logits, values, params)
        # Where nothing may be captured while serving, histories that have moved get no graph.
        may_capture = params.history is self._sampler.first_history or not self._graphs.ahead
        if has_graph and may_capture and self._sampler.is_fixed(params):
            forward = partial(self._graphs.run, forward, (len(params.top_k), len(params.history)))
        tokens, outputs = forward()
        return tokens[:count], {name: rows[:count] for name, rows in outputs.items()}

    def capture(self, hidden: Hidden, size: int) -> None:
        """Makes sure of the graph of this size, by running it on nothing but padding."""
        if self._logits:
            step = self._sampler.encode(BatchRows([]))
            self.sample(hidden.values, self._sampler.fill(step, size, hidden.last_tokens), 0)

    def _padded(self, count: int) -> int:
        return self._graphs.padded_outputs(count) or count

    def _project(self, values: Values, size: int) -> Values:
        return run(self._calls, None, {node: value[:size] for node, value in values.items()})

    def _outputs(self, values: Values) -> Outputs:
        return {name: values[node] for name, node in self._returned.items()}

    def _download(self, outputs: Outputs) -> Outputs:
        return {name: self._hardware.download(rows.float()) for name, rows in outputs.items()}

    def _fix(self, values: Values, count: int) -> Values:
        """Copies them to addresses that never change. The rows beyond are earlier steps'."""
        for node in self._reads & values.keys():
            value = values[node]
            if node not in self._fixed:
                self._fixed[node] = value.new_zeros(self._spec.limits.max_outputs, *value.shape[1:])
            self._fixed[node][:count] = value[:count]
        return self._fixed

    def _sample(
        self, logits: Node, values: Values, params: SamplerInputs
    ) -> tuple[Tensor, Outputs]:
        values = self._project(values, len(params.top_k))
        return self._ops.sample(values[logits], params).tokens, self._outputs(values)

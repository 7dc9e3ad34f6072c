"""Runs a graph op by op in PyTorch."""

from __future__ import annotations

import math

import torch

from stoker import machine
from stoker.backends.torch.runner import TorchRunner
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor, TensorSource
from stoker.graph.backend import Executable, Job, Progress
from stoker.graph.ops import Linear
from stoker.graph.pages import lay_out_pages
from stoker.graph.runner import PAGE_TOKENS, Runner


class TorchBackend:
    step_tokens = 512

    def __init__(self, threads: int | None) -> None:
        self._threads = threads or machine.usable_cores()
        self.description = f"plain PyTorch {torch.__version__} on the CPU, {self._threads} threads"

    def memory(self) -> machine.Memory:
        return machine.memory()

    def compile(self, job: Job) -> Executable:
        return TorchExecutable(job, self._threads)


class TorchExecutable:
    def __init__(self, job: Job, threads: int) -> None:
        self._job, self._threads = job, threads
        graph, size = job.graph, FLOAT_BYTES[job.dtype]
        self.pages = lay_out_pages(graph, lambda layer: 2 * PAGE_TOKENS * layer.keys.width * size)
        self.weight_bytes = sum(math.prod(weight.shape) for weight in graph.weights) * size
        # An estimate, since torch allocates as it goes: the logits and a few of the widest layer.
        widest = max(node.x.width for node in graph.nodes if isinstance(node, Linear))
        self.workspace_bytes = 4 * (
            2 * job.limits.max_outputs * graph.logits.width + 4 * job.limits.max_tokens * widest
        )

    def load(self, tensors: TensorSource, num_pages: int, progress: Progress) -> Runner:
        dtype = getattr(torch, self._job.dtype)
        weights = {}
        for weight in self._job.graph.weights:
            weights[weight] = _to_torch(tensors.read(weight)).to(dtype)
            tensors.release()
            progress(math.prod(weight.shape))
        pool = torch.empty((num_pages, self.pages.page_bytes), dtype=torch.uint8)
        return TorchRunner(self._job, weights, pool, self.pages, self._threads)


def _to_torch(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.array.copy()).view(getattr(torch, tensor.dtype))

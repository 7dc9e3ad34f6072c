"""The reference backend: a graph op by op, in PyTorch on the CPU."""

from __future__ import annotations

import torch

from stoker import machine
from stoker.backends.torch.runner import TorchRunner
from stoker.backends.torch.weights import load_weights, weight_bytes
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import Runner
from stoker.graph.backend import CACHE_BYTES, Executable, Job, Link, Progress, WeightSource
from stoker.graph.cache_layout import PageLayout, lay_out_pages
from stoker.graph.ops import Linear


class TorchBackend:
    step_tokens = 512
    async_scheduling = False
    cards = 0
    device = "cpu"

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
        graph, self.pages = job.graph, page_layout(job)
        self.weight_bytes = weight_bytes(job)
        self.plain_bits = 8 * FLOAT_BYTES[job.dtype]
        # An estimate, since torch allocates as it goes: the logits and a few of the widest layer.
        widest = max(
            node.x.width * (node.route.k if node.route else 1)
            for node in graph.nodes
            if isinstance(node, Linear)
        )
        self.workspace_bytes = 4 * (
            2 * job.limits.max_outputs * graph.logits.width + 4 * job.limits.max_tokens * widest
        )

    def load(
        self,
        source: WeightSource,
        num_pages: int,
        progress: Progress,
        cache: object = None,
        link: Link | None = None,
    ) -> Runner:
        weights = load_weights(self._job, source, progress)
        pool = torch.empty((num_pages, self.pages.page_bytes), dtype=torch.uint8)
        return TorchRunner(self._job, weights, pool, self.pages, self._threads, link)


def page_layout(job: Job) -> PageLayout:
    size = PAGE_TOKENS * CACHE_BYTES[job.cache_dtype]
    return lay_out_pages(job.graph, lambda layer: size * layer.cached_values())

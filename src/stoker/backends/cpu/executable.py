"""A graph that is ready to load on the CPU."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from stoker.backends.base import Link
from stoker.backends.cpu import abi
from stoker.backends.cpu.exchanges import Mailboxes, Stop
from stoker.backends.cpu.library import LIBRARY, Kernels, ThreadPool, new_program
from stoker.backends.cpu.lowering import Addresses, Lowering
from stoker.backends.cpu.memory import CACHE_LINE, Region
from stoker.backends.cpu.model_memory import ModelMemory
from stoker.backends.cpu.packing import fill
from stoker.backends.cpu.runner import CpuRunner, Ports, Segment
from stoker.backends.cpu.weights import BITS, STRIP
from stoker.checkpoint.weight_cache import WeightCache, identify
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import Runner
from stoker.graph.cache_layout import PageLayout, lay_out_pages, with_states
from stoker.graph.fuse import fuse_linears
from stoker.graph.spec import CACHE_BYTES, ModelSpec
from stoker.weights.source import Progress, WeightSource
from stoker.weights.writes import adapter_weights


class CpuExecutable:
    """The `Executable` of the C++ kernels. It lowers the graph to measure it, and again to load."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, threads: int) -> None:
        self._spec, self._kernels, self._threads = spec, kernels, threads
        self._nodes = fuse_linears(spec.graph, spec.quantizations, adapters=True)
        self.pages = _lay_out_pages(spec)

        measured = self._lower(Addresses())
        self._weights = measured.weights
        program = new_program([*measured.ops, *self._sampling(measured)])
        limits = spec.limits
        self._scratch = kernels.scratch_bytes(program, limits.max_sequences, limits.max_tokens)
        self._activation_bytes = measured.activations.arena.size
        self.weight_bytes = measured.weights.arena.size
        compresses = any(each.compression for each in measured.weights.matrices.values())
        self.plain_bits = 12 if compresses else BITS[spec.dtype]
        self.workspace_bytes: int = (
            self._activation_bytes + self._scratch.shared + threads * self._scratch.each
        )

    def load(
        self,
        source: WeightSource,
        num_pages: int,
        progress: Progress,
        cache: WeightCache | None = None,
        link: Link | Mailboxes | None = None,
        num_slots: int = 0,
    ) -> Runner:
        thread_pool = ThreadPool(self._kernels, self._threads)
        weights = self._packed_weights(source, thread_pool, progress, cache)
        workspace = Region.zeros(self.workspace_bytes)
        pool = Region.zeros(num_pages * self.pages.page_bytes)
        states = Region.zeros(num_slots * self.pages.slot_bytes)
        regions = [weights, workspace, pool, states]
        lowered = self._lower(Addresses(*(region.address for region in regions)))

        sampling = self._sampling(lowered)
        ops = [*lowered.ops, *sampling]

        def native(ops: list[Any]) -> Segment:
            program = new_program(ops)
            program.scratch = workspace.address + self._activation_bytes
            program.scratch_bytes = self._scratch
            return partial(thread_pool.run, program)

        segments: list[Segment] = []
        if link is None:
            segments.append(native(ops))
        elif isinstance(link, Mailboxes):
            for op in filter(_is_exchange, ops):
                link.connect(op)
            regions.append(link.region)
            segments.append(native(ops))
        else:
            for stops, group in groupby(ops, _is_exchange):
                run = list(group)
                segments += (
                    [Stop(op, link, workspace).run for op in run] if stops else [native(run)]
                )
        outputs = {}
        for name, node in self._spec.graph.returned.items():
            rows = lowered.activations.rows(node)
            shape = self._spec.limits.max_outputs, rows.width
            values = workspace.view(rows.data, np.float32)
            outputs[name] = np.ndarray(shape, np.float32, values, 0, (4 * rows.stride, 4))
        ports = Ports(self._spec.graph.inputs, outputs, next(iter(sampling), None))
        working = [workspace, pool, states]
        memory = ModelMemory(self._spec, lowered.weights, weights, working, thread_pool)
        return CpuRunner(thread_pool, segments, ports, regions, memory)

    def _sampling(self, lowered: Lowering) -> list[Any]:
        """The op that ends a step, if the graph has logits to sample from."""
        if (logits := self._spec.graph.logits) is None:
            return []
        mode = self._spec.logprobs_mode
        reports = mode.startswith("processed"), mode.endswith("logits")
        return [abi.SampleOp(lowered.activations.rows(logits), *reports)]

    def _lower(self, at: Addresses) -> Lowering:
        return Lowering(self._spec, self._nodes, self.pages, at, self._kernels.compresses)

    def _packed_weights(
        self,
        source: WeightSource,
        thread_pool: ThreadPool,
        progress: Progress,
        cache: WeightCache | None,
    ) -> Region:
        def pack(region: Region) -> None:
            weights = self._lower(Addresses(region.address)).weights
            fill(weights, region, source, thread_pool, progress, adapter_weights(self._spec.graph))

        if cache:
            # Rounding may differ from one build or instruction set to another.
            layout = (self._weights.layout(), self._kernels.name, identify([LIBRARY]))
            if file := cache.obtain(layout, self.weight_bytes, lambda m: pack(Region.of(m))):
                return Region.of_cache_file(file)
        pack(region := Region.zeros(self.weight_bytes))
        return region


def _is_exchange(op: Any) -> bool:
    return isinstance(op, abi.ExchangeOp)


def _lay_out_pages(spec: ModelSpec) -> PageLayout:
    size = PAGE_TOKENS * CACHE_BYTES[spec.cache_dtype]
    pages = lay_out_pages(spec.graph, lambda layer: size * layer.cached_values(STRIP))
    pages = with_states(pages, spec.graph, STRIP)
    # Attention reads the same part of one page after another. Pages are often a large power of
    # two apart, which would put all those parts into the same few cache sets.
    skew = CACHE_LINE * (pages.page_bytes // (256 * CACHE_LINE) | 1)
    return replace(pages, page_bytes=pages.page_bytes + min(skew, 65 * CACHE_LINE))

"""A graph that is ready to load on the CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.backends.base import Link
from stoker.backends.cpu import abi
from stoker.backends.cpu.exchanges import Mailboxes, Stop
from stoker.backends.cpu.library import LIBRARY, Kernels, ThreadPool, new_program
from stoker.backends.cpu.lowering import Addresses, FusedNode, Lowering
from stoker.backends.cpu.memory import CACHE_LINE, Region
from stoker.backends.cpu.model_memory import ModelMemory
from stoker.backends.cpu.packing import fill
from stoker.backends.cpu.runner import CpuRunner, Ports, Segment
from stoker.backends.cpu.slices import CpuSlices
from stoker.backends.cpu.weights import BITS, STRIP
from stoker.checkpoint.checksums import Gaps
from stoker.checkpoint.weight_cache import WeightCache, identify
from stoker.contracts.batch import TAP
from stoker.graph.cache_layout import PageLayout, lay_out_pages, with_states
from stoker.graph.fuse import FusedLinear, fuse_linears
from stoker.graph.heads import split_programs
from stoker.graph.ops import Graph, Linear, Node, Weight, ancestry
from stoker.graph.spec import ModelSpec
from stoker.machine import usable_cores
from stoker.weights.source import Progress, WeightSource
from stoker.weights.writes import adapter_weights


class CpuExecutable:
    """The `Executable` of the C++ kernels. It lowers the graph to measure it, and again to load."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels, threads: int, fixed: Container[Weight] = ()
    ) -> None:
        """`fixed` chooses the matrices that are in fixed point, in place of the usual rule."""
        self._spec, self._kernels, self._threads = spec, kernels, threads
        self._model, self._head = split_programs(spec.graph)
        self._parts = _in_parts(fuse_linears(spec.graph, spec.quantizations, adapters=True), spec)
        self.pages = _lay_out_pages(spec)
        self._fixed = _in_fixed_point(spec) if kernels.has_fixed_point and not fixed else fixed

        measured = self._lower(Addresses())
        self._weights = measured.weights
        program = new_program([*measured.ops, *self._sampling(measured, self._model)])
        limits = spec.limits
        self._scratch = kernels.scratch_bytes(program, limits.max_sequences, limits.max_tokens)
        self._activation_bytes = measured.activations.arena.size
        matrices = measured.weights.matrices.values()
        self.gap_bytes = sum(each.gap_bytes for each in matrices)
        self.weight_bytes = measured.weights.arena.size - self.gap_bytes
        experts = {op.matrix.data for op in measured.ops if _multiplies_experts(op)}
        self.offloadable_bytes = sum(
            each.num_bytes - each.gap_bytes for each in matrices if each.matrix.data in experts
        )
        compresses = any(each.compression for each in matrices)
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
    ) -> CpuRunner:
        # Models too large to run side by side take turns. Ranks wait for each other, and must not.
        is_shared = link is None and 2 * self._threads > usable_cores()
        thread_pool = ThreadPool(self._kernels, self._threads, is_shared=is_shared)
        weights = self._packed_weights(source, thread_pool, progress, cache)
        workspace = Region.zeros(self.workspace_bytes)
        pool = Region.zeros(num_pages * self.pages.page_bytes)
        states = Region.zeros(num_slots * self.pages.slot_bytes)
        regions = [weights, workspace, pool, states]
        lowered = self._lower(Addresses(*(region.address for region in regions)))

        if isinstance(link, Mailboxes):
            regions.append(link.region)
        num_ops, head_bytes = len(lowered.ops), 0
        if self._head:
            num_ops = len(self._lower(Addresses(), num_parts=2).ops)
            head_bytes = len(weights.bytes) - self._lower(Addresses(), 1).weights.arena.size
        working = [workspace, pool, states]
        memory = ModelMemory(
            self._spec, lowered.weights, weights, working, self.pages, thread_pool, head_bytes
        )

        def run_alone(ops: list[Any], step: Any) -> None:
            memory.check()
            self._segments(ops, None, thread_pool, workspace)[0](step)
            memory.check()

        def runner(graph: Graph, ops: list[Any], head: CpuRunner | None = None) -> CpuRunner:
            sampling = self._sampling(lowered, graph)
            ops = _with_read_ahead(ops) if cache and cache.exceeds_memory else ops
            segments = self._segments([*ops, *sampling], link, thread_pool, workspace)
            views = {name: _view(lowered, x, workspace) for name, x in graph.returned.items()}
            taps = views.pop(TAP, None)
            ports = Ports(self._spec.graph.inputs, views, next(iter(sampling), None), taps)
            slices = partial(CpuSlices, ops, ports, run_alone)
            return CpuRunner(thread_pool, segments, ports, regions, memory, slices, head)

        head = runner(self._head, lowered.ops[num_ops:]) if self._head else None
        return runner(self._model, lowered.ops[:num_ops], head)

    def _segments(
        self,
        ops: list[Any],
        link: Link | Mailboxes | None,
        thread_pool: ThreadPool,
        workspace: Region,
    ) -> list[Segment]:
        """One native program, unless it must stop for Python to make its exchanges."""

        def native(ops: list[Any]) -> Segment:
            program = new_program(ops)
            program.scratch = workspace.address + self._activation_bytes
            program.scratch_bytes = self._scratch
            return partial(thread_pool.run, program)

        if link is None:
            return [native(ops)]
        if isinstance(link, Mailboxes):
            for op in filter(_is_exchange, ops):
                link.connect(op)
            return [native(ops)]
        segments: list[Segment] = []
        for stops, group in groupby(ops, _is_exchange):
            run = list(group)
            segments += [Stop(op, link, workspace).run for op in run] if stops else [native(run)]
        return segments

    def _sampling(self, lowered: Lowering, graph: Graph) -> list[Any]:
        """The op that ends a step, if the graph has logits to sample from."""
        if (logits := graph.logits) is None:
            return []
        mode = self._spec.logprobs_mode
        reports = mode.startswith("processed"), mode.endswith("logits")
        return [abi.SampleOp(lowered.activations.rows(logits), *reports)]

    def _lower(self, at: Addresses, num_parts: int | None = None) -> Lowering:
        nodes = [node for part in self._parts[:num_parts] for node in part]
        # Only tables would be left to compress, and a row of one costs its whole panel.
        compress = self._kernels.compresses and not (self._fixed and self._spec.graph.whole_spans)
        return Lowering(self._spec, nodes, self.pages, at, compress, self._fixed)

    def _packed_weights(
        self,
        source: WeightSource,
        thread_pool: ThreadPool,
        progress: Progress,
        cache: WeightCache | None,
    ) -> Region:
        def pack(region: Region) -> Gaps:
            weights = self._lower(Addresses(region.address)).weights
            slots = adapter_weights(self._spec.graph)
            return fill(weights, region, source, thread_pool, progress, slots)

        size = self._weights.arena.size
        if cache:
            # Rounding may differ from one build or instruction set to another.
            layout = (self._weights.layout(), self._kernels.name, identify([LIBRARY]))
            if file := cache.obtain(layout, size, lambda m: pack(Region.of(m))):
                return Region.of_cache_file(file)
        pack(region := Region.zeros(size))
        return region


def _in_parts(nodes: list[FusedNode], spec: ModelSpec) -> list[list[FusedNode]]:
    """With a draft head: the nodes of the logits, the further ones of the tap, and the head's.

    Ops and weights are laid out in this order, so the head has the last of both.
    """
    model, head = split_programs(spec.graph)
    if head is None or model.logits is None:
        return [nodes]
    of_logits, of_model = set(ancestry([model.logits])), set(model.nodes)
    parts: list[list[FusedNode]] = [[], [], []]
    for node in nodes:
        result = node.results[0] if isinstance(node, FusedLinear) else node
        parts[0 if result in of_logits else 1 if result in of_model else 2].append(node)
    return parts


def _in_fixed_point(spec: ModelSpec) -> set[Weight]:
    """An encoder's matrices. Its time is arithmetic, while a decoder gains more from 12 bits."""
    graph = spec.graph
    if spec.dtype != "bfloat16" or not graph.whole_spans or graph.logits:
        return set()
    return {node.weight for node in graph.of_type(Linear) if not node.route}


def _view(lowered: Lowering, node: Node, workspace: Region) -> NDArray[np.float32]:
    activations = lowered.activations
    rows, count = activations.rows(node), activations.most_rows(activations.height(node))
    values = workspace.view(rows.data, np.float32)
    return np.ndarray((count, rows.width), np.float32, values, 0, (4 * rows.stride, 4))


def _is_exchange(op: Any) -> bool:
    return isinstance(op, abi.ExchangeOp)


def _multiplies_experts(op: Any) -> bool:
    """Chosen ones, and not one for each head of attention or for each adapter."""
    is_routed = isinstance(op, abi.LinearOp) and op.routing.k < op.routing.num_experts
    return is_routed and not op.is_of_adapters


def _with_read_ahead(ops: list[Any]) -> list[Any]:
    """The ops, which ask the disk for all of a layer's experts as soon as they are chosen."""
    reads = defaultdict(list)
    for op in filter(_multiplies_experts, ops):
        reads[op.routing.starts].append(abi.ReadAheadOp(op.routing, op.matrix))
    result = []
    for op in ops:
        result += [op, *reads[op.routing.starts]] if isinstance(op, abi.RouteOp) else [op]
    return result


def _lay_out_pages(spec: ModelSpec) -> PageLayout:
    pages = lay_out_pages(spec.graph, partial(spec.page_bytes_of, head_multiple=STRIP))
    pages = with_states(pages, spec.graph, STRIP)
    # Attention reads the same part of one page after another. Pages are often a large power of
    # two apart, which would put all those parts into the same few cache sets.
    skew = CACHE_LINE * (pages.page_bytes // (256 * CACHE_LINE) | 1)
    return replace(pages, page_bytes=pages.page_bytes + min(skew, 65 * CACHE_LINE))

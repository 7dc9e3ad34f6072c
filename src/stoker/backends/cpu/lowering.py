"""From a fused graph to native ops, with an address for every weight and activation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.backends.cpu import abi
from stoker.backends.cpu.memory import Arena, round_up
from stoker.backends.cpu.weights import PANEL, STRIP, Weights
from stoker.errors import StartError
from stoker.graph.backend import Job
from stoker.graph.fuse import FusedLinear
from stoker.graph.ops import Attention, Embed, Node, Rotation, Select, Weight
from stoker.graph.pages import PageLayout

MAX_HEAD_SIZE = 512


class Addresses(NamedTuple):
    weights: int = 0
    activations: int = 0
    cache: int = 0


@dataclass
class Buffer:
    address: int
    stride: int
    per_output: bool
    pending_reads: int = 0


class Lowering:
    def __init__(
        self, job: Job, steps: Sequence[Node | FusedLinear], pages: PageLayout, at: Addresses
    ) -> None:
        self.weights = Weights(at.weights, job.dtype)
        self.activations = Arena(at.activations)
        self._job, self._pages, self._cache = job, pages, at.cache
        self._reads = Counter(x for step in steps for x in step.inputs)
        self._homes: dict[Node, tuple[Buffer, int]] = {}  # with the node's first column
        self._free: defaultdict[tuple[int, bool], list[Buffer]] = defaultdict(list)

        self.ops = []
        for step in steps:
            self.ops.append(self._lower(step))
            for x in step.inputs:  # only now, so that no op writes over its own input
                self._finish_reading(x)
        self.logits = self._rows(job.graph.logits)

    def _lower(self, step: Node | FusedLinear) -> Any:
        match step:
            case FusedLinear():
                return self._linear(step)
            case Attention():
                return self._attention(step)
            case Embed():
                return abi.EmbedOp(self.weights.matrix([step.table]).matrix, self._new_rows(step))
            case Rotation():
                frequencies = self.weights.constant(step.frequencies)
                return abi.RotationOp(frequencies, step.magnitude, self._new_rows(step))
            case Select():
                return abi.SelectOp(self._rows(step.x), self._new_rows(step, per_output=True))
        raise StartError(f"The CPU backend has no kernel for {type(step).__name__} on its own.")

    def _linear(self, step: FusedLinear) -> Any:
        gated = step.activation is not None
        packed = self.weights.matrix([linear.weight for linear in step.linears], interleave=gated)
        x = self._rows(step.x)
        buffer = self._buffer(packed.matrix.num_panels * (STRIP if gated else PANEL), x.per_output)
        for result, part in zip(step.results, packed.parts, strict=False):
            self._house(result, buffer, part.first_strip * STRIP)
        return abi.LinearOp(
            x=x,
            norm=self._norm(step.norm.weight, step.norm.eps) if step.norm else abi.Norm(),
            matrix=packed.matrix,
            bias=self.weights.bias(packed, [linear.bias for linear in step.linears]),
            gate=abi.GATES[step.activation and step.activation.kind],
            residual=self._rows(step.residual) if step.residual else abi.Rows(),
            out=self._rows(step.results[0]),
        )

    def _attention(self, node: Attention) -> Any:
        if node.head_size > MAX_HEAD_SIZE:
            raise StartError(
                f"The CPU kernels take heads of up to {MAX_HEAD_SIZE} values, and this model's "
                f"have {node.head_size}: use --backend torch."
            )
        group, offset = self._pages.places[node]
        return abi.AttentionOp(
            queries=self._rows(node.queries),
            keys=self._rows(node.keys),
            values=self._rows(node.values),
            rotation=self._rows(node.rotation),
            out=self._new_rows(node),
            query_norm=self._norm(node.query_norm, node.eps),
            key_norm=self._norm(node.key_norm, node.eps),
            num_heads=node.num_heads,
            num_kv_heads=node.num_kv_heads,
            head_size=node.head_size,
            scale=node.scale,
            window=node.window or 0,
            group=group,
            cache=self._cache + offset,
            page_stride=self._pages.page_bytes,
            cache_element=abi.ELEMENTS[self._job.dtype],
        )

    def _norm(self, weight: Weight | None, eps: float) -> Any:
        return abi.Norm(self.weights.vector(weight), eps)

    def _rows(self, node: Node) -> Any:
        buffer, column = self._homes[node]
        return abi.Rows(buffer.address + 4 * column, node.width, buffer.stride, buffer.per_output)

    def _new_rows(self, node: Node, per_output: bool = False) -> Any:
        self._house(node, self._buffer(node.width, per_output), 0)
        return self._rows(node)

    def _buffer(self, width: int, per_output: bool) -> Buffer:
        # The extra cache line is room for a vector past the end, and it keeps rows from all
        # falling into the same cache sets.
        stride = round_up(width, PANEL) + STRIP
        if free := self._free[stride, per_output]:
            return free.pop()
        rows = self._job.limits.max_outputs if per_output else self._job.limits.max_tokens
        return Buffer(self.activations.take(4 * rows * stride), stride, per_output)

    def _house(self, node: Node, buffer: Buffer, column: int) -> None:
        self._homes[node] = buffer, column
        buffer.pending_reads += self._reads[node]

    def _finish_reading(self, node: Node) -> None:
        buffer, _ = self._homes[node]
        buffer.pending_reads -= 1
        if buffer.pending_reads == 0:
            self._free[buffer.stride, buffer.per_output].append(buffer)

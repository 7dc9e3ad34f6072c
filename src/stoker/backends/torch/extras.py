"""The inputs that only some graphs read: visible ranges, given rows, adapters and pooling."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import Inputs, Rows, Shape
from stoker.contracts.batch import last_visible
from stoker.graph import ops as op
from stoker.graph.ops import Attention
from stoker.graph.spec import ModelSpec


class Extras(NamedTuple):
    last_visible: Tensor
    adapter_slots: Tensor
    is_given: Tensor
    given: Tensor  # float32 [tokens, columns]; anything where no row is given
    share_starts: Tensor  # [outputs + 1]: output `i` pools the rows from entry `i` to the next


class ExtraBuffer:
    """Its addresses never change. Plain text is all zeros here, and so needs no copy."""

    def __init__(self, hardware: Hardware, job: ModelSpec) -> None:
        self._hardware, tokens = hardware, job.limits.max_tokens
        self._pools = any(isinstance(node, op.Pool) for node in job.graph.nodes)
        self._words = torch.zeros((4, tokens + 1), dtype=torch.int32, device=hardware.device)
        self._given = torch.zeros((tokens, _given_columns(job)), device=hardware.device)
        self._is_blank = True

    @staticmethod
    def is_needed(job: ModelSpec) -> bool:
        readers = op.Given | op.AdapterSlot | op.Pool
        bidirectional = any(layer.bidirectional for layer in job.graph.of_type(Attention))
        return bidirectional or any(isinstance(node, readers) for node in job.graph.nodes)

    @staticmethod
    def num_bytes(job: ModelSpec) -> int:
        return 4 * (job.limits.max_tokens + 1) * (4 + _given_columns(job))

    def fill(self, rows: Rows) -> None:
        is_blank = not self._pools and not any(
            span.bidirectional_ranges or span.rows or span.adapter_slot for span in rows.batch
        )
        if not (is_blank and self._is_blank):
            self._hardware.upload(self._describe(rows), self._words.view(-1).view(torch.uint8))
        self._is_blank = is_blank

    def read(self, inputs: Inputs, shape: Shape) -> Extras:
        ahead, slots, is_given, _ = self._words[:, : shape.tokens]
        starts = self._words[3, : shape.outputs + 1]
        given = self._given[: shape.tokens]
        return Extras(inputs.positions + ahead, slots, is_given != 0, given, starts)

    def _describe(self, rows: Rows) -> NDArray[np.int32]:
        """Sends the given rows on the way."""
        words = np.zeros(self._words.shape, np.int32)
        ahead, slots, is_given, share_starts = words
        starts: list[int] = []
        for span, end in zip(rows.batch, rows.ends.tolist(), strict=True):
            origin, size = end - span.end, span.end - span.start
            own = slice(end - size, end)
            slots[own] = span.adapter_slot
            if span.bidirectional_ranges:
                ahead[own] = last_visible(span) - rows.positions[own]
            for position, values in span.rows if self._given.shape[1] else ():
                run = slice(origin + position, origin + position + len(values))
                is_given[run] = 1
                self._hardware.upload(values, self._given[run].view(-1).view(torch.uint8))
            if self._pools:
                starts += range(own.start, end, size // (span.end - span.first_output))
        share_starts[:] = len(rows.spans)
        share_starts[: len(starts)] = starts
        return words


def pool(node: op.Pool, x: Tensor, share_starts: Tensor) -> Tensor:
    """A padding output has an empty share, and may come out as anything."""
    if node.kind in ("first", "joined"):
        rows = share_starts[:-1, None] + torch.arange(node.rows, device=x.device)
        return x[rows.clamp(max=len(x) - 1)].flatten(1)
    place = "cpu" if x.is_mps else x.device  # Apple's GPU has no such reduction
    x, offsets = x.to(place, torch.float32), share_starts.to(place)
    return torch.segment_reduce(x, node.kind, offsets=offsets, unsafe=True).to(share_starts.device)


def _given_columns(job: ModelSpec) -> int:
    return max((node.columns for node in job.graph.nodes if isinstance(node, op.Given)), default=0)

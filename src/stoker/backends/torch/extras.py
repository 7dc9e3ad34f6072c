"""The inputs that only some graphs read: named ones, visible ranges, adapters and pooling."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.named import input_runs
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows, Inputs, Shape
from stoker.backends.torch.interface import Sequences
from stoker.contracts.batch import Batch, last_visible
from stoker.graph import ops as op
from stoker.graph.ops import Attention
from stoker.graph.spec import ModelSpec

Words = NDArray[np.int32]

NUM_FIXED = 4  # rows of integers that every `ExtraBuffer` has, before those of the named inputs


class NamedInput(NamedTuple):
    """A step's values of one of `Graph.inputs`."""

    values: Tensor  # float32 [tokens, width] or int32 [tokens]; anything where none is given
    is_given: Tensor

    def or_else(self, default: Tensor | float) -> Tensor:
        is_given = self.is_given[:, None] if self.values.ndim == 2 else self.is_given
        return self.values.where(is_given, default)


class Extras(NamedTuple):
    """One step's inputs that only some graphs read, on the device."""

    last_visible: Tensor
    adapter_slots: Tensor
    share_starts: Tensor  # [outputs + 1]: output `i` pools the rows from entry `i` to the next
    rope_shifts: Tensor
    inputs: dict[str, NamedInput]


class ExtraBuffer:
    """The device memory of `Extras`, at addresses that never change.

    Plain text is all zeros in its integers, and so needs no copy.
    """

    def __init__(self, hardware: Hardware, spec: ModelSpec) -> None:
        self._hardware, self._widths = hardware, spec.graph.inputs
        self._pools = bool(spec.graph.of_type(op.Pool))
        tokens, zeros = spec.limits.max_tokens, partial(torch.zeros, device=hardware.device)
        self._words = zeros((NUM_FIXED + len(self._widths), tokens + 1), dtype=torch.int32)
        self.values = {
            name: zeros(tokens, dtype=torch.int32) if width is None else zeros((tokens, width))
            for name, width in self._widths.items()
        }
        self._is_blank = True

    @staticmethod
    def is_needed(spec: ModelSpec) -> bool:
        graph = spec.graph
        bidirectional = any(layer.bidirectional for layer in graph.of_type(Attention))
        has_reader = any(isinstance(node, op.AdapterSlot | op.Pool) for node in graph.nodes)
        return bidirectional or has_reader or bool(graph.inputs)

    @staticmethod
    def num_bytes(spec: ModelSpec) -> int:
        named = sum(1 + (width or 1) for width in spec.graph.inputs.values())
        return 4 * (spec.limits.max_tokens + 1) * (NUM_FIXED + named)

    def fill(self, rows: BatchRows) -> None:
        is_blank = not self._pools and not any(
            span.bidirectional_ranges or span.inputs or span.adapter_slot or span.rope_shift
            for span in rows.batch
        )
        if not (is_blank and self._is_blank):
            words = np.zeros(self._words.shape, np.int32)
            self._describe_spans(rows, *words[:NUM_FIXED])
            for name, is_given in zip(self._widths, words[NUM_FIXED:], strict=True):
                self._upload_input(rows.batch, name, is_given)
            self._hardware.upload(words, self._words.view(-1).view(torch.uint8))
        self._is_blank = is_blank

    def put(self, name: str, values: Tensor) -> None:
        """An input's values for the first rows, from the device, if the graph reads it."""
        if name in self.values:
            self.values[name][: len(values)] = values
            self._words[NUM_FIXED + list(self.values).index(name), : len(values)] = 1
            self._is_blank = False

    def read(self, inputs: Inputs, shape: Shape) -> Extras:
        ahead, slots, _, shifts, *flags = self._words[:, : shape.tokens]
        named = {
            name: NamedInput(values[: shape.tokens], is_given != 0)
            for (name, values), is_given in zip(self.values.items(), flags, strict=True)
        }
        share_starts = self._words[2, : shape.outputs + 1]
        return Extras(inputs.positions + ahead, slots, share_starts, shifts, named)

    def _describe_spans(
        self, rows: BatchRows, ahead: Words, slots: Words, share_starts: Words, shifts: Words
    ) -> None:
        starts: list[int] = []
        for span, end in zip(rows.batch, rows.ends.tolist(), strict=True):
            size = span.end - span.start
            own = slice(end - size, end)
            slots[own], shifts[own] = span.adapter_slot, span.rope_shift
            if span.bidirectional_ranges:
                ahead[own] = last_visible(span) - rows.positions[own]
            if self._pools:
                starts += range(own.start, end, size // (span.end - span.first_output))
        share_starts[:] = len(rows.spans)
        share_starts[: len(starts)] = starts

    def _upload_input(self, batch: Batch, name: str, is_given: Words) -> None:
        for row, values in input_runs(batch, name, self._widths[name]):
            run = slice(row, row + len(values))
            is_given[run] = 1
            self._hardware.upload(values, self.values[name][run].view(-1).view(torch.uint8))


def integers(source: op.IntInput, step: Inputs) -> Tensor:
    """Each token's value of an `IntInput`."""
    default = step.token_ids if source.otherwise == "token" else step.positions
    if source.otherwise == "zero":
        default = torch.zeros_like(default)
    extras: Extras = step.extras
    if source.otherwise == "shifted":
        default = default + extras.rope_shifts
    return extras.inputs[source.name].or_else(default) if source.name else default


def last_seen(layer: Attention, step: Inputs) -> Tensor:
    """Each row's last visible position in a bidirectional layer. Like layers get the one tensor."""
    last: Tensor = step.extras.last_visible
    if not (window := layer.two_way_window and layer.window):
        return last
    return step.sequences[0].planned(window, lambda: last.minimum(step.positions + (window - 1)))


def key_ranges(first: op.IntInput, last: op.IntInput, step: Inputs, own: Sequences) -> Sequences:
    """The sequences with each row's first key as its position. Layers share one set of tensors."""

    def make() -> Sequences:
        return own._replace(positions=integers(first, step), last_visible=integers(last, step))

    return own.planned((first, last), make)


def pool(node: op.Pool, x: Tensor, share_starts: Tensor) -> Tensor:
    """The `Pool` op.

    A padding output has an empty share, and may come out as anything.
    """
    if node.kind in ("first", "joined"):
        rows = share_starts[:-1, None] + torch.arange(node.rows, device=x.device)
        return x[rows.clamp(max=len(x) - 1)].flatten(1)
    place = "cpu" if x.is_mps else x.device  # Apple's GPU has no such reduction
    x, offsets = x.to(place, torch.float32), share_starts.to(place)
    return torch.segment_reduce(x, node.kind, offsets=offsets, unsafe=True).to(share_starts.device)

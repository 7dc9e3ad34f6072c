"""A batch as one array of integers, and that array on the device as the inputs of the ops.

All page tables are sent in every step. That is a copy of 4 bytes for each page that the step then
reads whole, and takes less Python than finding out which entries have changed.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.interface import NO_SLOT, Sequences, StateSlots
from stoker.contracts.batch import Batch, state_writes_by_row
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import StepLimits
from stoker.graph.cache_layout import PageLayout

_BOUNDS = [attrgetter(name) for name in ("end", "first_output")]


class Shape(NamedTuple):
    """All that a step's launches depend on."""

    tokens: int
    sequences: int
    outputs: int
    max_rows: int  # of one sequence


class Inputs(NamedTuple):
    """What the ops read of one step, on the device."""

    token_ids: Tensor
    positions: Tensor
    output_rows: Tensor
    num_rows: Tensor  # [1]: those that are no padding, like the next
    num_outputs: Tensor
    slots: tuple[Tensor, ...]  # for each cache group, like the next
    sequences: list[Sequences]
    state_slots: StateSlots  # of use only with recurrent layers
    extras: Any = None  # the `Extras` of a graph that reads them


class Parts(NamedTuple):
    """An `InputBuffer` as a step of one shape divides it."""

    ids: Tensor
    places: Tensor  # of each row's token: in `ids`, or among the last step's sampled ones
    positions: Tensor
    outputs: Tensor
    row_starts: Tensor
    slots: Tensor
    table_starts: Tensor
    states: Tensor  # three rows, as `StateSlots` ends; empty with no recurrent layers
    page_table: Tensor


class BatchRows:
    """Whose each row of a batch is, and which rows give an output."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.pending = batch, [span.pending for span in batch]
        starts = np.array([span.start for span in batch], int)
        # Nearly every step is of one row for each sequence, whose token is still being sampled.
        self.only_goes_on = bool(batch) and None not in self.pending
        self.only_goes_on &= not [x for x in batch if x.num_drafts or x.first_output == x.end]
        if self.only_goes_on:
            self.spans = self.outputs = np.arange(size := len(batch))
            self.ends, self.positions, self.shape = (
                self.spans + 1,
                starts,
                Shape(size, size, size, 1),
            )
            return
        ends, first_outputs = (np.fromiter(map(bound, batch), int, len(batch)) for bound in _BOUNDS)
        counts = ends - starts
        self.ends, self.spans = counts.cumsum(), np.arange(len(batch)).repeat(counts)
        self.positions = np.arange(len(self.spans)) + (ends - self.ends)[self.spans]
        [self.outputs] = (self.positions >= first_outputs[self.spans]).nonzero()
        # No op takes an empty tensor, so there is a row of output even if none is wanted.
        longest = int(counts.max(initial=0))
        self.shape = Shape(len(self.spans), len(batch), len(self.outputs) or 1, longest)

    def outputs_among(self, before: BatchRows) -> NDArray[np.int64]:
        """The numbers of its outputs among those of the same spans, some of which were longer."""
        ours, theirs = self.spans[self.outputs], before.spans[before.outputs]
        within = np.arange(len(ours)) - ours.searchsorted(ours)
        return np.asarray(theirs.searchsorted(ours) + within, np.int64)


class InputBuffer:
    """The device memory of `Inputs`, at an address that never changes.

    It holds the last step's sampled tokens, and then this step's parts. A token is given as its
    place in the buffer, which for a pending one is among the sampled.
    """

    def __init__(self, hardware: Hardware, limits: StepLimits, layout: PageLayout) -> None:
        self._hardware, self._limits, self._layout = hardware, limits, layout
        words = self.num_bytes(limits, layout) // 4
        self._words = torch.zeros(words, dtype=torch.int32, device=hardware.device)
        self.sampled, self._parts = self._words, self._words[limits.max_outputs :]
        self._bytes = self._parts.view(torch.uint8)

    @staticmethod
    def num_bytes(limits: StepLimits, layout: PageLayout) -> int:
        largest = Shape(limits.max_tokens, limits.max_sequences, limits.max_outputs, 0)
        pages = len(layout.groups) * limits.max_sequences * (limits.max_context // PAGE_TOKENS + 1)
        return 4 * (limits.max_outputs + sum(_sizes(largest, layout)) + pages)

    def fill(self, rows: BatchRows, shape: Shape) -> None:
        """Padding rows read token 0 and write no slot, and padding sequences have no rows."""
        batch, count, groups = rows.batch, len(rows.spans), len(self._layout.groups)
        tables = [table for span in batch for table in span.page_tables]
        pages = np.frombuffer(b"".join(tables), np.int32)
        lengths = np.fromiter(map(len, tables), np.int64, len(tables))
        own_starts = (lengths.cumsum() - lengths).reshape(len(batch), groups).T

        sizes = _sizes(shape, self._layout)
        words = np.zeros(sum(sizes), np.int32)
        ids, places, positions, outputs, row_starts, slots, table_starts, states = _split(
            words, sizes
        )
        places[:] = self._limits.max_outputs + np.arange(shape.tokens)
        if rows.only_goes_on:
            places[:count] = np.array(rows.pending, np.int32)
        else:
            ids[:count] = np.frombuffer(b"".join([s.tokens[s.start : s.end] for s in batch]), "i")
            samples = np.array([-1 if each is None else each for each in rows.pending], np.int32)
            [pending] = (samples >= 0).nonzero()
            places[rows.spans.searchsorted(pending)] = samples[pending]
        positions[:count] = rows.positions
        outputs[: len(rows.outputs)], outputs[-1] = rows.outputs, len(rows.outputs)
        row_starts[1:] = count
        row_starts[1 : len(batch) + 1] = rows.ends
        page_numbers, offsets = np.divmod(rows.positions, PAGE_TOKENS)
        own_pages = pages[own_starts[:, rows.spans] + page_numbers]
        slots[:] = NO_SLOT
        slots.reshape(groups, shape.tokens)[:, :count] = own_pages * PAGE_TOKENS + offsets
        table_starts.reshape(groups, shape.sequences)[:, : len(batch)] = own_starts
        if self._layout.slot_offsets:
            _describe_states(rows, row_starts, states.reshape(3, -1))
        self._hardware.upload(words, self._bytes)
        self._hardware.upload(pages, self._bytes[words.nbytes :])

    def parts(self, shape: Shape) -> Parts:
        sizes = _sizes(shape, self._layout)
        return Parts(*self._parts.split_with_sizes([*sizes, len(self._parts) - sum(sizes)]))

    def move(self, parts: Parts, owners: Tensor, positions: Tensor) -> None:
        """Gives the first rows, which are these sequences', other positions and so other slots."""
        parts.positions[: len(owners)] = positions
        if groups := len(self._layout.groups):
            entries = parts.table_starts.view(groups, -1)[:, owners] + positions // PAGE_TOKENS
            slots = parts.page_table[entries] * PAGE_TOKENS + positions % PAGE_TOKENS
            parts.slots.view(groups, -1)[:, : len(owners)] = slots

    def set_tokens(self, parts: Parts, tokens: Tensor) -> None:
        """Of the first rows, pending or not."""
        first, count = self._limits.max_outputs, len(tokens)
        parts.ids[:count] = tokens
        torch.arange(first, first + count, out=parts.places[:count])

    def read(self, shape: Shape) -> Inputs:
        groups, context = len(self._layout.groups), self._limits.max_context
        _, places, positions, outputs, row_starts, slots, table_starts, states, page_table = (
            self.parts(shape)
        )
        plans: dict[Any, Any] = {}
        rows = row_starts, positions, positions
        sequences = [
            Sequences(*rows, page_table, starts, shape.max_rows, context, plans)
            for starts in table_starts.view(groups, shape.sequences).unbind()
        ]
        page_slots = slots.view(groups, shape.tokens).unbind()
        state_slots = StateSlots(row_starts, *states.chunk(3))
        token_ids = self._words.index_select(0, places)
        counts = row_starts[-1:], outputs[-1:]
        return Inputs(
            token_ids, positions, outputs[:-1], *counts, page_slots, sequences, state_slots
        )

    def keep_sampled(self, tokens: Tensor) -> None:
        torch.clamp(tokens, min=0, out=self._words[: len(tokens)])


def _sizes(shape: Shape, layout: PageLayout) -> list[int]:
    """Of the parts before the page tables."""
    tokens, sequences, outputs, _ = shape
    groups, states = len(layout.groups), 3 * tokens if layout.slot_offsets else 0
    common = [tokens, tokens, tokens, outputs + 1, sequences + 1]
    return [*common, groups * tokens, groups * sequences, states]


def _describe_states(
    rows: BatchRows, row_starts: NDArray[np.int32], parts: NDArray[np.int32]
) -> None:
    """Fills the parts of `StateSlots` that have an entry for each row."""
    (earlier_rows, reads, writes), count = parts, len(rows.spans)
    reads[count:] = writes[count:] = NO_SLOT
    earlier_rows[:count] = np.arange(count) - row_starts[rows.spans]
    reads[:count] = np.array([span.state_slot for span in rows.batch])[rows.spans]
    writes[:count] = (count and state_writes_by_row(rows.batch)) or NO_SLOT  # a draft head has none


def _split(words: NDArray[np.int32], sizes: list[int]) -> list[NDArray[np.int32]]:
    parts = []
    for size in sizes:
        parts.append(words[:size])
        words = words[size:]
    return parts

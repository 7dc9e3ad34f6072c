"""Runs a tower's step a piece at a time: some of its ops, over some of its rows.

Between two attentions no op mixes rows, and a buffer is reused only for rows of the same layout.
So a piece is a step of its own, whose ops point further into the same buffers.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.backends.cpu import abi
from stoker.backends.cpu.runner import Ports, input_addresses
from stoker.contracts.batch import Span


class CpuSlices:
    """The `Slices` of the native program. How they are cut changes no bit."""

    splits_rows = True

    def __init__(
        self, ops: Sequence[Any], ports: Ports, run: Callable[[list[Any], Any], None], span: Span
    ) -> None:
        starts = [at for at, op in enumerate(ops) if isinstance(op, abi.AttentionOp)]
        self._stages = [ops[start:end] for start, end in pairwise([0, *starts, len(ops)])]
        self._ports, self._run, self._span = ports, run, span
        self._share = span.end // (span.end - span.first_output)  # rows for each output
        self._inputs, self._input_owners = input_addresses([span], ports.inputs, span.end)

    def run(self, stage: int, rows: range) -> None:
        ops = [_moved(op, rows.start, rows.start // self._share) for op in self._stages[stage]]
        if stage:
            if rows.start == 0:
                self._write_cache(self._stages[stage][0])
            ops[0].keys = ops[0].values = abi.Rows()
        self._step(ops, rows, len(rows) // self._share)

    def outputs(self) -> Mapping[str, NDArray[np.float32]]:
        count = self._span.end // self._share
        return {name: rows[:count] for name, rows in self._ports.outputs.items()}

    def _write_cache(self, attention: Any) -> None:
        """Every key comes before the first query. Here only outputs attend, and there are none."""
        op = _moved(attention, 0, 0)
        op.out.per_output = True
        self._step([op], range(self._span.end), 0)

    def _step(self, ops: list[Any], rows: range, num_outputs: int) -> None:
        assert self._inputs is not None
        whole, count = self._span, len(rows)
        span = abi.Span(
            tokens=whole.tokens.buffer_info(),
            start=rows.start,
            end=rows.stop,
            first_output=rows.stop - num_outputs,
        )
        tables = [table.buffer_info()[0] for table in whole.page_tables]
        arrays: dict[str, NDArray[Any]] = {
            "page_tables": np.array(tables, np.uint64),
            "row_spans": np.zeros(count, np.int32),
            "output_rows": np.arange(count - num_outputs, count, dtype=np.int32),
            "last_visible": np.full(count, whole.end - 1, np.int32),
            "inputs": self._inputs[:, rows.start : rows.stop].copy(),
        }
        step = abi.Step(
            num_spans=1,
            num_tokens=count,
            num_outputs=num_outputs,
            spans=ctypes.addressof(span),
            num_groups=len(tables),
            **{name: values.ctypes.data for name, values in arrays.items()},
        )
        self._run(ops, step)


def _moved(op: Any, first_token: int, first_output: int) -> Any:
    """A copy of an op, whose rows begin with those of this token or output."""
    copy = type(op).from_buffer_copy(op)
    for name, kind in copy._fields_:
        if kind is abi.Rows and (rows := getattr(copy, name)).data:
            rows.data += 4 * rows.stride * (first_output if rows.per_output else first_token)
    return copy

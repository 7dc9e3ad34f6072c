"""A job's weights as torch tensors. Quantised ones stay in their few bits until they are used."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels.interface import Packed
from stoker.checkpoint import tensors
from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.graph.backend import Job, Progress, WeightSource
from stoker.graph.ops import Weight
from stoker.graph.writes import adapter_weights

LARGEST_CODE = {"e4m3": 448.0, "int8": 127.0}
# Where a search tries a group's extreme value, as a multiple of either end of the table.
REACHES = (0.86, 0.92, 0.96, 1, 1.04, 1.08, 1.14)
QUANTIZE_VALUES = 1 << 20  # at a time, which bounds the memory that quantising takes


def decode(matrix: Packed, rows: Tensor | slice = slice(None)) -> Tensor:
    """In float32. It makes no copy from the host if the matrix has its `table`."""
    form, codes, scales = matrix.quantization, matrix.codes[rows], matrix.scales[rows]
    if form.codes == "4bit":
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, : matrix.num_inputs]
    values = _values(codes, form) if matrix.table is None else matrix.table[codes.int()]
    inputs = torch.arange(matrix.num_inputs, device=codes.device)
    group = inputs // (form.group_size or matrix.num_inputs)
    if matrix.zeros is not None:
        values -= matrix.zeros[rows][:, group]
    values *= (_powers_of_two(scales) if form.scale_dtype == "e8m0" else scales.float())[:, group]
    return values if matrix.order is None else values[:, matrix.order.argsort()]


def _powers_of_two(exponents: Tensor) -> Tensor:
    """By their bits, since torch compiles `exp2` for a card at run time, and that can fail."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def table_rows(table: Tensor | Packed, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return decode(table, ids).to(dtype) if isinstance(table, Packed) else table.index_select(0, ids)


class Weights:
    def __init__(self, job: Job) -> None:
        self._job, self._dtype = job, getattr(torch, job.dtype)
        self._held: dict[tuple[Weight, int], Tensor | Packed] = {}

    def write(self, targets: Iterable[tuple[Weight, int]], source: WeightSource) -> None:
        for weight, expert in targets:
            self._held[weight, expert] = _read(self._job, source, weight, expert)

    def dense(self, weight: Weight, expert: int = 0) -> Tensor:
        """A matrix in the job's dtype, or a vector in float32."""
        held = self._held[weight, expert]
        return decode(held).to(self._dtype) if isinstance(held, Packed) else held

    def rows(self, table: Weight, ids: Tensor) -> Tensor:
        """`dense(table)[ids]`, without decoding the rest."""
        return table_rows(self._held[table, 0], self._dtype, ids)

    def clear(self) -> None:
        self._held.clear()


def weight_bytes(job: Job) -> int:
    def size(weight: Weight) -> int:
        if weight in job.quantizations:
            return job.quantizations[weight].num_bytes(*weight.shape)
        return math.prod(weight.shape) * _plain_dtype(job, weight).itemsize

    return sum(size(weight) * (weight.experts or 1) for weight in job.graph.weights)


def load_weights(job: Job, source: WeightSource, progress: Progress) -> Weights:
    weights, slots = Weights(job), adapter_weights(job.graph)
    for weight in (each for each in job.graph.weights if each not in slots):
        experts = range(weight.experts or 1)
        weights.write(((weight, expert) for expert in experts), source)
        source.release()
        progress(math.prod(weight.shape) * len(experts))
    return weights


def _read(job: Job, source: WeightSource, weight: Weight, expert: int) -> Tensor | Packed:
    stored, form = source.read(weight, expert), job.quantizations.get(weight)
    if isinstance(stored, Quantized):
        assert form is not None
        zeros, order = (None if a is None else _copy(a) for a in (stored.zeros, stored.order))
        scales = _typed(stored.scales)
        return Packed(form, weight.shape[1], _copy(stored.codes), scales, zeros, order)
    values = _typed(stored)
    return quantize(values, form) if form else values.to(_plain_dtype(job, weight))


def quantize(matrix: Tensor, form: Quantization) -> Packed:
    num_inputs = matrix.shape[1]
    chunks = matrix.chunk(-(-matrix.numel() // QUANTIZE_VALUES))
    codes, scales = zip(*(quantize_rows(rows.float(), form) for rows in chunks), strict=True)
    return Packed(form, num_inputs, torch.cat(codes), torch.cat(scales))


def quantize_rows(rows: Tensor, form: Quantization) -> tuple[Tensor, Tensor]:
    """The codes and the scales of rows in float32, on any device."""
    num_inputs = rows.shape[1]
    size = form.group_size or num_inputs
    groups = torch.unflatten(functional.pad(rows, (0, -num_inputs % size)), 1, (-1, size))
    largest = max(map(abs, form.table)) if form.codes == "4bit" else LARGEST_CODE[form.codes]
    plain = groups.abs().amax(-1, keepdim=True) / largest
    wanted = _best_scales(groups, form) if form.searched else plain
    scales = wanted.to(getattr(torch, form.scale_dtype))
    codes = _nearest_codes(_quotient(groups, scales), form).flatten(1)[:, :num_inputs]
    if form.codes == "4bit":
        codes = functional.pad(codes, (0, num_inputs % 2))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes, scales[..., 0]


def _best_scales(groups: Tensor, form: Quantization) -> Tensor:
    """The codes that each try picks have a scale of least squared error. The best try wins."""
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best, most_explained = peak / form.table[0], torch.zeros_like(peak)
    for end, reach in itertools.product((form.table[0], form.table[-1]), REACHES):
        factor = _quotient(peak.new_full((), end) * reach, peak)
        levels = _values(_nearest_codes(groups * factor, form), form)
        overlap = (levels * groups).sum(-1, keepdim=True)
        scales = _quotient(overlap, levels.square().sum(-1, keepdim=True))
        best = torch.where(scales * overlap > most_explained, scales, best)
        most_explained = torch.maximum(most_explained, scales * overlap)
    return best


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)


def _nearest_codes(values: Tensor, form: Quantization) -> Tensor:
    if form.codes == "4bit":
        table, codes = values.new_tensor(form.table).sort()
        return codes.to(torch.uint8)[torch.bucketize(values, (table[:-1] + table[1:]) / 2)]
    values = values.clamp(-LARGEST_CODE[form.codes], LARGEST_CODE[form.codes])
    if form.codes == "int8":
        return values.round().to(torch.int8).view(torch.uint8)
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def _values(codes: Tensor, form: Quantization) -> Tensor:
    if form.codes == "4bit":
        return torch.tensor(form.table, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.view(torch.int8 if form.codes == "int8" else torch.float8_e4m3fn).float()


def _plain_dtype(job: Job, weight: Weight) -> torch.dtype:
    return getattr(torch, job.dtype) if len(weight.shape) == 2 else torch.float32


def _copy(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(array, order="C"))


def _typed(tensor: tensors.Tensor) -> Tensor:
    values = _copy(tensor.array)
    return values if tensor.dtype == "e8m0" else values.view(getattr(torch, tensor.dtype))

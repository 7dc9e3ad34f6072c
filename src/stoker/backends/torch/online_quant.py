"""Quantising plain weights on loading, in torch. `cpu/kernels/quantize.h` does the same."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from stoker.backends.torch.interface import Packed
from stoker.backends.torch.quantization import code_values, joined, runs
from stoker.checkpoint.quantized import Quantization

LARGEST_CODE = {"e4m3": 448.0, "int8": 127.0}
# Where a search tries a group's extreme value, as a multiple of either end of the table.
REACHES = (0.92, 1, 1.08)


def quantize_rows(rows: Tensor, form: Quantization) -> Packed:
    """Of rows in float32, on any device."""
    num_inputs = rows.shape[1]
    groups = runs(rows, form.group_size or num_inputs)
    if form.searched:
        wanted = _best_scales(groups, form)
    else:
        largest = max(map(abs, form.table)) if form.table else LARGEST_CODE[form.codes]
        wanted = groups.abs().amax(-1) / largest
    if form.super_dtype:
        scales, supers, products = _superblocks(wanted, form)
    else:
        scales = products = wanted.to(getattr(torch, form.scale_dtype))
        supers = None
    codes = _nearest_codes(_quotient(groups, products[..., None]), form).flatten(1)[:, :num_inputs]
    high = joined(codes >> 4, form.bits - 4) if form.high_bytes(num_inputs) else None
    low = joined(codes & 15, 4) if form.bits < 8 else codes
    return Packed(form, num_inputs, low, scales, high=high, super_scales=supers)


def _best_scales(groups: Tensor, form: Quantization) -> Tensor:
    """The codes that each try picks have a scale of least squared error. The best try wins."""
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0]
    best, most_explained = peak / form.table[0], torch.zeros_like(peak)
    for end, reach in itertools.product((form.table[0], form.table[-1]), REACHES):
        factor = _quotient(peak.new_full((), end) * reach, peak)
        levels = code_values(_nearest_codes(groups * factor[..., None], form), form)
        overlap = (levels * groups).sum(-1)
        scales = _quotient(overlap, levels.square().sum(-1))
        best = torch.where(scales * overlap > most_explained, scales, best)
        most_explained = torch.maximum(most_explained, scales * overlap)
    return best


def _superblocks(wanted: Tensor, form: Quantization) -> tuple[Tensor, Tensor, Tensor]:
    """The int8 scales, the super-scales and their products. Each largest scale becomes 127."""
    blocks = runs(wanted, form.superblock_size // form.group_size)
    supers = (blocks.abs().amax(-1, keepdim=True) / 127).to(getattr(torch, form.super_dtype))
    whole = _quotient(blocks, supers).round().clamp(-127, 127)
    scales, products = (x.flatten(1)[:, : wanted.shape[1]] for x in (whole, whole * supers))
    return scales.to(torch.int8), supers[..., 0], products


def _nearest_codes(values: Tensor, form: Quantization) -> Tensor:
    if form.bits == 4:
        table, codes = values.new_tensor(form.table).sort()
        return codes.to(torch.uint8)[torch.bucketize(values, (table[:-1] + table[1:]) / 2)]
    if form.table:
        lowest, highest = form.table[0], form.table[-1]
        return (values.nan_to_num().round().clamp(lowest, highest) - lowest).to(torch.uint8)
    values = values.clamp(-LARGEST_CODE[form.codes], LARGEST_CODE[form.codes])
    if form.codes == "int8":
        return values.round().to(torch.int8).view(torch.uint8)
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)

"""Arranging and decoding quantised weights, in torch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.interface import BLOCK_INPUTS, Packed
from stoker.checkpoint.quantized import Quantization

MANY_ROWS = 1024  # from which a dense matrix is decoded once, and not for each tile of rows
EXPANDED_BYTES = 128 << 20  # of it at a time
FEW_ROWS = 32  # up to which memory sets a product's pace, so that FP8 inputs would gain nothing


def arranged(stored: Tensor, bits: int) -> Tensor:
    """Rows of fields of so many bits, as a `Packed` that `is_arranged` has them."""
    blocks = runs(stored, BLOCK_INPUTS * bits // 8).flatten(1)
    return blocks if bits == 8 else joined(_transposed(_fields(blocks, bits), 4), bits)


def decode(matrix: Packed, rows: Tensor | slice = slice(None)) -> Tensor:
    """A quantised matrix in float32. It makes no copy from the host if it has its `table`."""
    form, num_inputs, codes = matrix.quantization, matrix.num_inputs, matrix.codes[rows]

    def of_inputs(factors: Tensor, supers: Tensor | None) -> Tensor:
        own = _factor_values(factors[rows], form)
        if supers is not None:
            each = form.superblock_size // (form.group_size or 1)
            own = own * _repeated(supers[rows].float(), each, own.shape[1])
        return _repeated(own, form.group_size, num_inputs)

    if form.bits < 8:
        codes = _fields(codes, 4)
        if matrix.high is not None:
            codes |= _fields(matrix.high[rows], form.bits - 4)[:, : codes.shape[1]] << 4
        codes = _transposed(codes, BLOCK_INPUTS // 4) if matrix.is_arranged else codes
    codes = codes[:, :num_inputs]
    values = code_values(codes, form) if matrix.table is None else matrix.table[codes.int()]
    if matrix.zeros is not None:
        values -= _repeated(matrix.zeros[rows], form.group_size, num_inputs)
    values *= of_inputs(matrix.scales, matrix.super_scales)
    if matrix.offsets is not None:
        values -= of_inputs(matrix.offsets, matrix.super_offsets)
    return values if matrix.order is None else values[:, matrix.order.argsort()]


def table_rows(table: Tensor | Packed, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return decode(table, ids).to(dtype) if isinstance(table, Packed) else table.index_select(0, ids)


def code_values(codes: Tensor, form: Quantization) -> Tensor:
    """In float32, of codes that each have a byte of their own."""
    if form.table:
        return torch.tensor(form.table, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.view(torch.int8 if form.codes == "int8" else torch.float8_e4m3fn).float()


def rounding_group(x: Tensor, matrix: Tensor | Packed, rows: int) -> int:
    """How many inputs share a scale, if a product of so many rows is to round them to FP8."""
    if not isinstance(matrix, Packed) or rows <= FEW_ROWS or x.itemsize != 2:
        return 0
    form = matrix.quantization
    return (form.group_size or matrix.num_inputs) * form.rounds_inputs


def rounded(x: Tensor, size: int) -> Tensor:
    """In float32, after each `size` values were scaled to reach 448 and rounded to e4m3."""
    groups = runs(x.float(), size)
    scales = groups.abs().amax(-1, keepdim=True) / 448
    codes = (groups / scales.where(scales != 0, 1)).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(1)[:, : x.shape[1]]


def runs(rows: Tensor, size: int) -> Tensor:
    """As [row, run, size], with zeros after the end."""
    return torch.unflatten(functional.pad(rows, (0, -rows.shape[1] % size)), 1, (-1, size))


def joined(fields: Tensor, bits: int) -> Tensor:
    """Each row's fields of so many bits as bytes, the first of a byte lowest."""
    places = runs(fields, 8 // bits).unbind(-1)
    return functools.reduce(torch.bitwise_or, (x << n * bits for n, x in enumerate(places)))


def _transposed(fields: Tensor, height: int) -> Tensor:
    """Each block of each row, as a matrix of that height."""
    return torch.unflatten(fields, 1, (-1, height, BLOCK_INPUTS // height)).mT.flatten(1)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Each row's fields of so many bits, the lowest of a byte first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[:, :, None] >> shifts & (1 << bits) - 1).flatten(1)


def _repeated(entries: Tensor, times: int, length: int) -> Tensor:
    """Rows of that length, with each entry so many times over. With 0, a row has only one."""
    return entries[:, :, None].expand(-1, -1, times or length).flatten(1)[:, :length]


def _factor_values(factors: Tensor, form: Quantization) -> Tensor:
    """Scales or offsets in float32."""
    if form.scale_dtype == "e8m0":  # torch compiles `exp2` for a GPU at run time, and that can fail
        return (factors.int() << 23).clamp(min=1 << 22).view(torch.float32)
    if form.scale_dtype == "e4m3":  # by its bits, since Apple's GPU has no fp8
        return (factors.view(torch.int8).short() << 7 & -0x4001).view(torch.float16).float() * 256
    return factors.float()

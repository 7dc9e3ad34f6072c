"""Follows the recipes: reads each weight and writes it where the kernels expect it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from ctypes import addressof
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.backends.cpu import abi
from stoker.backends.cpu.library import ELEMENTS, ThreadPool, new_program
from stoker.backends.cpu.memory import Region
from stoker.backends.cpu.weights import STRIP, PackedMatrix, PackedWeights, Recipe, planes
from stoker.checkpoint.checksums import Gaps
from stoker.checkpoint.tensors import Tensor
from stoker.graph.ops import Weight
from stoker.weights.source import Progress, WeightSource

BATCH_BYTES = 128 << 20  # packed by one native call, and mapped from the checkpoint at one time


def fill(
    weights: PackedWeights,
    region: Region,
    source: WeightSource,
    thread_pool: ThreadPool,
    progress: Progress,
    slots: Container[Weight],  # of adapters, which are written later
) -> Gaps:
    """Reads all the weights from `source`, and packs them into `region`.

    Returns the bytes that compression has left over, which nothing has touched or ever reads.
    """
    write_constants(weights, region)

    matrices = [each for each in weights.matrices.values() if each.parts[0].weight not in slots]
    packer = Packer(thread_pool)
    for batch in _batches(weights, region, source, matrices):
        region.populate(
            thread_pool.size, [x.matrix.extent(x.expert, region.address) for x in batch]
        )
        packer.run([op for share in batch for op in share.ops()])
        progress(sum(op.num_rows * op.matrix.depth for share in batch for op in share.parts))
        batch.clear()  # it holds the checkpoint's mappings
        source.release()

    for recipe, expert in _each_expert([x for x in weights.vectors if x.weight not in slots]):
        write_vector(region, source, recipe, expert)
        progress(math.prod(recipe.weight.shape))
    source.release()
    return [left_over(region, each.compression) for each in matrices if each.compression]


class _Share(NamedTuple):
    """One expert's share of a matrix, with a `PackOp` for each of its weights."""

    matrix: PackedMatrix
    expert: int
    parts: list[Any]

    def ops(self) -> list[Any]:
        if not self.matrix.compression:
            return self.parts
        matrix, table = self.matrix.matrix, (abi.PackOp * len(self.parts))(*self.parts)
        count = matrix.num_panels
        op = abi.CompressOp(matrix, self.expert * count, count, addressof(table), len(table))
        op.owned = table
        return [op]


def _batches(
    weights: PackedWeights, region: Region, source: WeightSource, matrices: list[PackedMatrix]
) -> Iterator[list[_Share]]:
    """Few native calls, so that a thread that is busy importing seldom holds them up."""
    batch, num_bytes = [], 0
    for matrix in matrices:
        for expert in range(matrix.num_experts):
            parts = [pack_op(weights, region, source, recipe, expert) for recipe in matrix.parts]
            batch.append(_Share(matrix, expert, parts))
            num_bytes += sum(op.source_bytes for op in parts)
            if num_bytes >= BATCH_BYTES:
                yield batch
                batch, num_bytes = [], 0
    yield batch


def left_over(region: Region, compression: Any) -> tuple[int, int]:
    """Where the bytes begin and end that a finished `CompressOp` has made free."""
    matrix, count = compression.matrix, compression.num_panels
    end = matrix.data - region.address + count * matrix.panel_bytes
    return end - int(region.view(matrix.saved, np.int64)[count]), end


def write_constants(weights: PackedWeights, region: Region) -> None:
    for constants, address in weights.constants.items():
        region.view(address, np.float32)[: len(constants)] = constants


def write_vector(region: Region, source: WeightSource, recipe: Recipe, expert: int) -> None:
    tensor = source.read(recipe.weight, expert)
    assert isinstance(tensor, Tensor)
    values = tensor.float32().reshape(recipe.weight.shape[0], -1)
    region.view(recipe.destination, np.float32)[_vector_places(recipe, expert)] = values


def _vector_places(recipe: Recipe, expert: int) -> NDArray[np.intp]:
    strip, column = np.divmod(np.arange(recipe.width), STRIP)
    strip = recipe.first_strip + expert * recipe.expert_strips + strip * recipe.strip_step
    taps = np.arange(math.prod(recipe.weight.shape[1:]))  # a strip follows for each
    places: NDArray[np.intp] = np.add.outer(strip * STRIP + column, STRIP * taps)
    return places


def contents(
    weights: PackedWeights, region: Region, wanted: Container[Weight]
) -> Iterator[tuple[list[Weight], NDArray[Any]]]:
    """All that the kernels read of these weights, in pieces, each with those that it holds."""
    for packed in weights.matrices.values():
        held, matrix, size = [part.weight for part in packed.parts], packed.matrix, packed.num_bytes
        if held[0] not in wanted:
            continue
        if packed.compression:
            saved = region.view(matrix.saved, np.int64)[: packed.compression.num_panels + 1]
            size -= int(saved[-1])
            yield held, saved
        if matrix.order:
            yield held, region.view(matrix.order, np.int32)[: packed.num_experts * matrix.depth]
        yield held, region.view(matrix.data, np.uint8)[:size]
    for recipe, expert in _each_expert([x for x in weights.vectors if x.weight in wanted]):
        values = region.view(recipe.destination, np.float32)[_vector_places(recipe, expert)]
        yield [recipe.weight], values


def _each_expert(recipes: list[Recipe]) -> Iterator[tuple[Recipe, int]]:
    return ((recipe, n) for recipe in recipes for n in range(recipe.weight.experts or 1))


def pack_op(
    weights: PackedWeights, region: Region, source: WeightSource, recipe: Recipe, expert: int
) -> Any:
    """The native op that packs one matrix of one expert."""
    stored, matrix = source.read(recipe.weight, expert), recipe.destination
    form = weights.quantizations.get(recipe.weight)
    op = abi.PackOp(
        num_rows=recipe.width,
        matrix=matrix,
        first_strip=recipe.first_strip + expert * recipe.expert_strips,
        strip_step=recipe.strip_step,
        search_scales=bool(form and form.searched),
    )
    op.owned = stored
    if isinstance(stored, Tensor):
        op.values = _source(recipe, stored.array, stored.dtype, matrix.depth)
        op.source_bytes = stored.array.nbytes
        return op
    assert form
    op.values = _source(recipe, stored.codes, form.codes, form.row_bytes(matrix.depth))
    op.source_bytes = form.num_bytes(recipe.width, matrix.depth)
    if high_bytes := form.high_bytes(matrix.depth):
        assert stored.high is not None
        op.high = _source(recipe, stored.high, form.codes, high_bytes)
    for name, (dtype, span) in planes(form).items():
        part = getattr(stored, name)
        assert name == "zeros" or part.dtype == dtype
        array = part if name == "zeros" else part.array
        setattr(op, name, _source(recipe, array, dtype, -(-matrix.depth // span) if span else 1))
    if form.reordered:
        order = np.arange(matrix.depth) if stored.order is None else stored.order
        region.view(matrix.order + 4 * expert * matrix.depth, np.int32)[: matrix.depth] = order
    return op


def _source(recipe: Recipe, array: NDArray[Any], element: str, columns: int) -> Any:
    """The kernel gets only addresses, and reads this many columns whatever a format has made."""
    if array.shape != (wanted := (recipe.width, columns)):
        raise ValueError(f"A part of {recipe.weight.name} is {array.shape}, not {wanted}.")
    row_stride, column_stride = array.strides
    return abi.Source(array.ctypes.data, ELEMENTS[element], row_stride, column_stride)


class Packer:
    """Runs ops that pack. It keeps its scratch, since new memory is slow to touch."""

    def __init__(self, thread_pool: ThreadPool) -> None:
        self._thread_pool, self._scratch = thread_pool, Region.zeros(0)

    def run(self, ops: list[Any]) -> None:
        program, pool = new_program(ops), self._thread_pool
        for op in ops:
            if isinstance(op, abi.CompressOp):
                op.num_threads = pool.size
        program.scratch_bytes = needed = pool.kernels.scratch_bytes(program, 0, 0)
        if (size := needed.shared + pool.size * needed.each) > len(self._scratch.bytes):
            self._scratch = Region.zeros(size)
        program.scratch = self._scratch.address
        pool.run(program)

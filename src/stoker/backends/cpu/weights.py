"""Where each checkpoint tensor goes in memory, and in what form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from stoker.backends.cpu import abi
from stoker.backends.cpu.library import Team
from stoker.backends.cpu.memory import Arena, Region, round_up
from stoker.checkpoint.tensors import FLOAT_BYTES, TensorSource
from stoker.graph.backend import Progress
from stoker.graph.ops import Weight

STRIP = 16  # columns; see `kernels/formats.h`
PANEL = 2 * STRIP
BATCH_BYTES = 128 << 20  # packed by one native call, and mapped from the checkpoint at one time


@dataclass(frozen=True)
class Recipe:
    """Strip `i` of a weight, 16 of its outputs, becomes strip `first_strip + i * strip_step`."""

    weight: Weight
    destination: Any  # a `Matrix`, or the address of a float32 vector
    first_strip: int = 0
    strip_step: int = 1


@dataclass(frozen=True)
class PackedMatrix:
    matrix: Any
    parts: list[Recipe]


class Weights:
    """Gives out addresses at once, and keeps the recipes that fill them later."""

    def __init__(self, address: int, dtype: str) -> None:
        self.arena = Arena(address)
        self._dtype = dtype
        self._matrices: dict[tuple[tuple[Weight, ...], bool], PackedMatrix] = {}
        self._vectors: list[Recipe] = []
        self._constants: list[tuple[int, Sequence[float]]] = []

    def matrix(self, weights: Sequence[Weight], interleave: bool = False) -> PackedMatrix:
        """The weights side by side, or strip by strip in turn. Asked twice, it is stored once."""
        key = (tuple(weights), interleave)
        if key not in self._matrices:
            strips = [-(-weight.shape[0] // STRIP) for weight in weights]
            panels, depth = -(-sum(strips) // 2), weights[0].shape[1]
            size = panels * PANEL * round_up(depth, STRIP) * FLOAT_BYTES[self._dtype]
            matrix = abi.Matrix(self.arena.take(size), abi.ELEMENTS[self._dtype], panels, depth)
            firsts = range(len(weights)) if interleave else [0, *accumulate(strips[:-1])]
            step = len(weights) if interleave else 1
            parts = [Recipe(w, matrix, i, step) for w, i in zip(weights, firsts, strict=True)]
            self._matrices[key] = PackedMatrix(matrix, parts)
        return self._matrices[key]

    def bias(self, packed: PackedMatrix, biases: Sequence[Weight | None]) -> int:
        """A vector in the order of the matrix's columns, or null."""
        if not any(biases):
            return 0
        address = self.arena.take(4 * PANEL * packed.matrix.num_panels)
        self._vectors += [
            Recipe(bias, address, part.first_strip, part.strip_step)
            for bias, part in zip(biases, packed.parts, strict=True)
            if bias
        ]
        return address

    def vector(self, weight: Weight | None) -> int:
        if weight is None:
            return 0
        address = self.arena.take(4 * round_up(weight.shape[0], STRIP))
        self._vectors.append(Recipe(weight, address))
        return address

    def constant(self, values: Sequence[float]) -> int:
        address = self.arena.take(4 * len(values))
        self._constants.append((address, values))
        return address

    def load(self, tensors: TensorSource, region: Region, team: Team, progress: Progress) -> None:
        self._pack_matrices(tensors, team, progress)

        def floats_at(address: int) -> Any:
            return region.bytes[address - region.address :].view(np.float32)

        for recipe in self._vectors:
            values = tensors.read(recipe.weight).float32()
            strip, column = np.divmod(np.arange(len(values)), STRIP)
            places = (recipe.first_strip + strip * recipe.strip_step) * STRIP + column
            floats_at(recipe.destination)[places] = values
            progress(len(values))
        for address, constants in self._constants:
            floats_at(address)[: len(constants)] = constants
        tensors.release()

    def _pack_matrices(self, tensors: TensorSource, team: Team, progress: Progress) -> None:
        """In few native calls, so that a thread that is busy importing seldom holds this up."""
        recipes = [part for packed in self._matrices.values() for part in packed.parts]
        ops, arrays = [], []
        for recipe in recipes:
            tensor = tensors.read(recipe.weight)
            arrays.append(tensor.array)
            source = (tensor.array.ctypes.data, abi.ELEMENTS[tensor.dtype], len(tensor.array))
            place = (recipe.destination, recipe.first_strip, recipe.strip_step)
            ops.append(abi.PackOp(*source, *place))
            if recipe is recipes[-1] or sum(array.nbytes for array in arrays) >= BATCH_BYTES:
                team.run(abi.program(ops))
                progress(sum(array.size for array in arrays))
                ops, arrays = [], []
                tensors.release()

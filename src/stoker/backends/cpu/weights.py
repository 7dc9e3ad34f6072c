"""Where each checkpoint tensor goes in memory, and in what form."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from stoker.backends.cpu import abi
from stoker.backends.cpu.library import ELEMENTS
from stoker.backends.cpu.memory import CACHE_LINE, HUGE_PAGE, Arena, round_up
from stoker.checkpoint.quantized import CODE_BITS, SCALE_BYTES, Quantization
from stoker.graph.ops import Weight

STRIP = 16  # columns; see `kernels/formats.h` and `kernels/panel.h`
PANEL = 2 * STRIP
CHUNK = 32  # steps of depth
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "fixed16": 16, **CODE_BITS}


@dataclass(frozen=True)
class Recipe:
    """Where one weight goes in the packed memory.

    Strip `i` of a weight, 16 of its outputs, becomes strip `first_strip + i * strip_step`.

    Each further expert's strips come `expert_strips` later.
    """

    weight: Weight
    destination: Any  # a `Matrix`, or the address of a float32 vector
    width: int  # a vector of one value is repeated to fill it
    first_strip: int = 0
    strip_step: int = 1
    expert_strips: int = 0


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """One or more weights as a single matrix in the kernels' layout."""

    matrix: Any
    parts: list[Recipe]
    compression: Any  # if it wants one, the `CompressOp` for when all of it is in place

    @property
    def num_experts(self) -> int:
        return self.parts[0].weight.experts or 1

    @property
    def num_bytes(self) -> int:
        """Before compression."""
        size: int = self.num_experts * self.matrix.num_panels * self.matrix.panel_bytes
        return size

    @property
    def gap_bytes(self) -> int:
        """What compression frees of its memory: a quarter, less a huge page at either end."""
        return max(0, self.num_bytes // 4 - 2 * HUGE_PAGE) if self.compression else 0

    def extent(self, expert: int, origin: int) -> range:
        """Roughly an expert's bytes, counted from the address `origin`. All of them are used."""
        size = self.num_bytes // self.num_experts
        size = size * 3 // 4 if self.compression else size
        start = self.matrix.data - origin + expert * size
        return range(start, start + size)


class PackedWeights:
    """The plan of the weights' memory.

    Gives out addresses at once, and keeps the recipes that fill them later.
    """

    def __init__(
        self,
        address: int,
        dtype: str,
        quantizations: Mapping[Weight, Quantization],
        compress: bool,
        slots: Container[Weight] = (),  # of adapters: small, and written one expert at a time
        fixed: Container[Weight] = (),  # in 16-bit fixed point, unless they are quantised
    ) -> None:
        self._slots, self._fixed = slots, fixed
        self.arena = Arena(address)
        self._compress = compress and dtype == "bfloat16"
        self.dtype, self.quantizations = dtype, quantizations
        self.matrices: dict[tuple[tuple[Weight, ...], object], PackedMatrix] = {}
        self.vectors: list[Recipe] = []
        self.constants: dict[tuple[float, ...], int] = {}

    def matrix(self, weights: Sequence[Weight], interleave: bool = False) -> PackedMatrix:
        """The weights side by side, or strip by strip in turn. Asked twice, it is stored once."""
        key = (tuple(weights), interleave)
        if key not in self.matrices:
            strips = [count_strips(weight.shape[0]) for weight in weights]
            matrix = self._new_matrix(weights[0], -(-sum(strips) // 2))
            firsts = range(len(weights)) if interleave else [0, *accumulate(strips[:-1])]
            step = len(weights) if interleave else 1
            parts = [
                Recipe(weight, matrix, weight.shape[0], first, step, 2 * matrix.num_panels)
                for weight, first in zip(weights, firsts, strict=True)
            ]
            num_panels = (weights[0].experts or 1) * matrix.num_panels
            compression = abi.CompressOp(matrix, 0, num_panels) if matrix.saved else None
            self.matrices[key] = PackedMatrix(matrix, parts, compression)
        return self.matrices[key]

    def strips(self, places: Mapping[Weight, range], count: int) -> Any:
        """A matrix of adapters, with these weights' strips at these places. Each strip is a panel.

        Adapters are so thin that whole panels and chunks would be half padding.
        """
        key = (tuple(places), (*places.values(), count))
        if key not in self.matrices:
            like, block_bytes = key[0][0], STRIP * STRIP * BITS[self.dtype] // 8
            panel_bytes = count_strips(like.shape[1]) * block_bytes
            matrix = abi.Matrix(
                data=self.arena.take(like.experts * count * panel_bytes),
                element=ELEMENTS[self.dtype],
                num_panels=count,
                depth=like.shape[1],
                panel_bytes=panel_bytes,
                block_bytes=block_bytes // 2,  # so that the first strip's blocks leave no gaps
            )
            parts = [
                Recipe(weight, matrix, weight.shape[0], 2 * run.start, 2 * run.step, 2 * count)
                for weight, run in places.items()
            ]
            self.matrices[key] = PackedMatrix(matrix, parts, None)
        return self.matrices[key].matrix

    def bias(self, packed: PackedMatrix, biases: Sequence[Weight | None]) -> int:
        """A vector in the order of the matrix's columns, or null."""
        if not any(biases):
            return 0
        address = self.arena.take(4 * PANEL * packed.matrix.num_panels * packed.num_experts)
        self.vectors += [
            Recipe(bias, address, part.width, part.first_strip, part.strip_step, part.expert_strips)
            for bias, part in zip(biases, packed.parts, strict=True)
            if bias
        ]
        return address

    def vector(self, weight: Weight | None, width: int | None = None) -> int:
        if weight is None:
            return 0
        width = width or weight.shape[0]
        address = self.arena.take(4 * (width + STRIP))  # a vector may be read from any column
        self.vectors.append(Recipe(weight, address, width))
        return address

    def vectors_of_slots(self, weight: Weight | None) -> int:
        """One for each adapter, each in whole strips."""
        if weight is None:
            return 0
        strips = count_strips(weight.shape[0])
        address = self.arena.take(4 * STRIP * strips * weight.experts)
        self.vectors.append(Recipe(weight, address, weight.shape[0], expert_strips=strips))
        return address

    def taps(self, weight: Weight) -> int:
        """A convolution's weights, or another narrow table, in float32 as [strip][tap][16]."""
        width, num_taps = weight.shape
        address = self.arena.take(4 * round_up(width, STRIP) * num_taps)
        self.vectors.append(Recipe(weight, address, width, strip_step=num_taps))
        return address

    def constant(self, values: tuple[float, ...]) -> int:
        if values not in self.constants:
            self.constants[values] = self.arena.take(4 * len(values))
        return self.constants[values]

    def layout(self) -> object:
        """All that decides the packed bytes, but for the checkpoint and the kernels."""
        matrices = [
            (key, self.quantizations.get(key[0][0]), bytes(packed.matrix))
            for key, packed in self.matrices.items()
        ]
        return matrices, self.vectors, self.constants

    def _new_matrix(self, like: Weight, num_panels: int) -> Any:
        form, depth, experts = self.quantizations.get(like), like.shape[1], like.experts or 1
        element = form.codes if form else "fixed16" if like in self._fixed else self.dtype
        matrix = abi.Matrix(element=ELEMENTS[element], num_panels=num_panels, depth=depth)
        if form:
            matrix.quantization = abi.Quantization(
                bits=form.bits, table=self.constant(form.table), unit=_integer_unit(form.table)
            )
            padded = round_up(depth, CHUNK)
            for name, (dtype, span) in planes(form).items():
                plane = abi.Plane(ELEMENTS[dtype], span or padded, matrix.header_bytes)
                setattr(matrix.quantization, name, plane)
                plane_bytes = PANEL * -(-padded // plane.span) * SCALE_BYTES[dtype]
                matrix.header_bytes += round_up(plane_bytes, CACHE_LINE)
            matrix.order = self.arena.take(4 * experts * depth) if form.reordered else 0
        elif element == "fixed16":
            matrix.header_bytes = 8 * PANEL
        elif self._compress and like not in self._slots:
            matrix.header_bytes = CACHE_LINE
            matrix.saved = self.arena.take(8 * (experts * num_panels + 1))
        matrix.block_bytes = STRIP * STRIP * BITS[element] // 8
        blocks = 2 * round_up(depth, CHUNK) // STRIP
        matrix.panel_bytes = matrix.header_bytes + blocks * matrix.block_bytes
        matrix.data = self.arena.take(experts * num_panels * matrix.panel_bytes)
        return matrix


def planes(form: Quantization) -> dict[str, tuple[str, int]]:
    """What a form has beside its codes: each one's dtype, and how many inputs share a value."""
    dtypes = form.factor_dtypes | ({"zeros": "int8"} if form.has_zeros else {})
    return {
        name: (dtype, form.superblock_size if name.startswith("super") else form.group_size)
        for name, dtype in dtypes.items()
    }


def count_strips(columns: int) -> int:
    return -(-columns // STRIP)


def _integer_unit(table: tuple[float, ...]) -> float:
    """A step that the values are whole multiples of, or else the finest that int8 allows."""
    for unit in (2.0**-power for power in range(8)):
        if all(value % unit == 0 and abs(value) <= 127 * unit for value in table):
            return unit
    return max(map(abs, table)) / 127

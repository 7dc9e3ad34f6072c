"""Reads an adapter's A and B in each of PEFT's layouts, as the model's matrices take them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor
from stoker.errors import StartError
from stoker.graph.lora import scales_inputs
from stoker.graph.ops import Weight
from stoker.loader.lora.peft import CONFIG, StoredAdapter, StoredModule
from stoker.weights import stored

Parts = dict[Weight, Weight]  # the matrices in a module, several if it is fused, and how each is
Pair = tuple[Tensor, Tensor]  # `down` and `up`, one of them times the scale
Pairs = dict[tuple[Weight, int], Pair]  # by the model's matrix, and its expert or head (or 0)
Floats = NDArray[np.float32]


class FactorReader:
    """Reads one adapter's tensors in the model's dtype. Raises `StartError`."""

    def __init__(self, files: StoredAdapter, dtype: str) -> None:
        self._files, self._dtype = files, dtype

    def linear(self, module: StoredModule, parts: Parts, expert: int = 0) -> Pairs:
        outputs, inputs = _shape(parts)
        down, up = self._factors(module, inputs, outputs)
        pairs: Pairs = {}
        for matrix, part in parts.items():
            if not matrix.per_head:
                pairs[matrix, expert] = self._pair(down, own_rows(up, part))
                continue
            for head, own in enumerate(np.split(own_rows(up, part), matrix.experts)):
                both = (own.T, down.T) if scales_inputs(matrix) else (down, own)
                pairs[matrix, head] = self._pair(*both)
        return pairs

    def table(self, module: StoredModule, parts: Parts) -> Pairs:
        down, up = self._factors(module, *_shape(parts))
        return {(matrix, 0): self._pair(own_rows(down.T, x), up) for matrix, x in parts.items()}

    def stacked(self, module: StoredModule, parts: Parts, *, is_flipped: bool) -> Pairs:
        """A has each expert's rows in turn, and B's columns go through the experts for each rank.

        If it `is_flipped`, their product is the matrix's transpose.
        """
        count = next(iter(parts)).experts
        outputs, inputs = _shape(parts)[:: -1 if is_flipped else 1]
        down, up = self._factors(module, inputs, outputs, count)
        downs, ups = down.reshape(count, -1, inputs), up.reshape(outputs, -1, count)
        pairs: Pairs = {}
        for expert in range(count):
            down, up = downs[expert], ups[..., expert]
            down, up = (up.T, down.T) if is_flipped else (down, up)
            pairs |= {(w, expert): self._pair(down, own_rows(up, x)) for w, x in parts.items()}
        return pairs

    def fits(self, module: StoredModule, parts: Parts, *, is_flipped: bool) -> bool:
        """Whether A is as wide as `stacked` would need it."""
        return self._files.headers[module.down].shape[-1:] == (_shape(parts)[not is_flipped],)

    def magnitudes(self, name: str, parts: Parts, *, is_table: bool) -> dict[Weight, Floats]:
        """DoRA's: one for each stored row of a matrix, or for each column of a table."""
        values = self._read(name, (_shape(parts)[is_table],), 1, "float32")
        return {w: values if is_table else own_rows(values, x) for w, x in parts.items()}

    def _factors(
        self, module: StoredModule, inputs: int, outputs: int, count: int = 1
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        config = self._files.config
        rank, scale = count * config.rank(module.name), config.scale(module.name)
        return (
            self._read(module.down, (rank, inputs), 1, self._dtype),
            self._read(module.up, (outputs, rank), scale, self._dtype),
        )

    def _pair(self, *arrays: NDArray[Any]) -> Pair:
        down, up = (Tensor(self._dtype, np.ascontiguousarray(each)) for each in arrays)
        return down, up

    def _read(self, name: str, shape: tuple[int, ...], scale: float, dtype: str) -> NDArray[Any]:
        check_header(self._files, name, shape)
        with np.errstate(all="ignore"):
            values = np.ascontiguousarray(self._files.read(name).float32() * np.float32(scale))
            tensor = rounded(values, dtype)
        if not (np.isfinite(values).all() and np.isfinite(tensor.float32()).all()):
            raise StartError(f"{name!r:.200} holds NaN, or values too large for {dtype}.")
        return tensor.array


def check_header(files: StoredAdapter, name: str, shape: tuple[int, ...]) -> None:
    found = files.headers[name]
    if found.shape != shape:
        raise StartError(
            f"{name!r:.200} is {list(found.shape)}, where this model and the rank in {CONFIG} "
            f"make it {list(shape)}: check that the adapter was made for this model."
        )
    if found.dtype not in FLOAT_BYTES:
        raise StartError(f"{name!r:.200} is {found.dtype}: save it in 16-bit or 32-bit floats.")


def own_rows(whole: NDArray[Any], part: Weight) -> NDArray[Any]:
    """Of a row for each output of a module, those for one of the matrices that it holds."""
    part = part.joined if part.per_head else part
    rows = stored.stored_outputs(part, range(part.shape[0]))
    return whole[slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows]


def rounded(values: Floats, dtype: str) -> Tensor:
    if dtype != "bfloat16":
        return Tensor(dtype, values.astype(dtype, copy=False))
    bits = values.view(np.uint32)
    return Tensor(dtype, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16))


def _shape(parts: Parts) -> tuple[int, ...]:
    return stored.stored_shape(next(iter(parts.values())))

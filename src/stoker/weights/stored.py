"""One weight as a checkpoint has it: the names of its tensors, and how they are read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized import Quantization, Quantized, Window
from stoker.checkpoint.tensors import Tensor, TensorInfo, TensorSource, transposed
from stoker.errors import StartError
from stoker.graph.ops import Fused, Share, Weight
from stoker.records import Record
from stoker.weights.dequantize import dequantize
from stoker.weights.formats.scaled import Scaled
from stoker.weights.formats.scheme import (
    Headers,
    Part,
    Scheme,
    StoredLayout,
    UnusableMatrix,
    float_dtype,
)

EXPERT = "{expert}"
Rows = range | NDArray[np.intp]


def respelled(name: str, prefix: str) -> str:
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name


def spellings(weight: Weight, prefix: str) -> Iterator[Weight]:
    """The weight and its alternatives, under the names that a checkpoint gives them."""
    yield replace(weight, name=respelled(weight.name, prefix))
    if weight.alternative:
        yield from spellings(weight.alternative, prefix)


def part_name(weight: Weight, part: str) -> str:
    """The name of the tensor that holds one part of a weight.

    Stacked experts have no `.weight`, so `weight_scale` becomes `gate_up_proj_scale` there.
    """
    if part.startswith("weight"):
        return weight.name + part.removeprefix("weight")
    return f"{weight.name.removesuffix('.weight')}.{part}"


def stored_shape(weight: Weight) -> tuple[int, ...]:
    if weight.per_head:
        return stored_shape(weight.joined)
    if (fused := weight.within) is None:
        return weight.shape
    return weight.shape[0] // fused.size * fused.period, *weight.shape[1:]


def stored_outputs(weight: Weight, outputs: range) -> Rows:
    """Where these consecutive outputs of a weight are in its tensor. A range if one can say it."""
    fused = weight.within or Fused(0, weight.shape[0], weight.shape[0])

    def place(output: Any) -> Any:
        return output // fused.size * fused.period + fused.start + output % fused.size

    if weight.picked_rows:
        column, index = np.divmod(np.array(outputs), len(weight.picked_rows))
        num_columns = weight.shape[0] // len(weight.picked_rows)
        return np.asarray(np.take(weight.picked_rows, index) * num_columns + column)
    if size := weight.adjacent_pairs:
        run, index = np.divmod(np.arange(outputs.start, outputs.stop), size)
        half, pair = np.divmod(index, size // 2)
        return np.asarray(place(run * size + 2 * pair + half))
    first, last = place(outputs[0]), place(outputs[-1])
    if last - first == len(outputs) - 1:
        return range(first, last + 1)
    if fused.size == 1:
        return range(first, last + 1, fused.period)
    return np.asarray(place(np.arange(outputs.start, outputs.stop)))


def is_stacked(weight: Weight) -> bool:
    return weight.experts > 0 and EXPERT not in weight.name and not weight.per_head


class StoredWeight(Record):
    """The tensors that a checkpoint has for one weight, plain or quantised."""

    weight: Weight  # the spelling that the checkpoint uses
    parts: Mapping[str, Part]  # of one expert
    layout: StoredLayout | None = None  # None, like the scheme, for plain floats
    scheme: Scheme | None = None
    is_flipped: bool = False  # its quantised parts are all stored transposed

    @property
    def quantization(self) -> Quantization | None:
        """The form in which `read` gives it."""
        is_decoded = self.weight.per_head and self.weight.transposed
        return self.layout.quantization if self.layout and not is_decoded else None

    def name(self, part: str) -> str:
        return part_name(self.weight, part)

    def names(self, part: str) -> list[str]:
        name = self.name(part)
        if EXPERT not in name:
            return [name]
        return [name.replace(EXPERT, str(expert)) for expert in range(self.weight.experts)]

    def expected(self) -> dict[str, Part]:
        """Every tensor that it needs."""
        found: dict[str, Part] = {}
        for name, part in self.parts.items():
            if self.is_flipped and part.shape:
                part = Part(part.dtype, part.shape[::-1])
            if is_stacked(self.weight) and part.shape is not None:
                part = Part(part.dtype, (self.weight.experts, *part.shape))
            found |= dict.fromkeys(self.names(name), part)
        return found

    def read(self, tensors: TensorSource, expert: int, window: Window) -> Tensor | Quantized:
        assert isinstance(window.outputs, range)
        if self.weight.per_head:
            return within(window, self._read_head(tensors, expert), self.quantization)
        rows = stored_outputs(self.weight, window.outputs)
        return self.read_rows(tensors, expert, window._replace(outputs=rows))

    def _read_head(self, tensors: TensorSource, head: int) -> Tensor | Quantized:
        joined = replace(self, weight=self.weight.joined)
        size, columns = joined.weight.shape[0] // self.weight.experts, joined.weight.shape[1]
        found = joined.read(
            tensors, 0, Window(range(head * size, (head + 1) * size), range(columns))
        )
        if not self.weight.transposed:
            return found
        if isinstance(found, Tensor):
            return Tensor(found.dtype, transposed(found.array))
        assert self.layout is not None
        return Tensor("float32", transposed(dequantize(found, self.layout.quantization, columns)))

    def read_part(self, tensors: TensorSource, part: str, expert: int) -> Tensor:
        tensor = tensors.read(self.name(part).replace(EXPERT, str(expert)))
        array = tensor.array[expert, ...] if is_stacked(self.weight) else tensor.array
        is_flipped = self.is_flipped and array.ndim == 2
        return Tensor(tensor.dtype, transposed(array) if is_flipped else array)

    def read_rows(self, tensors: TensorSource, expert: int, window: Window) -> Tensor | Quantized:
        """The window's outputs are those of the stored tensor."""
        weight = self.weight
        parts = {part: self.read_part(tensors, part, expert) for part in self.parts}
        if self.layout is None:
            dtype, array = parts["weight"].dtype, parts["weight"].array
            if len(weight.shape) == 1:
                return Tensor(dtype, np.ascontiguousarray(array.reshape(-1)[window.rows]))
            if weight.stored_as:
                array = array.reshape(stored_shape(weight))
            if weight.transposed:
                return Tensor(dtype, transposed(array[window.columns(), window.rows]))
            return Tensor(dtype, window.of(array))
        try:
            return self.layout.read(parts, window)
        except UnusableMatrix as error:
            raise StartError(f"{weight.name.replace(EXPERT, str(expert))} {error}.") from error


def locate(weight: Weight, expert: int) -> tuple[Weight, int, Window]:
    """The model's own weight, its expert and the part of that which a rank's weight stands for."""
    share = weight.share or Share(weight)
    outputs = range(share.first_output, share.first_output + weight.shape[0])
    inputs = range(share.first_input, share.first_input + weight.shape[-1])
    return share.whole, share.first_expert + expert, Window(outputs, inputs)


def within(
    window: Window, whole: Tensor | Quantized, form: Quantization | None
) -> Tensor | Quantized:
    """That part of a weight which is already in memory."""
    if isinstance(whole, Quantized):
        assert form is not None
        return window.cut(whole, form)
    is_vector = whole.array.ndim == 1
    return Tensor(whole.dtype, whole.array[window.rows] if is_vector else window.of(whole.array))


def find(
    weight: Weight, prefix: str, schemes: Sequence[Scheme], tensors: Mapping[str, TensorInfo]
) -> StoredWeight | None:
    """The way of storing it that the headers fit best, or None if they have no trace of it.

    Spellings may share a name, as where some writers transpose a tensor.
    """
    for _, same_name in groupby(spellings(weight, prefix), lambda spelling: spelling.name):
        first, *_ = named = list(same_name)
        for expert in range(first.experts if EXPERT in first.name else 1):
            headers = _headers(first, expert, tensors)
            marked = [s for s in schemes if len(first.shape) == 2 and s.marks(headers)]
            ways = [quantized(each, scheme, headers) for each in named for scheme in marked]
            ways += [
                replace(quantized(each, scheme, _flipped(headers)), is_flipped=True)
                for each in named
                if each.transposed and is_stacked(each)
                for scheme in marked
                if isinstance(scheme, Scaled)
            ]
            if not ways and (found := headers("weight")):
                ways = [plain(each, found) for each in named]
            if ways:
                return min(ways, key=lambda way: _misfit(way, headers)) if ways[1:] else ways[0]
    return None


def plain(weight: Weight, found: TensorInfo | None = None) -> StoredWeight:
    is_flipped = weight.transposed and not weight.per_head
    shape = weight.stored_as or stored_shape(weight)[:: -1 if is_flipped else 1]
    is_vector = len(shape) == 1 and not weight.experts
    if found and is_vector and shape[0] == math.prod(found.shape) == max(found.shape, default=1):
        shape = found.shape  # with more or fewer axes of length 1
    dtype = float_dtype(found, "bfloat16")
    if weight.below:
        dtype = "int32" if found and found.dtype == "int32" else "int64"
    return StoredWeight(weight, {"weight": Part(dtype, shape)})


def quantized(weight: Weight, scheme: Scheme, headers: Headers = lambda _: None) -> StoredWeight:
    outputs, inputs = stored_shape(weight)
    layout = scheme.layout(outputs, inputs, headers)
    return StoredWeight(weight, layout.parts, layout, scheme)


def _headers(weight: Weight, expert: int, tensors: Mapping[str, TensorInfo]) -> Headers:
    def header(part: str) -> TensorInfo | None:
        found = tensors.get(part_name(weight, part).replace(EXPERT, str(expert)))
        return TensorInfo(found.dtype, found.shape[1:]) if found and is_stacked(weight) else found

    return header


def _flipped(headers: Headers) -> Headers:
    return lambda part: (found := headers(part)) and TensorInfo(found.dtype, found.shape[::-1])


def _misfit(stored: StoredWeight, headers: Headers) -> tuple[int, int, int]:
    """Least for the scheme that fits, and of several that do, for the one that explains most."""
    headers = _flipped(headers) if stored.is_flipped else headers
    found = {name: headers(name) for name in stored.parts}
    wrong = sum(not part.fits(found[name]) for name, part in stored.parts.items())
    return wrong, sum(header is None for header in found.values()), -len(found)

"""Weights on the device: a fixed place for each, and the threads that stream them there."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import machine
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.interface import BLOCK_INPUTS, Packed
from stoker.backends.torch.online_quant import quantize_rows
from stoker.backends.torch.quantization import EXPANDED_BYTES, MANY_ROWS, arranged
from stoker.checkpoint.gpu_array import GpuArray
from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.graph.ops import Convolution, Route, Weight
from stoker.graph.spec import ModelSpec
from stoker.weights.source import Progress, WeightSource
from stoker.weights.writes import adapter_weights, updated_weights

CHUNK_BYTES = 16 << 20  # of one copy; each thread has two under way
MAX_THREADS = 8  # more than fill the bus


class DeviceWeights:
    """Hands out empty tensors. Weights that one op reads together lie in one, output by output."""

    def __init__(self, spec: ModelSpec, hardware: Hardware) -> None:
        self._spec, self._hardware = spec, hardware
        self._matrices: dict[tuple[Weight, ...], Tensor | Packed] = {}
        self._places: dict[Weight, list[Tensor | Packed]] = {}  # each with an axis of experts
        self._thread = threading.local()
        self._quantising = threading.Lock()  # it takes twenty times the memory of its chunk

    def matrix(self, *weights: Weight) -> Tensor | Packed:
        if weights not in self._matrices:
            heights = [weight.shape[0] for weight in weights]
            shape = weights[0].experts or 1, sum(heights), weights[0].shape[1]
            form = self._spec.quantizations.get(weights[0])
            device, dtype = self._hardware.device, self._spec.dtype
            stack = empty_packed(form, *shape, device) if form else self._empty(shape, dtype)
            self._matrices[weights] = self._deal(stack, weights, heights)
        return self._matrices[weights]

    def vector(self, weight: Weight | None) -> Tensor | None:
        return self.vectors([weight], weight.shape) if weight else None

    def vectors(
        self,
        weights: Sequence[Weight | None],
        lengths: Sequence[int],
        dtype: str = "float32",
        missing: float = 0.0,
    ) -> Tensor | None:
        if not any(weights):
            return None
        experts = max(weight.experts for weight in weights if weight)
        stack = self._empty((experts or 1, sum(lengths)), dtype).fill_(missing)
        dealt = self._deal(stack, weights, lengths)
        assert isinstance(dealt, Tensor)
        return dealt

    def taps(self, weight: Weight) -> Tensor:
        """A convolution's [width, K], or another narrow table, in float32 and column by column."""
        stack = self._empty((1, *reversed(weight.shape)), "float32").mT
        self._deal(stack, [weight], weight.shape[:1])
        return stack[0]

    def stacks(self, wanted: Callable[[Weight], bool] = lambda _: True) -> Iterator[Tensor]:
        """The tensors that hold the matrices whose first weight is wanted."""
        for each in (stack for weights, stack in self._matrices.items() if wanted(weights[0])):
            yield from _tensors(each)

    def contents(self) -> Iterator[tuple[Weight, Tensor]]:
        """The places that an update writes, each with an axis of experts."""
        wanted = updated_weights(self._spec.graph)
        for weight, places in self._places.items():
            for place in places if weight in wanted else ():
                yield from ((weight, each) for each in _tensors(place))

    def clear_orders(self) -> None:
        """Lets a step of padding run on weights that are yet to come: all else may be rubbish."""
        for each in self._matrices.values():
            if isinstance(each, Packed) and each.order is not None:
                each.order.zero_()

    def write(self, weight: Weight, expert: int, source: WeightSource) -> None:
        with self._hardware.running():
            stored = source.read(weight, expert)
            for place in self._places.get(weight, ()):
                own = place[expert, :]
                if isinstance(stored, Quantized):
                    self._fill_packed(own, stored)
                else:
                    self._fill(own, stored.array, stored.dtype)

    def load(self, source: WeightSource, progress: Progress, threads: int | None) -> None:
        """Fills all that was handed out."""

        def fill(weight: Weight, expert: int) -> int:
            self.write(weight, expert, source)
            return math.prod(weight.shape)

        slots = adapter_weights(self._spec.graph)
        tasks = [(w, n) for w in self._places if w not in slots for n in range(w.experts or 1)]
        pool = ThreadPoolExecutor(
            min(threads or machine.usable_cores(), MAX_THREADS), "stoker-load"
        )
        try:
            for count in pool.map(fill, *zip(*tasks, strict=True)):
                progress(count)
        finally:
            pool.shutdown(cancel_futures=True)
            source.release()

    def _empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=_dtype(dtype), device=self._hardware.device)

    def _deal(
        self, stack: Tensor | Packed, weights: Sequence[Weight | None], heights: Sequence[int]
    ) -> Tensor | Packed:
        start = 0
        for weight, height in zip(weights, heights, strict=True):
            if weight:
                place = stack[:, start : start + height]
                self._places.setdefault(weight, []).append(place)
            start += height
        return stack if any(weight and weight.experts for weight in weights) else stack[0, :]

    def _fill_packed(self, place: Tensor | Packed, stored: Quantized) -> None:
        assert isinstance(place, Packed)
        for name, array in place.by_output().items():
            part = getattr(stored, name)
            if isinstance(part, np.ndarray):
                self._fill(array, part, "uint8", partial(_stored, name, place.quantization))
            else:
                self._fill(array, part.array, part.dtype)
        if place.order is not None and stored.order is not None:
            self._fill(place.order, stored.order, "int32")

    def _fill(
        self,
        place: Tensor | Packed,
        array: NDArray[Any],
        dtype: str,
        arrange: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        """Converts, arranges or quantises, on the device."""
        step = max(1, CHUNK_BYTES * len(array) // array.nbytes)
        for rows in (slice(start, start + step) for start in range(0, len(array), step)):
            values = self._send(array[rows], dtype)
            if isinstance(place, Packed):
                with self._quantising:
                    parts = quantize_rows(values.float(), place.quantization).by_output()
                    for name, whole in place.by_output().items():
                        whole[rows] = _stored(name, place.quantization, parts[name])
            else:
                place[rows] = arrange(values)

    def _send(self, array: NDArray[Any] | GpuArray, dtype: str) -> Tensor:
        if isinstance(array, GpuArray):
            there: Tensor = array.tensor
            return there.to(self._hardware.device)
        shape, strides = array.shape, [stride // array.itemsize for stride in array.strides]
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        overlaps = extent < array.size and min(strides) >= 0  # as the rows of dummy weights do
        if overlaps:
            array = np.lib.stride_tricks.as_strided(array, (extent,), (array.itemsize,))
        values = self._hardware.upload(array).view(_dtype(dtype))
        wait: Callable[[], None] | None = getattr(self._thread, "wait", None)
        self._thread.wait = self._hardware.mark()
        if wait:
            wait()
        return values.as_strided(shape, strides) if overlaps else values.view(shape)


def _tensors(matrix: Tensor | Packed) -> list[Tensor]:
    if isinstance(matrix, Tensor):
        return [matrix]
    return [*matrix.by_output().values(), *(() if matrix.order is None else [matrix.order])]


def _stored(name: str, form: Quantization, rows: Tensor) -> Tensor:
    """Some rows of one of a `Quantized`'s arrays, as the device keeps them."""
    bits = {"codes": 8 if form.bits == 8 else 4, "high": form.bits - 4}.get(name)
    return arranged(rows, bits) if bits else rows


def _code_bytes(form: Quantization, inputs: int) -> tuple[int, int]:
    """Of a row of `codes` and of `high` on the device."""
    padded = inputs + -inputs % BLOCK_INPUTS
    return form.row_bytes(padded), form.high_bytes(padded)


def empty_packed(
    form: Quantization, experts: int, outputs: int, inputs: int, device: torch.device
) -> Packed:
    """A stack of matrices, laid out as the kernels read them fastest."""

    def empty(dtype: str, *shape: int) -> Tensor:
        return torch.empty(experts, *shape, dtype=_dtype(dtype), device=device)

    def factors(count: int, dtype: str) -> Tensor:
        return empty(dtype, count, outputs).mT

    for_groups = partial(factors, form.num_groups(inputs))
    for_superblocks = partial(factors, form.num_superblocks(inputs), form.super_dtype)
    table = torch.tensor(form.table, dtype=torch.float32, device=device)
    low, high = _code_bytes(form, inputs)
    return Packed(
        form,
        inputs,
        codes=empty("uint8", outputs, low),
        scales=for_groups(form.scale_dtype),
        zeros=for_groups("uint8") if form.has_zeros else None,
        order=empty("int32", inputs) if form.reordered else None,
        table=table if form.table else None,
        high=empty("uint8", outputs, high) if high else None,
        offsets=for_groups(form.scale_dtype) if form.has_offsets else None,
        super_scales=for_superblocks() if form.super_dtype else None,
        super_offsets=for_superblocks() if form.super_dtype and form.has_offsets else None,
        is_arranged=True,
    )


def weight_bytes(spec: ModelSpec) -> int:
    taps = {node.weight for node in spec.graph.of_type(Convolution)}
    taps |= {node.table for node in spec.graph.of_type(Route) if node.table}

    def size(weight: Weight) -> int:
        if form := spec.quantizations.get(weight):
            outputs, inputs = weight.shape
            stored = form.row_bytes(inputs) + form.high_bytes(inputs)
            padding = sum(_code_bytes(form, inputs)) - stored
            return form.num_bytes(outputs, inputs) + outputs * padding
        is_matrix = len(weight.shape) == 2 and weight not in taps
        return math.prod(weight.shape) * FLOAT_BYTES[spec.dtype if is_matrix else "float32"]

    return sum(size(weight) * (weight.experts or 1) for weight in spec.graph.weights)


def expanded_bytes(spec: ModelSpec, rows: int) -> int:
    """At least as much as a product of so many rows decodes at once."""
    dense = (math.prod(weight.shape) for weight in spec.quantizations if not weight.experts)
    return min(sum(dense) * FLOAT_BYTES[spec.dtype], EXPANDED_BYTES) if rows >= MANY_ROWS else 0


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "uint8" if name in ("e8m0", "e4m3") else name)
    return dtype

"""Weights on the device: a fixed place for each, and the threads that stream them there."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import machine
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.interface import Packed
from stoker.backends.torch.quantization import quantize_rows
from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.graph.ops import Convolution, Weight
from stoker.graph.spec import ModelSpec
from stoker.weights.source import Progress, WeightSource
from stoker.weights.writes import adapter_weights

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
            stack = self._packed(form, *shape) if form else self._empty(shape, self._spec.dtype)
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
        """A convolution's [width, K] in float32, with the channels of each tap adjacent."""
        stack = self._empty((1, *reversed(weight.shape)), "float32").mT
        self._deal(stack, [weight], weight.shape[:1])
        return stack[0]

    def stacks(self, wanted: Callable[[Weight], bool] = lambda _: True) -> Iterator[Tensor]:
        """The tensors that hold the matrices whose first weight is wanted."""
        for each in (stack for weights, stack in self._matrices.items() if wanted(weights[0])):
            if isinstance(each, Tensor):
                yield each
            else:
                arrays = each.codes, each.scales, each.zeros, each.order
                yield from (array for array in arrays if array is not None)

    def write(self, weight: Weight, expert: int, source: WeightSource) -> None:
        with self._hardware.running():
            stored = source.read(weight, expert)
            for place in self._places.get(weight, ()):
                own = _part(place, expert)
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

    def _packed(self, form: Quantization, experts: int, outputs: int, inputs: int) -> Packed:
        groups = experts, form.num_groups(inputs), outputs
        table = torch.tensor(form.table, dtype=torch.float32, device=self._hardware.device)
        return Packed(
            form,
            inputs,
            self._empty((experts, outputs, form.row_bytes(inputs)), "uint8"),
            self._empty(groups, form.scale_dtype).mT,
            self._empty(groups, "uint8").mT if form.has_zeros else None,
            self._empty((experts, inputs), "int32") if form.reordered else None,
            table if form.table else None,
        )

    def _deal(
        self, stack: Tensor | Packed, weights: Sequence[Weight | None], heights: Sequence[int]
    ) -> Tensor | Packed:
        start = 0
        for weight, height in zip(weights, heights, strict=True):
            if weight:
                place = _part(stack, slice(None), slice(start, start + height))
                self._places.setdefault(weight, []).append(place)
            start += height
        return stack if any(weight and weight.experts for weight in weights) else _part(stack, 0)

    def _fill_packed(self, place: Tensor | Packed, stored: Quantized) -> None:
        assert isinstance(place, Packed)
        self._fill(place.codes, stored.codes, "uint8")
        self._fill(place.scales, stored.scales.array, stored.scales.dtype)
        if place.zeros is not None and stored.zeros is not None:
            self._fill(place.zeros, stored.zeros, "uint8")
        if place.order is not None and stored.order is not None:
            self._fill(place.order, stored.order, "int32")

    def _fill(self, place: Tensor | Packed, array: NDArray[Any], dtype: str) -> None:
        """Converts, or quantises, on the device."""
        step = max(1, CHUNK_BYTES * len(array) // array.nbytes)
        for rows in (slice(start, start + step) for start in range(0, len(array), step)):
            values = self._send(array[rows], dtype)
            if isinstance(place, Packed):
                with self._quantising:
                    form = place.quantization
                    place.codes[rows], place.scales[rows] = quantize_rows(values.float(), form)
            else:
                place[rows] = values

    def _send(self, array: NDArray[Any], dtype: str) -> Tensor:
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


def weight_bytes(spec: ModelSpec) -> int:
    taps = {node.weight for node in spec.graph.of_type(Convolution)}

    def size(weight: Weight) -> int:
        if weight in spec.quantizations:
            return spec.quantizations[weight].num_bytes(*weight.shape)
        is_matrix = len(weight.shape) == 2 and weight not in taps
        return math.prod(weight.shape) * FLOAT_BYTES[spec.dtype if is_matrix else "float32"]

    return sum(size(weight) * (weight.experts or 1) for weight in spec.graph.weights)


def _part(
    stack: Tensor | Packed, experts: int | slice, rows: slice = slice(None)
) -> Tensor | Packed:
    if isinstance(stack, Tensor):
        return stack[experts, rows]
    return replace(
        stack,
        codes=stack.codes[experts, rows],
        scales=stack.scales[experts, rows],
        zeros=None if stack.zeros is None else stack.zeros[experts, rows],
        order=None if stack.order is None else stack.order[experts],
    )


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "uint8" if name == "e8m0" else name)
    return dtype

"""Pads small steps to a few shapes, and replays a CUDA graph for each."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import torch

from stoker.backends.torch.hardware import Hardware, Recorder, Result
from stoker.backends.torch.inputs import Shape
from stoker.backends.torch.kernel_set import KernelSet
from stoker.contracts.runner import StepLimits

USUAL_LARGEST = 512  # tokens; beyond, launching a step takes less time than running it
LEAST_STRIDE = 8  # so few rows cost nothing: a step is as long as reading the weights
SIZES_TO_DOUBLE = 8  # so that an eighth more is the most that padding adds to a larger step

Key = Shape | tuple[int, int]  # a body's padded shape, or a head's rows and its sampler's buffer

# A graph that fails or ends takes with it the workspace of cuBLAS that all these write to.
_OF_HARDWARE: WeakKeyDictionary[Hardware, WeakSet[CudaGraphs]] = WeakKeyDictionary()


def bucket_sizes(limits: StepLimits, given: Sequence[int] | None, largest: int | None) -> list[int]:
    """The numbers of tokens that steps are padded to."""
    largest = largest or max(given or (USUAL_LARGEST, limits.max_sequences))
    if given is None:
        powers = [1 << bits for bits in range(largest.bit_length())]
        strides = (range(n, 2 * n, max(LEAST_STRIDE, n // SIZES_TO_DOUBLE)) for n in powers)
        given = [*chain(*strides), largest]
    return sorted({min(size, limits.max_tokens) for size in given if size <= largest})


class CudaGraphs:
    """A model's CUDA graphs: its body's for each padded shape, and its head's for each size.

    Each is captured when its shape first comes up, so a start need wait for none. That step
    first runs as any other, which compiles and loads all that the capture needs. Padding goes on
    where capture has failed, since all ranks of a model must agree on the shape.
    """

    def __init__(
        self,
        sizes: list[int],
        limits: StepLimits,
        hardware: Hardware,
        kernels: KernelSet,
        *,
        ahead: bool,
        pool_bytes: int,  # what the largest of them needs while it runs
    ) -> None:
        self._sizes, self._limits, self._hardware, self._kernels = sizes, limits, hardware, kernels
        self.ahead, self._pool_bytes, self._is_short_of_memory = ahead, pool_bytes, False
        _OF_HARDWARE.setdefault(hardware, WeakSet()).add(self)
        self.forget()

    def forget(self) -> None:
        """For when tensors move. A pool of memory ends with its last graph, so a new one comes."""
        self._captured: dict[Key, tuple[Callable[[], None], Any]] = {}
        self._recorder = self._hardware.recorder()

    def padded(self, shape: Shape) -> Shape:
        index = bisect_left(self._sizes, shape.tokens)
        if index == len(self._sizes):
            return shape
        size, limits = self._sizes[index], self._limits
        sequences, outputs = min(size, limits.max_sequences), min(size, limits.max_outputs)
        return Shape(size, sequences, outputs, 1 if shape.max_rows == 1 else size)

    def padded_outputs(self, count: int) -> int | None:
        """The rows of the head's graph for so many outputs, if there is one."""
        index = bisect_left(self._sizes, count)
        return (
            min(self._sizes[index], self._limits.max_outputs) if index < len(self._sizes) else None
        )

    def shapes_ahead(self) -> list[Shape]:
        """Those to capture before any step."""
        found = []
        for smaller, size in pairwise([0, *self._sizes] if self.ahead else []):
            rows = [1] * (smaller < self._limits.max_sequences) + [size] * (size > 1)
            found += [self.padded(Shape(size, 1, 1, each)) for each in rows]
        return found

    def run(self, forward: Callable[[], Result], key: Key) -> Result:
        """The result lasts until the next."""
        if not self._kernels.can_capture:
            self._captured.clear()
        if captured := self._captured.get(key):
            captured[0]()
            return cast(Result, captured[1])
        result = forward()
        # The plain sampler reads back, which leaves the body its graphs.
        samples_plainly = "sample" in self._kernels.plain
        has_graph = key.tokens in self._sizes if isinstance(key, Shape) else not samples_plainly
        if self._recorder and self._kernels.can_capture and has_graph:
            self._capture(self._recorder, forward, key)
        return result

    def _capture(self, recorder: Recorder, forward: Callable[[], Any], key: Key) -> None:
        """It cannot free the allocator's cache. Once that has mattered, the cache goes first."""

        def in_one_block() -> Any:
            """A pool splits its blocks but never joins them, so it gets a large one first."""
            if not self._captured:
                torch.empty(self._pool_bytes, dtype=torch.uint8, device=self._hardware.device)
            return forward()

        if self._is_short_of_memory:
            self._hardware.trim()
        self._kernels.is_capturing = True
        try:
            self._captured[key] = recorder.capture(in_one_block)
        except Exception as error:
            if self._is_short_of_memory or not isinstance(error, torch.OutOfMemoryError):
                self._kernels.give_up_in_step("graphs", error)
            self._is_short_of_memory = True
            for graphs in _OF_HARDWARE[self._hardware]:
                graphs.forget()
        finally:
            self._kernels.is_capturing = False

"""Random weights in a model's real formats, for `--load-format dummy`.

Generating billions of values would take minutes. Each matrix is instead a view of a small pool of
random values, with overlapping rows, from an offset that no other matrix has.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import Tensor
from stoker.graph import ops
from stoker.graph.ops import Attention, Embed, Graph, Linear, Norm, Weight
from stoker.weights.stored import locate, within

SPAN = 1 << 20  # the rows of a matrix start within this many values, or one apart
# How much a matrix scales its input. Below 1, the token's own embedding stays the larger part of
# the residual stream, so that different tokens choose different experts even in the last layers.
GAIN = 0.25
BIAS = 0.005
CHOICE_BIAS = 0.0005  # far below the spread of a router's scores, so that no expert is favoured
LOGIT_SPREAD = 2.0
E4M3_CODES = range(0x28, 0x48)  # from 0.25 to 3.75
INT8_SCALES = range(8, 16)  # under a super-scale, which then stays a normal float16
RMS = {"e4m3": 1.6, "int8": 73.6, "e4m3 scales": 1.6, "int8 scales": 11.7}
# A state decays by `exp(-rate * step)` for each token. As in Mamba-2 before training, heads then
# remember from about one token to a thousand. Both are stored as logarithms, the step nearly so.
RATES, STEPS = (1.0, 16.0), (0.001, 0.1)


class DummySource:
    """A `WeightSource` of random values, which are the same for the same seed."""

    def __init__(self, graph: Graph, forms: Mapping[Weight, Quantization], seed: int) -> None:
        self._forms, self._seed = forms, seed
        counts = [weight.experts or 1 for weight in graph.weights]
        self._offsets = dict(zip(graph.weights, accumulate(counts, initial=0), strict=False))
        self._pool_size = sum(counts) + max(
            max(SPAN, weight.shape[0]) + weight.shape[-1] for weight in graph.weights
        )
        self._sizes, self._ranges = _typical_sizes(graph), _decay_ranges(graph)
        self._pools: dict[tuple[str, int], NDArray[Any]] = {}

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        whole, expert, window = locate(weight, expert)
        return within(window, self._whole(whole, expert), self._forms.get(whole))

    def release(self) -> None:
        """The pools are small enough to keep."""

    def _whole(self, weight: Weight, expert: int) -> Tensor | Quantized:
        offset, size = self._offsets[weight] + expert, self._sizes.get(weight)
        if bounds := self._ranges.get(weight):
            low, high = map(math.log, bounds)
            logarithms = self._random(offset).uniform(low, high, weight.shape)
            return Tensor("float32", logarithms.astype(np.float32))
        if weight.below:
            firsts = self._random(offset).integers(weight.below, size=weight.shape[0])
            numbers = np.add.outer(firsts, range(weight.shape[1])) % weight.below
            return Tensor("float32", numbers.astype(np.float32))
        if size is None:  # a factor
            return Tensor("float32", np.ones(weight.shape, np.float32))
        if len(weight.shape) == 1:
            signs = self._view("float32", 0, offset, 1, weight.shape[0])[0]
            return Tensor("float32", np.copysign(np.float32(size), signs))
        (outputs, inputs), form = weight.shape, self._forms.get(weight)
        if form is None:
            return Tensor("bfloat16", self._view("bfloat16", _log2(size), offset, outputs, inputs))
        return self._quantized(form, size, offset, outputs, inputs)

    def _quantized(
        self, form: Quantization, size: float, offset: int, outputs: int, inputs: int
    ) -> Quantized:
        def view(kind: str, columns: int, exponent: int = 0) -> NDArray[Any]:
            return self._view(kind, exponent, offset, outputs, columns)

        groups, factors = form.num_groups(inputs), dict[str, Any]()
        for name, dtype in form.factor_dtypes.items():
            # An offset has a size like its group's weights, and no tie to them.
            typical = size if name.endswith("offsets") else size / _rms(form)
            typical /= math.sqrt(1 + form.has_offsets)
            if name.startswith("super"):
                exponent = _log2(typical / RMS[f"{form.scale_dtype} scales"])
                array = view(dtype, form.num_superblocks(inputs), exponent)
            elif form.super_dtype:
                array = view(f"{dtype} scales", groups)
            else:
                array = view(dtype, groups, _log2(typical))
            factors[name] = Tensor(dtype, array)
        order = self._random(offset).permutation(inputs) if form.reordered else None
        return Quantized(
            view(form.codes, form.row_bytes(inputs)),
            zeros=view("zeros", groups) if form.has_zeros else None,
            order=None if order is None else order.astype(np.int32),
            high=view("4bit", form.high_bytes(inputs)) if form.high_bytes(inputs) else None,
            **factors,
        )

    def _view(self, kind: str, exponent: int, offset: int, rows: int, columns: int) -> NDArray[Any]:
        if (kind, exponent) not in self._pools:
            random = self._random(*kind.encode(), abs(exponent))
            self._pools[kind, exponent] = _random_values(random, kind, exponent, self._pool_size)
        pool = self._pools[kind, exponent]
        strides = (max(SPAN // rows, 1) * pool.itemsize, pool.itemsize)
        return np.ndarray((rows, columns), pool.dtype, pool, offset * pool.itemsize, strides)

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *stream])


def _typical_sizes(graph: Graph) -> dict[Weight, float]:
    """Norms get random signs, or a tied head would always choose the token that it was given."""
    sizes: dict[Weight | None, float] = {}
    for node in graph.nodes:
        if isinstance(node, Embed):
            sizes[node.table] = 1.0
        elif isinstance(node, Linear):
            sizes.setdefault(node.weight, GAIN / math.sqrt(node.x.width))
            sizes[node.bias] = BIAS
        elif isinstance(node, ops.HeadLinear):
            sizes[node.weight] = 1 / math.sqrt(node.weight.shape[1])
        elif isinstance(node, Norm):
            sizes |= {node.weight: 1.0, node.bias: BIAS}
        elif isinstance(node, Attention):
            sizes[node.sinks] = 1.0
        elif isinstance(node, ops.GroupNorm):
            sizes[node.weight] = 1.0
        elif isinstance(node, ops.Convolution):
            sizes |= {node.weight: 1 / math.sqrt(node.weight.shape[1]), node.bias: BIAS}
        elif isinstance(node, ops.Route):
            sizes[node.choice_bias] = CHOICE_BIAS
        elif isinstance(node, ops.ReadStreams | ops.WriteStreams):
            sizes[node.bias] = BIAS
    *_, head = (node for node in graph.nodes if isinstance(node, Linear))
    *_, last_norm = (node for node in graph.nodes if isinstance(node, Norm | ops.GroupNorm))
    sizes[last_norm.weight] = LOGIT_SPREAD / (sizes[head.weight] * math.sqrt(head.x.width))
    return {weight: size for weight, size in sizes.items() if weight}


def _decay_ranges(graph: Graph) -> dict[Weight, tuple[float, float]]:
    ranges: dict[Weight, tuple[float, float]] = {}
    for node in graph.nodes:
        if isinstance(node, ops.DeltaRule | ops.SelectiveScan):
            ranges |= {node.a_log: RATES, node.dt_bias: STEPS}
    return ranges


def _random_values(
    random: np.random.Generator, kind: str, exponent: int, count: int
) -> NDArray[Any]:
    """Floats are near `2 ** exponent`. Their signs cancel any mean that the codes have."""

    def between(low: int, high: int) -> NDArray[np.uint8]:
        return random.integers(low, high, count, np.uint8, endpoint=True)

    match kind:
        case "4bit" | "5bit" | "6bit" | "int8":
            return between(0, 255)
        case "int8 scales":
            return between(INT8_SCALES[0], INT8_SCALES[-1]).view(np.int8)
        case "e4m3 scales":
            return between(E4M3_CODES[0], E4M3_CODES[-1])
        case "e4m3":
            return between(E4M3_CODES[0], E4M3_CODES[-1]) | between(0, 1) << 7
        case "zeros":
            return between(7, 8)
        case "e8m0":
            return between(127 + exponent - 1, 127 + exponent)
    uniform = random.random(count, np.float32) - np.float32(0.5)
    values: NDArray[Any] = np.ldexp(uniform * 2 + np.copysign(np.float32(0.5), uniform), exponent)
    if kind == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(kind)


def _rms(form: Quantization) -> float:
    if form.bits == 8:
        return RMS[form.codes]
    values = [value - 7.5 * form.has_zeros for value in form.table]
    return math.hypot(*values) / math.sqrt(len(values))


def _log2(size: float) -> int:
    return round(math.log2(size))

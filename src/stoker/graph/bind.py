"""Holds a graph against a checkpoint's headers, before any weight is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor, TensorInfo, TensorSource
from stoker.graph.backend import WeightSource
from stoker.graph.ops import Graph, Weight


@dataclass(frozen=True)
class Binding:
    """Which tensors make each weight, and in which format."""

    quantizations: Mapping[Weight, Quantization]
    tensors: Mapping[str, TensorInfo]  # all that will be read
    problems: list[str]  # sentences, each with its cause and fix
    notices: list[str]
    description: str  # of the format, such as "MXFP4"; empty if nothing is quantised

    def source(self, tensors: TensorSource) -> WeightSource:
        return _Source(tensors)

    def dummy_source(self, seed: int) -> WeightSource:
        raise NotImplementedError


def bind(
    graph: Graph, config: Config, tensors: Mapping[str, TensorInfo] | None, wanted: str | None
) -> Binding:
    """Without `tensors`, go by the config alone. `wanted` is the user's `--quantization`."""
    return Binding({}, tensors or {}, _check(graph, tensors) if tensors else [], [], "")


@dataclass
class _Source:
    tensors: TensorSource

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        return self.tensors.read(weight.name)

    def release(self) -> None:
        self.tensors.release()


def _check(graph: Graph, tensors: Mapping[str, TensorInfo]) -> list[str]:
    expected = {weight.name: weight.shape for weight in graph.weights}
    present = {name: tensors[name] for name in expected if name in tensors}
    kinds = [
        [f"{name} is missing" for name in expected if name not in tensors],
        [
            f"{name} has the shape {list(found.shape)} instead of {list(expected[name])}"
            for name, found in present.items()
            if found.shape != expected[name]
        ],
        [
            f"{name} is {found.dtype} instead of a 16- or 32-bit float"
            for name, found in present.items()
            if found.dtype not in FLOAT_BYTES
        ],
        [
            f"{name!r} is not part of the model"
            for name in tensors
            if name not in expected
            and not any(fnmatchcase(name, pattern) for pattern in graph.harmless)
        ],
    ]
    return [
        cases[0] + (f" (and {len(cases) - 1} more like it)" if cases[1:] else "")
        for cases in kinds
        if cases
    ]

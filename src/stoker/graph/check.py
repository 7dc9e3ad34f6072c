"""Holds a graph against a checkpoint's headers, before any weight is read."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from stoker.checkpoint.tensors import FLOAT_BYTES, TensorInfo
from stoker.graph.ops import Graph


def check_tensors(graph: Graph, tensors: Mapping[str, TensorInfo]) -> list[str]:
    """One clause for each kind of mismatch."""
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

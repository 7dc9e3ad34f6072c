"""New values for the weights of a model that is loaded, and each rank's part of them."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import Tensor
from stoker.graph.heads import is_of_head
from stoker.graph.lora import holds_slots
from stoker.graph.ops import Graph, Weight
from stoker.graph.spec import ModelSpec
from stoker.records import Record
from stoker.weights.source import WeightValues
from stoker.weights.stored import locate, within


def adapter_weights(graph: Graph) -> set[Weight]:
    """The weights whose experts are LoRA slots. They are not loaded, but written later."""
    return {weight for node in graph.nodes if holds_slots(node) for weight in node.weights}


def updated_weights(graph: Graph) -> set[Weight]:
    """Those that an update brings."""
    return {weight for weight in graph.weights if not is_of_head(weight)} - adapter_weights(graph)


def digests(pieces: Iterable[tuple[Sequence[Weight], NDArray[Any]]]) -> dict[str, str]:
    """SHA-256 over pieces of memory, by the names of the weights that lie in each."""
    hashes: defaultdict[str, Any] = defaultdict(hashlib.sha256)
    for weights, piece in pieces:
        hashes["+".join(dict.fromkeys(each.whole.name for each in weights))].update(piece.data)
    return {name: each.hexdigest() for name, each in hashes.items()}


class Writes(Record):
    """A `WeightSource` for `targets` alone, which are one rank's own weights and experts."""

    targets: list[tuple[Weight, int]]
    values: WeightValues
    forms: Mapping[Weight, Quantization]

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        whole, expert, window = locate(weight, expert)
        found = self.values[whole, expert]
        # Kernels read as much as the weight's shape says.
        if isinstance(found, Tensor) and found.array.shape != whole.shape:
            raise ValueError(f"{whole.name} is {whole.shape}, not {found.array.shape}")
        return within(window, found, self.forms.get(weight))

    def release(self) -> None:
        """The values are their giver's."""


class Shares:
    """What one rank holds of the whole model's weights."""

    def __init__(self, spec: ModelSpec) -> None:
        self._forms = spec.quantizations
        self._own: defaultdict[Weight, list[Weight]] = defaultdict(list)
        for weight in spec.graph.weights:
            self._own[weight.whole].append(weight)

    def of(self, values: WeightValues, *, on_host: bool = True) -> Writes:
        """Unless they are wanted `on_host`, some may be `GpuArray`s."""
        if on_host:
            values = {key: _on_host(each) for key, each in values.items()}
        targets = []
        for whole, expert in values:
            for weight in self._own.get(whole, ()):
                own = expert - (weight.share.first_expert if weight.share else 0)
                if 0 <= own < (weight.experts or 1):
                    targets.append((weight, own))
        return Writes(targets, values, self._forms)


def _on_host(found: Tensor | Quantized) -> Tensor | Quantized:
    return Tensor(found.dtype, np.asarray(found.array)) if isinstance(found, Tensor) else found

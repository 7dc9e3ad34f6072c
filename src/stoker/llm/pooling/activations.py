"""The last functions that a vector passes through, by the names that torch gives their classes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stoker.errors import StartError

Vector = NDArray[np.float32]


def normalised(x: Vector) -> Vector:
    return x / np.float32(max(np.sqrt(np.square(x, dtype=np.float64).sum()), 1e-12))


def _softmax(x: Vector) -> Vector:
    masses: Vector = np.exp(x - x.max())
    masses /= masses.sum()
    return masses


ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Identity": lambda x: x,
    "Normalize": normalised,
    "ReLU": lambda x: np.maximum(x, np.float32(0)),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(np.float32(0), -x)),
    "Softmax": _softmax,
    "Tanh": np.tanh,
}


def activation_named(name: str) -> Callable[[Vector], Vector]:
    if activation := ACTIVATIONS.get(name.rpartition(".")[2]):
        return activation
    raise StartError(
        f"This model's activation {name!r:.100} is not supported; these are: "
        f"{', '.join(ACTIVATIONS)}."
    )

"""What a pooled vector passes through: sentence-transformers' modules, then an activation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.sentence_modules import Dense, Head, Layer, LayerNorm
from stoker.errors import StartError
from stoker.models.pooling import Method

LAYER_NORM_EPS = 1e-5  # torch's default, which no file changes

Vector = NDArray[np.float32]


def normalised(x: Vector) -> Vector:
    return x / np.float32(max(np.sqrt(np.square(x, dtype=np.float64).sum()), 1e-12))


def _softmax(x: Vector) -> Vector:
    masses: Vector = np.exp(x - x.max())
    masses /= masses.sum()
    return masses


# By the names of torch's classes, which the files give.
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


def checked_width(head: Head, method: Method, width: int) -> int:
    """The width of the head's result. Raises `StartError` if its layers do not fit together.

    Layers on tokens run after the pooling, so they are refused where that would not give the same.
    """
    for layer in head.layers[: head.num_before_pooling]:
        is_affine = isinstance(layer, Dense) and layer.activation.endswith("Identity")
        if method == "max" or (method == "mean" and not is_affine):
            raise StartError(
                f"A {type(layer).__name__} module on token_embeddings is supported before cls or "
                "lasttoken pooling, and a Dense with no activation before mean too, but this model "
                f"pools by {method}: choose another model."
            )
    for layer in head.layers:
        inputs = outputs = len(layer.weight) if isinstance(layer, LayerNorm) else width
        if isinstance(layer, Dense):
            activation_named(layer.activation)
            outputs, inputs = layer.matrix.shape
        if inputs != width:
            raise StartError(
                f"A {type(layer).__name__} module takes {inputs} values, but gets {width}: check "
                "that modules.json belongs to this model."
            )
        width = outputs
    return width


def apply(layer: Layer, x: Vector) -> Vector:
    """One module's output."""
    if isinstance(layer, Dense):
        y = activation_named(layer.activation)(_product(layer.matrix, x) + layer.bias)
        if not layer.adds_input:
            return y
        return y + (x if layer.projection is None else _product(layer.projection, x))
    if isinstance(layer, LayerNorm):
        scaled: Vector = (x - x.mean()) / np.sqrt(x.var() + np.float32(LAYER_NORM_EPS))
        return scaled * layer.weight + layer.bias
    return normalised(x)


def _product(matrix: Vector, x: Vector) -> Vector:
    product: Vector = np.einsum("oi,i->o", matrix, x)  # BLAS would start threads of its own
    return product

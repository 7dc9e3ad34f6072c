"""Mixtures of experts, and the ways in which checkpoints store their matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.checkpoint.config import Config
from stoker.graph.ops import Activation, Combine, Fused, Glu, Linear, Node, Route, Weight
from stoker.models.layers.common import MAX_EXPERTS


@dataclass(frozen=True)
class ExpertWeights:
    """Where the gate, up and down matrices are. These weights have no shapes yet."""

    matrices: Sequence[Weight]
    biases: Sequence[Weight]


def separate(
    name: str, parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> ExpertWeights:
    """Each expert has three linear layers of its own."""
    return ExpertWeights(
        [Weight(f"{name}.{{expert}}.{part}.weight", ()) for part in parts],
        [Weight(f"{name}.{{expert}}.{part}.bias", ()) for part in parts],
    )


def stacked(
    name: str, width: int, *, interleaved: bool = False, transposed: bool = False
) -> ExpertWeights:
    """One tensor holds the gate and up matrices of all experts, and another the down ones."""
    size = 1 if interleaved else width
    parts = [
        Weight(f"{name}.gate_up_proj", (), within=Fused(0, size, 2 * size)),
        Weight(f"{name}.gate_up_proj", (), within=Fused(size, size, 2 * size)),
        Weight(f"{name}.down_proj", ()),
    ]
    return ExpertWeights(
        [replace(part, transposed=transposed) for part in parts],
        [replace(part, name=f"{part.name}_bias") for part in parts],
    )


class Routing(NamedTuple):
    """How many experts a layer has, and how many a token goes to."""

    num_experts: int
    k: int


def routing(config: Config, k_key: str = "num_experts_per_tok") -> Routing:
    """The config's numbers of experts.

    Families and versions of transformers differ in what they call the number of experts.
    """
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    count = config.count(key, maximum=MAX_EXPERTS)
    if config.count(k_key) > count:
        raise config.invalid(k_key, f"at most the number of experts, {count}")
    return Routing(count, config.count(k_key))


def experts(
    x: Node,
    route: Route,
    width: int,
    activation: Activation,
    layouts: Sequence[ExpertWeights],
    *,
    bias: bool = False,
) -> Node:
    """A gated MLP for each expert. A checkpoint may have any of `layouts`, the published first."""

    def any_of(choices: Sequence[Weight], *shape: int) -> Weight:
        other = any_of(choices[1:], *shape) if choices[1:] else None
        return replace(choices[0], shape=shape, experts=route.logits.width, alternative=other)

    def projection(x: Node, part: int, width: int) -> Node:
        matrix = any_of([layout.matrices[part] for layout in layouts], width, x.width)
        biases = any_of([layout.biases[part] for layout in layouts], width) if bias else None
        return Linear(x, matrix, biases, route)

    gate, up = projection(x, 0, width), projection(x, 1, width)
    return Combine(projection(Glu(gate, up, activation), 2, x.width), route)

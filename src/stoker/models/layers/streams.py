"""Hyper-connections: several residual streams, which all start as the token's embedding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    MAX_STREAMS,
    Activate,
    Add,
    Concat,
    Embed,
    Fused,
    GroupNorm,
    Linear,
    Node,
    Norm,
    ReadStreams,
    Scale,
    Slice,
    Weight,
    WriteStreams,
)
from stoker.models.layers.common import SILU, Block, either, linear, norm, norm_eps

MAX_ROUNDS = 200


@dataclass(frozen=True)
class Streams:
    """How many streams a family has, and what it does alike to each."""

    config: Config
    count: int

    def embed(self, table: Weight) -> Node:
        return self.spread(Embed(table))

    def spread(self, x: Node) -> Node:
        return reduce(Concat, [x] * self.count)

    def each(self, streams: Node, change: Callable[[Node], Node]) -> Node:
        return reduce(Concat, map(change, self._apart(streams)))

    def mean(self, streams: Node) -> Node:
        return Scale(reduce(Add, self._apart(streams)), 1 / self.count)

    def _apart(self, streams: Node) -> list[Node]:
        width = streams.width // self.count
        return [Slice(streams, at, at + width) for at in range(0, streams.width, width)]


class GatedStreams(Streams):
    """Qwen's. A block reads the mean of the normed streams, with a gate for every column.

    The gates' layers divide by the number of streams, as the mean does. All three have that factor
    from the norm's weight.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.count("hc_count", 4, minimum=2, maximum=MAX_STREAMS))

    def layer(self, attention: Block, mlp: Block) -> Block:
        def block(x: Node, name: str, layer: int) -> Node:
            for part, branch in (("attn", attention), ("mlp", mlp)):
                own = f"{name}.{part}_hyper_connection"
                normed = self._normed(x, own)
                gates = linear(normed, f"{own}.block_inject_weight", self.count)
                x = WriteStreams(x, branch(self._read(normed, own), name, layer), gates)
            return x

        return block

    def collapse(self, x: Node, name: str) -> Node:
        return self._read(self._normed(x, name), name)

    def _normed(self, x: Node, name: str) -> Node:
        weight = Weight(f"{name}.hc_norm.weight", (x.width,), offset=1.0, factor=1 / self.count)
        return GroupNorm(x, x.width // self.count, weight, norm_eps(self.config))

    def _read(self, normed: Node, name: str) -> Node:
        low = linear(normed, f"{name}.input_mix_weight_down", self.config.count("hc_lowrank", 320))
        gates = linear(Activate(low, SILU), f"{name}.input_mix_weight_up", normed.width)
        return ReadStreams(normed, gates, self.count)


class MixedStreams(Streams):
    """DeepSeek's manifold-constrained ones, which each block also mixes among themselves.

    One matrix gives the logits for reading, for writing and for the mix. The second name of a
    tensor is the one that transformers has in memory.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.count("hc_mult", 4, maximum=MAX_STREAMS))

    def layer(self, attention: Block, mlp: Block) -> Block:
        parts = (("attn", "input", attention), ("ffn", "post_attention", mlp))
        rounds = self.config.count("hc_sinkhorn_iters", 20, maximum=MAX_ROUNDS)
        count, total = self.count, self.count * (2 + self.count)

        def block(x: Node, name: str, layer: int) -> Node:
            for part, before, branch in parts:
                weight = partial(_weight, (f"{name}.hc_{part}_", f"{name}.{part}_hc."))
                logits = self._logits(x, weight("fn", total, x.width))
                scale, scales = _cut(weight, "scale", 1, 3)
                read_bias, write_bias = _cut(weight, "base", count, total)
                read = ReadStreams(x, Slice(logits, 0, count), count, scale, read_bias, self._eps)
                result = branch(norm(read, f"{name}.{before}_layernorm", self.config), name, layer)
                gates = Slice(logits, count, total)
                x = WriteStreams(x, result, gates, scales, write_bias, rounds, self._eps)
            return x

        return block

    def collapse(self, x: Node, name: str) -> Node:
        weight = partial(_weight, (f"{name}_", f"{name}.hc_"))
        gates = self._logits(x, weight("fn", self.count, x.width))
        scale, bias = weight("scale", 1), weight("base", self.count)
        return ReadStreams(x, gates, self.count, scale, bias, self._eps)

    @property
    def _eps(self) -> float:
        return self.config.number("hc_eps", 1e-6)

    def _logits(self, x: Node, matrix: Weight) -> Node:
        return Linear(Norm(x, None, norm_eps(self.config)), matrix)


def _weight(stems: tuple[str, ...], part: str, *shape: int, within: Fused | None = None) -> Weight:
    return either(tuple(stem + part for stem in stems), shape, within=within)


def _cut(weight: Callable[..., Weight], part: str, first: int, total: int) -> list[Weight]:
    """A stored vector's first values, and the rest."""
    places = Fused(0, first, total), Fused(first, total - first, total)
    return [weight(part, place.size, within=place) for place in places]

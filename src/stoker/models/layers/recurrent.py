"""The blocks that keep a state of fixed size in place of attention's growing cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.checkpoint.config import MAX_NUMBER, Config
from stoker.graph.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Fused,
    Glu,
    GroupNorm,
    Linear,
    Multiply,
    Node,
    SelectiveScan,
    Weight,
)
from stoker.models.layers.common import (
    MAX_HEAD_SIZE,
    SIGMOID,
    SILU,
    Block,
    activation,
    either,
    linear,
    norm_eps,
    side_by_side,
    split_linear,
)

MAX_KERNEL_SIZE = 16
OUTPUT_GATES = {"silu": SILU, "swish": SILU, "sigmoid": SIGMOID}


def kernel_size(config: Config, key: str, default: int) -> int:
    return config.count(key, default, minimum=2, maximum=MAX_KERNEL_SIZE)


def convolve(
    parts: Sequence[Node], name: str, size: int, activation: Activation | None, *, bias: bool
) -> list[Node]:
    """One stored convolution over `parts` side by side, as an op for each of them."""
    stored_as = (sum(x.width for x in parts), 1, size)
    return [
        Convolution(
            x,
            Weight(f"{name}.weight", (x.width, size), within=within, stored_as=stored_as),
            Weight(f"{name}.bias", (x.width,), within=within) if bias else None,
            activation,
        )
        for x, within in zip(parts, side_by_side(*(x.width for x in parts)), strict=True)
    ]


def short_convolution(config: Config) -> Block:
    """LFM's block: a convolution between two gates, with no activation."""
    size, bias = kernel_size(config, "conv_L_cache", 3), config.flag("conv_bias")

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.conv"
        before, after, values = split_linear(x, f"{name}.in_proj", [x.width] * 3, bias=bias)
        [mixed] = convolve([Multiply(values, before)], f"{name}.conv", size, None, bias=bias)
        return linear(Multiply(mixed, after), f"{name}.out_proj", x.width, bias=bias)

    return block


def gated_delta_net(config: Config, *, by_key_head: bool = False) -> Block:
    """Qwen's linear attention. The gate comes after the norm, which is of each head.

    With `by_key_head`, there are two projections, `[q | k | v | z]` and `[b | a]`, and each has
    all that belongs to one key head before the next.
    """
    key_heads = config.count("linear_num_key_heads", 16)
    value_heads = config.count("linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    key_size = config.count("linear_key_head_dim", 128, maximum=MAX_HEAD_SIZE)
    value_size = config.count("linear_value_head_dim", 128, maximum=MAX_HEAD_SIZE)
    size = kernel_size(config, "linear_conv_kernel_dim", 4)
    if (gate_type := config.text("output_gate_type", "silu")) not in OUTPUT_GATES:
        raise config.invalid("output_gate_type", f"one of {', '.join(OUTPUT_GATES)}")

    def project(x: Node, name: str) -> list[Node]:
        keys, values = key_heads * key_size, value_heads * value_size
        if by_key_head:
            return [
                *split_linear(x, f"{name}_qkvz", [keys, keys, values, values], runs=key_heads),
                *split_linear(x, f"{name}_ba", [value_heads, value_heads], runs=key_heads),
            ]
        return [
            *split_linear(x, f"{name}_qkv", [keys, keys, values]),
            linear(x, f"{name}_z", values),
            linear(x, f"{name}_b", value_heads),
            linear(x, f"{name}_a", value_heads),
        ]

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.linear_attn"
        *qkv, gate, beta, dt = project(x, f"{name}.in_proj")
        queries, keys, values = convolve(
            qkv, f"{name}.conv1d", size, activation(config), bias=False
        )
        a_log, dt_bias = (Weight(f"{name}.{part}", (value_heads,)) for part in ("A_log", "dt_bias"))
        mixed = DeltaRule(values, queries, keys, key_size, dt, beta, a_log, dt_bias)
        scale = Weight(f"{name}.norm.weight", (value_size,))
        normed = GroupNorm(mixed, value_size, scale, norm_eps(config))
        return linear(Glu(gate, normed, OUTPUT_GATES[gate_type]), f"{name}.out_proj", x.width)

    return block


def kimi_delta_attention(config: Config, log_decay_bound: float = 0.0) -> Block:
    """The delta rule with a decay for each key channel. That and the gate are of a low rank.

    The second name of a tensor is the one that transformers has in memory.
    """
    heads = config.count("linear_num_heads", 32)
    head_size = config.count("linear_head_dim", 128, maximum=MAX_HEAD_SIZE)
    width, size = heads * head_size, kernel_size(config, "linear_conv_kernel_dim", 4)

    def convolved(x: Node, name: str, part: str, within: Fused | None) -> Node:
        shape = width, size
        fused = Weight(
            f"{name}.conv1d.weight", shape, within=within, stored_as=(3 * width, 1, size)
        )
        own = f"{name}.{part}_conv1d.weight"
        weight = Weight(own, shape, stored_as=(width, 1, size), alternative=fused)
        return Convolution(x, weight, activation=activation(config))

    def block(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.self_attn"

        def of_decay(part: str, *shape: int) -> Weight:
            return either((f"{name}.{part}", f"{name}.forget_gate.{part}"), shape)

        qkv = [linear(x, f"{name}.{part}_proj", width) for part in "qkv"]
        beta, gate = linear(x, f"{name}.b_proj", heads), linear(x, f"{name}.g_a_proj", head_size)
        dt = Linear(x, of_decay("f_a_proj.weight", head_size, x.width))
        dt = Linear(dt, of_decay("f_b_proj.weight", width, head_size))
        queries, keys, values = (
            convolved(each, name, part, within)
            for each, part, within in zip(qkv, "qkv", side_by_side(*[width] * 3), strict=True)
        )
        a_log, dt_bias = of_decay("A_log", heads), of_decay("dt_bias", width)
        mixed = DeltaRule(
            values, queries, keys, head_size, dt, beta, a_log, dt_bias, log_decay_bound
        )
        scale = Weight(f"{name}.o_norm.weight", (head_size,))
        normed = GroupNorm(mixed, head_size, scale, norm_eps(config))
        gated = Glu(linear(gate, f"{name}.g_b_proj", width), normed, SIGMOID)
        return linear(gated, f"{name}.o_proj", x.width)

    return block


@dataclass(frozen=True)
class Mamba2:
    """A Mamba-2 block's settings, for which every family has keys of its own."""

    num_heads: int
    head_size: int
    num_groups: int  # of heads that share B, C and a norm
    state_size: int
    kernel_size: int
    activation: Activation
    dt_limits: tuple[float, float]
    eps: float
    bias: bool
    convolution_bias: bool

    def __call__(self, x: Node, name: str) -> Node:
        """The gate comes before the norm."""
        width, grouped = self.num_heads * self.head_size, self.num_groups * self.state_size
        widths = [width, width, grouped, grouped, self.num_heads]
        gate, *xbc, dt = split_linear(x, f"{name}.in_proj", widths, bias=self.bias)
        values, b, c = convolve(
            xbc, f"{name}.conv1d", self.kernel_size, self.activation, bias=self.convolution_bias
        )
        a_log, dt_bias, d = (
            Weight(f"{name}.{part}", (self.num_heads,)) for part in ("A_log", "dt_bias", "D")
        )
        mixed = SelectiveScan(values, b, c, self.state_size, dt, a_log, dt_bias, d, self.dt_limits)
        scale = Weight(f"{name}.norm.weight", (width,))
        normed = GroupNorm(Glu(gate, mixed, SILU), width // self.num_groups, scale, self.eps)
        return linear(normed, f"{name}.out_proj", x.width, bias=self.bias)


def mamba_groups(config: Config, key: str, default: int, num_heads: int) -> int:
    groups = config.count(key, default)
    if num_heads % groups:
        raise config.invalid(key, f"a divisor of the {num_heads} Mamba heads")
    return groups


def dt_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float]:
    """The bounds of Mamba's step. Configs spell infinity bare, as 1e308, or in an object."""
    match config.values.get(key):
        case None:
            return 0.0, math.inf
        case [int() | float() as low, {"__float__": "Infinity"}] if 0 <= low <= MAX_NUMBER:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= min(high, MAX_NUMBER):
            return float(low), float(high) if high <= MAX_NUMBER else math.inf
    raise config.invalid(key, "a lower and an upper bound, from 0")

"""The kernels that keep a state in a slot."""

from functools import partial

import pytest
import torch

from stoker.backends.torch import ops
from stoker.backends.torch.interface import NO_SLOT, StateSlots
from stoker.backends.torch.triton.convolution import convolve
from stoker.backends.torch.triton.scan import delta_rule, selective_scan
from stoker.graph.ops import Activation
from tests.triton_kernels.comparing import assert_close, integers, rows_apart

pytestmark = pytest.mark.slow

ROWS, SLOTS = 13, 8
# Each span's rows, the slot that it reads, and the slot that it writes after some of its rows.
SPANS = [(1, 5, {0: 0}), (7, NO_SLOT, {1: 1, 6: 2}), (2, 5, {0: 6, 1: 3}), (1, 7, {0: 4})]


def convolution(dtype, width, taps, plain=False):
    """The kernel, a state's shape, the inputs with a row for each token, and the rest."""
    options = {} if plain else {"bias": torch.randn(width), "activation": Activation("silu")}
    options["weight"] = torch.randn(taps, width).T
    return convolve, (taps - 1, width), [rows_apart(ROWS, width, dtype)], options


def scan(kernel, dtype, heads, size, groups, key_size, limits=(0.0, torch.inf), by_key=False):
    steps = heads * key_size if by_key else heads
    widths = [heads * size, groups * key_size, groups * key_size, steps]
    options = {"a_log": torch.randn(heads) - 2, "dt_bias": torch.randn(steps), "invariant": True}
    if kernel is delta_rule:
        widths.append(heads)
    else:
        options |= {"d": torch.randn(heads), "dt_limits": limits}
    return kernel, (heads, size, key_size), [rows_apart(ROWS, n, dtype) for n in widths], options


def bounded_decay():
    *case, options = scan(delta_rule, torch.float32, 3, 5, 1, 12, by_key=True)
    return *case, options | {"log_decay_bound": -2.0}


CASES = {
    "convolution": partial(convolution, torch.bfloat16, 150, 4),
    "plain convolution": partial(convolution, torch.float32, 1, 7, plain=True),
    "delta rule": partial(scan, delta_rule, torch.bfloat16, 2, 12, 1, 128),
    "ragged delta rule": partial(scan, delta_rule, torch.float32, 6, 5, 2, 12),
    "decays by key": partial(scan, delta_rule, torch.float32, 3, 5, 1, 12, by_key=True),
    "bounded decay": bounded_decay,
    "selective scan": partial(scan, selective_scan, torch.float16, 1, 16, 1, 128),
    "ragged selective scan": partial(scan, selective_scan, torch.float32, 4, 3, 2, 3, (0.4, 1.1)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def slots_of(spans, rows):
    """With a padding sequence, and with padding up to this many rows."""
    starts, entries = [0], []
    for size, read, writes in spans:
        starts.append(starts[-1] + size)
        entries += [(row, read, writes.get(row, NO_SLOT)) for row in range(size)]
    entries += [(0, NO_SLOT, NO_SLOT)] * (rows - len(entries))
    return StateSlots(integers([*starts, starts[-1]]), *map(integers, zip(*entries, strict=True)))


def pool(shape):
    """All NaN, and a layer's states within it."""
    whole = torch.full((SLOTS, torch.Size(shape).numel() + 16), torch.nan)
    return whole, whole[:, 8:-8].unflatten(1, shape)


@each_case
def test_results_and_states_are_the_plain_ops(case):
    kernel, shape, (x, *others), options = case()
    before, slots = torch.randn(2, *shape), slots_of(SPANS, ROWS)
    real = int(slots.row_starts[-1])
    for each in (x, *others):
        each[real:] = torch.nan

    def run(function):
        whole, states = pool(shape)
        states[5::2] = before
        result = function(x, states, slots, *others, **options)
        assert torch.equal(states[5::2], before)
        assert whole.isnan().sum() == whole.numel() - states.numel()
        return result[:real], states

    for actual, expected in zip(run(kernel), run(getattr(ops, kernel.__name__)), strict=True):
        assert_close(actual, expected)


@each_case
def test_bits_depend_on_no_cut_and_no_neighbour(case):
    kernel, shape, inputs, options = case()
    _, states = pool(shape)

    def run(rows, *spans):
        x, *others = (each[rows] for each in inputs)
        return kernel(x, states, slots_of(spans, len(x)), *others, **options)

    whole = run(slice(0, 6), (6, NO_SLOT, {1: 0, 5: 1}))
    # The first span reads a slot of NaN.
    second = run(slice(0, 3), (2, 7, {1: 6}), (1, 0, {0: 2}))[2:]
    third = run(slice(3, 6), (3, 2, {2: 3}))
    assert torch.equal(torch.cat([second, third]), whole[2:])
    assert torch.equal(states[3], states[1])


def test_a_tiny_step_keeps_its_precision():
    """Trained biases put steps near 0.001, where `log(1 + exp(x))` has lost half its digits."""
    dt, ones = torch.linspace(-30, 100, 14)[None], torch.ones(1, 14)
    zeros, states = torch.zeros(14), torch.zeros(1, 14, 1, 1)
    options = {"a_log": zeros, "dt_bias": zeros, "d": zeros, "dt_limits": (0.0, torch.inf)}
    slots = slots_of([(1, NO_SLOT, {0: 0})], 1)
    steps = selective_scan(ones, states, slots, ones, ones, dt, **options)
    torch.testing.assert_close(steps, dt.double().exp().log1p().float(), rtol=1e-5, atol=0)

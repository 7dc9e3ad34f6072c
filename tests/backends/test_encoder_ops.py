"""Bidirectional ranges, named inputs, pooling and adapters on toy graphs, against torch."""

import functools
import zlib
from array import array
from itertools import count, pairwise

import numpy as np
import pytest

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.backends.torch.backend import plain_cpu_backend
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import POOLED, Sampling, Span
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from stoker.weights.writes import adapter_weights
from tests.support.running import DISTINCT_KERNELS

WIDTH, HEAD, TOKENS = 40, 20, 50
LIMITS = StepLimits(max_tokens=400, max_sequences=4, max_outputs=400, max_context=400)


class RandomWeights:
    def read(self, weight, expert=0):
        if weight.name in ("low", "high"):
            return Tensor("float32", np.float32([-0.8 if weight.name == "low" else 1.1]))
        values = random_rows(f"{weight.name} {expert}", *weight.shape)
        return Tensor("float32", values * weight.shape[1] ** -0.5 if values.ndim == 2 else values)

    def release(self):
        pass


def random_rows(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def linear(x, name, width=WIDTH, route=None):
    weight = ops.Weight(name, (width, x.width), len(route.held) if route else 0)
    return ops.Linear(x, weight, route=route)


def attend(x, name, rope=None, **options):
    queries, keys, values = (linear(x, name + part) for part in "qkv")
    attended = ops.Attention(queries, keys, values, rope, HEAD, 0.5, **options)
    return ops.Add(x, linear(attended, name + "o"))


def tower(kind):
    pixels, turns = ops.Input("pixels", 21), ops.Input("turns", HEAD)
    x = ops.Clamp(linear(pixels, "in"), *(vector(n, 1) for n in ("low", "high")))
    for axis in "xy":
        x = ops.Add(x, ops.Embed(ops.Weight(f"table {axis}", (7, WIDTH)), ops.IntInput(axis)))
    places = ops.Weight("places", (402, WIDTH))
    x = ops.Add(x, ops.Embed(places, ops.POSITIONS, held=range(-2, 400)))
    for name in ("gelu", "relu", "tanh"):
        x = attend(x, name, turns, bidirectional=True, rope_parts=2)
        x = ops.Activate(linear(x, name), ops.Activation(name))
    pooled = ops.Pool(x, kind, 3 if kind == "joined" else 1)
    scaled = ops.Scale(linear(pooled, "out"), 0.5, vector("factors"), vector("bias"))
    return ops.Graph({POOLED: scaled}, 400, whole_spans=True)


def decoder(num_adapters=2):
    x = ops.Input("rows", WIDTH, ops.Embed(ops.Weight("table", (TOKENS, WIDTH))))
    text_ids = ops.IntInput("text_ids", otherwise="token")
    x = ops.Add(x, ops.Embed(ops.Weight("second table", (TOKENS, WIDTH)), text_ids))
    route = ops.adapter_route(num_adapters) if num_adapters else None
    for name, options in enumerate(
        [{"window": 9, "bidirectional": True}, {"bidirectional": True}, {}]
    ):
        x = attend(x, str(name), **options)
        if route:
            term = linear(linear(x, f"a{name}", 4, route), f"b{name}", route=route)
            x = ops.Add(x, ops.Combine(term, route))
    return select_outputs(ops.Graph({POOLED: x}, 400))


def vector(name, width=WIDTH):
    return ops.Weight(name, (width,))


def run(graph, kernels, steps, threads=1):
    """`kernels` is a name or a backend. A step lists (sequence, start, end, a span's fields)."""
    spec = ModelSpec(graph, "float32", LIMITS)
    if kernels == "torch":
        executable = plain_cpu_backend(1).compile(spec)
    elif isinstance(kernels, str):
        executable = CpuExecutable(spec, Kernels(kernels), threads)
    else:
        executable = kernels.compile(spec)
    runner, pages = executable.load(RandomWeights(), 300, lambda count: None), count()
    slots = [(weight, n) for weight in adapter_weights(graph) for n in range(weight.experts)]
    if slots:
        runner.write({slot: RandomWeights().read(*slot) for slot in slots})

    @functools.cache
    def tables(sequence):
        return [array("i", [next(pages) for _ in range(25)]) for _ in executable.pages.groups]

    def span(sequence, start, end, fields):
        tokens = array("i", [(i * i + sequence) % TOKENS for i in range(end)])
        fields = {"first_output": start} | fields
        return Span(
            tokens, end, start, end, page_tables=tables(sequence), sampling=Sampling(), **fields
        )

    vectors = []
    for step in steps:
        runner.submit([span(*each) for each in step])
        vectors += [sample.outputs[POOLED] for sample in runner.collect()]
    runner.close()
    return np.array(vectors)


def picture(sequence, size):
    rows, places = random_rows(f"picture {sequence}", size, 21 + HEAD), np.arange(size) ** 2
    values = {"pixels": rows[:, :21], "turns": rows[:, 21:], "x": places % 7, "y": places // 7 % 7}
    inputs = {name: [(0, each)] for name, each in values.items()}
    return (
        sequence,
        0,
        size,
        {"first_output": size - size // 3, "bidirectional_ranges": [(0, size)], "inputs": inputs},
    )


def prompt(sequence, start=0, end=290, slot=0):
    runs = [(a, b) for a, b in [(3, 20), (20, 22), (240, 281)] if a < end and b > start]
    rows = [
        (max(a, start), random_rows(str(a), b - a, WIDTH)[max(0, start - a) :]) for a, b in runs
    ]
    inputs = {"rows": rows, "text_ids": [(at, [0] * len(values)) for at, values in rows]}
    return (
        sequence,
        start,
        end,
        {"bidirectional_ranges": runs, "inputs": inputs, "adapter_slot": slot},
    )


PICTURES = [picture(0, 300), picture(1, 3), picture(2, 33)]


@pytest.mark.parametrize("kind", ["mean", "first", "max", "joined"])
def test_a_tower_matches_torch_with_the_same_bits_in_any_batch(kind):
    expected = run(tower(kind), "torch", [PICTURES])
    assert expected.shape == (112, WIDTH)
    for kernels in DISTINCT_KERNELS:
        together = run(tower(kind), kernels, [PICTURES])
        np.testing.assert_allclose(together, expected, atol=2e-4)
        apart = run(tower(kind), kernels, [[each] for each in PICTURES], threads=2)
        assert together.tobytes() == apart.tobytes()


@pytest.mark.parametrize("kernels", DISTINCT_KERNELS)
def test_a_decoder_matches_torch_with_the_same_bits_in_any_chunks(kernels):
    whole = run(decoder(), kernels, [[prompt(0, slot=2)]])
    np.testing.assert_allclose(whole, run(decoder(), "torch", [[prompt(0, slot=2)]]), atol=2e-3)
    cuts = [0, 2, 20, 239, 281, 282, 290]
    chunks = [[prompt(0, start, end, slot=2)] for start, end in pairwise(cuts)]
    again = [prompt(0, 250, 290, slot=2)]  # from within a block, as after a prefix hit
    parts = run(decoder(), kernels, [*chunks, again], threads=2)
    assert parts.tobytes() == whole.tobytes() + whole[250:].tobytes()


def test_adapters_share_a_batch_without_touching_each_other():
    kernels, spans = DISTINCT_KERNELS[0], [prompt(slot, end=30, slot=slot) for slot in range(3)]
    together = run(decoder(), kernels, [spans])
    assert together.tobytes() == run(decoder(), kernels, [[span] for span in spans]).tobytes()
    base = run(decoder(num_adapters=0), kernels, [spans])
    assert (together[:30] == base[:30]).all() and (together[30:] != base[30:]).all()

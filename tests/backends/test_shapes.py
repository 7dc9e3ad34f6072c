"""Sizes that fill no vector, tile or page, in steps that use all the room a runner has."""

import random
from array import array
from contextlib import closing

import numpy as np
import pytest

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.backends.torch.backend import plain_cpu_backend
from stoker.contracts.batch import LOGITS, Sampling, Span
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from tests.backends.comparison import CASES, COARSE, RandomWeights, linear
from tests.support.running import DISTINCT_KERNELS
from tests.support.tiers import seeds


def odd_graph(rng):
    width, inner, vocabulary = rng.choices([1, 2, 15, 17, 31, 32, 33, 65, 161], k=3)
    head, kv_heads, sharing = rng.choice(
        [(2, 1, 1), (2, 1, 49), (6, 3, 7), (18, 2, 13), (34, 1, 3), (498, 1, 1), (512, 1, 2)]
    )
    experts = rng.choice([1, 2, 17])

    x = ops.Embed(ops.Weight("table", (vocabulary, width)))
    x = ops.Norm(x, ops.Weight("norm", (width,)), 1e-6)
    queries = linear(x, "q", sharing * kv_heads * head)
    keys, values = (linear(x, name, kv_heads * head) for name in "kv")
    rope = ops.RopeTable(tuple(0.5**i for i in range(head // 2)))
    window = rng.choice([None, None, 1, 16, 17])
    attended = ops.Attention(queries, keys, values, rope, head, head**-0.5, window=window)
    x = ops.Add(x, linear(attended, "o", width))
    route = ops.Route(linear(x, "router", experts), rng.choice([1, experts]), renormalise=False)
    gate, up = (linear(x, name, inner, route) for name in ("gate", "up"))
    down = linear(ops.Glu(gate, up, ops.Activation("silu")), "down", width, route)
    return ops.Graph(
        {LOGITS: linear(ops.Add(x, ops.Combine(down, route)), "head", vocabulary)}, 999
    )


def logits(graph, case, kernels, length, step_tokens, threads):
    """Each position's, in order of size."""
    graph, size = select_outputs(graph), graph.vocab_size
    forms = {w: case.form for w in graph.weights if case.form and len(w.shape) == 2}
    limits = StepLimits(step_tokens, 1, step_tokens, length + 1)
    spec = ModelSpec(
        graph, case.dtype, limits, "raw_logits", quantizations=forms, kv_cache_dtype=case.cache
    )
    if kernels == "torch":
        executable = plain_cpu_backend(threads).compile(spec)
    else:
        executable = CpuExecutable(spec, Kernels(kernels), threads)
    tokens = array("i", (~(i * i // 3) % size for i in range(length + 1)))
    pages = array("i", reversed(range(-(-length // PAGE_TOKENS))))
    weights, sampling = RandomWeights(forms if case.stored else {}), Sampling(prompt_logprobs=size)
    rows = []
    with closing(executable.load(weights, len(pages), lambda count: None)) as runner:
        for start in range(0, length, step_tokens):
            end = min(start + step_tokens, length)
            runner.submit([Span(tokens, len(tokens), start, end, start, [pages], sampling)])
            rows += [sample.logprobs.top_logprobs for sample in runner.collect()]
    return np.float32(rows)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", seeds(3, quick_every=3))
def test_odd_sizes_give_the_logits_of_torch_and_the_same_bits_in_any_steps(name, seed):
    rng, case = random.Random(f"{name} {seed}"), CASES[name]
    graph, length = odd_graph(rng), rng.choice([1, 9, 17, 97, 259])
    expected = logits(graph, case, "torch", length, length, 1)
    rounding = 1e-5 if case.dtype == "float32" else COARSE
    for isa in DISTINCT_KERNELS:
        whole = logits(graph, case, isa, length, length, 1)
        assert whole.tobytes() == logits(graph, case, isa, length, 1 + length // 7, 3).tobytes()
        # The median, since rounding sends a few tokens to other experts.
        assert np.median(np.abs(whole - expected)) < rounding * np.abs(expected).max()

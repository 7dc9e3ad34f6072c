"""Sequences that share pages in a step, and queries for the outputs alone, on toy graphs."""

import random
from array import array
from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.backends.torch.backend import plain_cpu_backend
from stoker.contracts.batch import POOLED, Sampling, Span
from stoker.contracts.cache import NO_PAGE, PAGE_TOKENS, pages_for
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs, select_queries
from stoker.graph.spec import ModelSpec
from tests.backends.test_encoder_ops import HEAD, TOKENS, WIDTH, RandomWeights, linear, vector
from tests.support.running import DISTINCT_KERNELS
from tests.support.tiers import slow

CONTEXT = 1100
LIMITS = StepLimits(CONTEXT, max_sequences=64, max_outputs=CONTEXT, max_context=CONTEXT)


def model(sharing, window):
    """A layer with a cache, and one that borrows it."""
    x = ops.Embed(ops.Weight("table", (TOKENS, WIDTH)))
    queries, keys, values = linear(x, "q", sharing * WIDTH), linear(x, "k"), linear(x, "v")
    rope = ops.RopeTable(tuple(0.5**i for i in range(HEAD // 2)))
    sinks = vector("sinks", queries.width // HEAD)
    owner = ops.Attention(queries, keys, values, rope, HEAD, 2.0, window, sinks=sinks)
    x = ops.Add(x, linear(owner, "o"))
    queries = linear(x, "q2", owner.width)
    borrower = replace(owner, queries=queries, keys=None, values=None, borrows=owner)
    return select_outputs(ops.Graph({POOLED: linear(borrower, "o2")}, CONTEXT))


def latent_model(heads, size=HEAD):
    x = ops.Embed(ops.Weight("table", (TOKENS, WIDTH)))
    queries, keys = linear(x, "q", heads * size), linear(x, "k", size)
    rotary = {"rotary_queries": linear(x, "rq", heads * 4), "rotary_keys": linear(x, "rk", 4)}
    attended = ops.Attention(queries, keys, None, ops.RopeTable((1, 0.1)), size, 2.0, **rotary)
    return select_outputs(ops.Graph({POOLED: linear(attended, "o")}, CONTEXT))


def family(rng, size):
    """Sequences that branch from each other: (tokens, pages, how many tokens are inherited)."""
    pages, members = count(), []
    for _ in range(size):
        tokens, table, _ = rng.choice(members[:4] or [([], [], 0)])
        kept = min(rng.choice([0, 240, 256, 512, 528, 768, 768]), len(tokens) - 20)
        kept = max(0, kept) // PAGE_TOKENS * PAGE_TOKENS
        length = kept + rng.choice([1, 2, 15, 40, 255, 257]) if members else 1000
        fresh = [next(pages) for _ in range(pages_for(length - kept))]
        tokens = tokens[:kept] + rng.choices(range(TOKENS), k=length - kept)
        members.append((tokens, table[: kept // PAGE_TOKENS] + fresh, kept))
    return members, next(pages)


def span(member, start, end, first_output, window=None):
    tokens, table, _ = member
    gone = max(0, start - window + 1) // PAGE_TOKENS if window else 0
    tables = [array("i", [NO_PAGE] * gone + table[gone : pages_for(end)])]
    return Span(array("i", tokens), len(tokens), start, end, first_output, tables, Sampling())


def run(graph, kernels, num_pages, steps, threads=1, cache=None):
    spec = ModelSpec(graph, "float32", LIMITS, kv_cache_dtype=cache)
    if kernels == "torch":
        executable = plain_cpu_backend(1).compile(spec)
    else:
        executable = CpuExecutable(spec, Kernels(kernels), threads)
    rows = []
    with closing(executable.load(RandomWeights(), num_pages, lambda count: None)) as runner:
        for step in steps:
            runner.submit(step)
            rows += [sample.outputs[POOLED] for sample in runner.collect()]
    return np.array(rows)


@pytest.mark.parametrize(
    ("sharing", "window", "cache"),
    [
        (1, 300, "float8_e4m3fn"),
        pytest.param(1, None, None, marks=slow),
        pytest.param(3, None, "bfloat16", marks=slow),
        pytest.param(4, 600, None, marks=slow),
        pytest.param("latent", None, "bfloat16", marks=slow),
    ],
)
def test_sequences_that_share_pages_get_the_bits_of_each_alone(sharing, window, cache):
    rng = random.Random(f"{sharing} {window}")
    members, num_pages = family(rng, 24)
    prompts, last = [], []
    for member in members:
        tokens, _, kept = member
        end = len(tokens)
        start = max(kept, end - rng.choice([1, 1, 1, 3, 20]))
        prompts += [[span(member, kept, start, start)]] * (kept < start)
        last.append(span(member, start, end, rng.choice([start, start, end - 1, end]), window))
    rng.shuffle(last)

    graph = latent_model(7) if sharing == "latent" else model(sharing, window)
    for kernels in DISTINCT_KERNELS:
        alone = run(graph, kernels, num_pages, prompts + [[each] for each in last], 1, cache)
        for each, threads in (graph, 1), (select_queries(graph), 1), (select_queries(graph), 5):
            together = run(each, kernels, num_pages, [*prompts, last], threads, cache)
            assert together.tobytes() == alone.tobytes()
    if cache is None:
        expected = run(graph, "torch", num_pages, [*prompts, last])
        np.testing.assert_allclose(alone, expected, atol=1e-3)


@pytest.mark.parametrize(("threads", "is_latent"), [(2, False), (7, False), (3, True)])
def test_many_samples_of_one_prompt_are_split_between_threads(threads, is_latent):
    """One band of rows with a long context, whose segments go to different threads."""
    prompt, table = random.Random(0).choices(range(TOKENS), k=1024), list(range(64))
    samples = [([*prompt, n], [*table, 64 + n], 1024) for n in range(11)]
    first = [span((prompt, table, 0), 0, 1024, 1024)]
    last = [span(sample, 1024, 1025, 1024) for sample in samples]
    graph = select_queries(latent_model(50, 48) if is_latent else model(2, None))
    kernels = DISTINCT_KERNELS[0]
    alone = run(graph, kernels, 75, [first, *([each] for each in last)])
    assert len({row.tobytes() for row in alone}) == len(samples)
    assert run(graph, kernels, 75, [first, last], threads).tobytes() == alone.tobytes()

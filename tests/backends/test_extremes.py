"""Values that are not finite harm only the rows that see them, and no offset is too large."""

import functools
import math
import random
from array import array
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels, supported_instruction_sets
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import LOGITS, NO_TOKEN, Sampling, Span
from stoker.contracts.cache import FULL, NO_PAGE, PAGE_TOKENS
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.lora import with_adapters
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from stoker.weights.writes import adapter_weights
from tests.backends.comparison import CASES, RandomWeights, linear

WIDTH, HEAD, VOCABULARY, EXPERTS, WINDOW = 75, 18, 37, 5, 21
LENGTH, SPOILT = 45, 33  # the tile of this position starts in the page before it
PAGES = 3  # of one sequence, in each group
LIMITS = StepLimits(4 * LENGTH, 4, 4 * LENGTH, 1 << 25)
CLEAN, SOUND_ADAPTER, BROKEN_ADAPTER = range(3)
FORMATS = ["float32", "float16", "bfloat16", "e4m3 cache", "e4m3", "int8", "to 4 bits"]

every_isa = pytest.mark.parametrize("isa", supported_instruction_sets())


def attend(x, name, window):
    heads = [linear(x, name + part, 2 * HEAD) for part in "qkv"]
    attended = ops.Attention(*heads, None, HEAD, 0.3, window=window)
    return ops.Add(x, linear(attended, name + "o", WIDTH))


def tokens_or_rows():
    return ops.Input("rows", WIDTH, ops.Embed(ops.Weight("table", (VOCABULARY, WIDTH))))


@functools.cache
def toy_graph():
    """No norm comes before the first values, so that a large input overflows a float16 cache."""
    x = attend(tokens_or_rows(), "first", None)
    x = attend(ops.Norm(x, None, 1e-6), "second", WINDOW)
    route = ops.Route(linear(x, "router", EXPERTS), 2, renormalise=True)
    gate, up = linear(x, "gate", 41, route), linear(x, "up", 41, route)
    down = linear(ops.Glu(gate, up, ops.Activation("silu")), "down", WIDTH, route)
    graph = ops.Graph(
        {LOGITS: linear(ops.Add(x, ops.Combine(down, route)), "head", VOCABULARY)}, LENGTH
    )
    adapted = [weight for weight in graph.weights if weight.name.startswith("second")]
    return with_adapters(select_outputs(graph), adapted, slots=2, rank=5)


def load(graph, isa, name="float32", num_pages=8 * PAGES, threads=2, **settings):
    case, slots = CASES[name], adapter_weights(graph)
    forms = {weight: case.form for weight in graph.weights if case.form and weight not in slots}
    spec = ModelSpec(
        graph, case.dtype, LIMITS, quantizations=forms, kv_cache_dtype=case.cache, **settings
    )
    weights = RandomWeights(forms if case.stored else {})
    runner = CpuExecutable(spec, Kernels(isa), threads).load(weights, num_pages, lambda count: None)
    for weight in slots:
        broken = Tensor("float32", np.full(weight.shape, np.nan, np.float32))
        runner.write({(weight, 0): weights.read(weight), (weight, 1): broken})
    return closing(runner)


def span(place, start=0, end=LENGTH, *, slot=CLEAN, spoil=None, at=SPOILT):
    """All sequences have the same tokens. One's `place` says which pages it has."""
    tokens = array("i", (i * i % VOCABULARY for i in range(LENGTH + 1)))
    firsts = (2 * place * PAGES, (2 * place + 1) * PAGES)
    tables = [array("i", range(first, first + PAGES)) for first in firsts]
    rows = [] if spoil is None else [(at, np.full((1, WIDTH), spoil, np.float32))]
    sampling = Sampling(prompt_logprobs=VOCABULARY)
    return Span(
        tokens,
        len(tokens),
        start,
        end,
        start,
        tables,
        sampling,
        inputs={"rows": rows},
        adapter_slot=slot,
    )


def step(runner, *spans):
    """The samples of each span."""
    runner.submit(spans)
    samples = iter(runner.collect())
    return [[next(samples) for _ in range(each.first_output, each.end)] for each in spans]


def failures(samples):
    return [sample.token_id == NO_TOKEN for sample in samples]


@every_isa
@pytest.mark.parametrize("name", FORMATS)
def test_what_is_not_finite_reaches_no_other_sequence(isa, name):
    """Not through the step that they share, nor through the pages and scratch that it leaves."""

    def healthy(*positions):
        return span(0, *positions), span(2, *positions, slot=SOUND_ADAPTER)

    with load(toy_graph(), isa, name) as runner:
        expected = step(runner, *healthy())
        assert not any(failures(expected[0] + expected[1])) and expected[0] != expected[1]

        step(runner, *(span(place, spoil=math.nan, at=0) for place in range(4)))
        for start, end in [(0, 35), (35, 36)]:  # the second leaves its page part empty
            plain, adapted = healthy(start, end)
            spoilt = span(1, start, end, spoil=math.inf, at=end - 1)
            got = step(runner, plain, spoilt, adapted, span(3, start, end, slot=BROKEN_ADAPTER))
            assert got[::2] == [samples[start:end] for samples in expected]
            assert failures(got[1])[-1] and all(failures(got[3]))


@every_isa
@pytest.mark.parametrize(
    ("name", "spoil"), [("float32", -math.inf), ("bfloat16", math.nan), ("float16", 1e7)]
)
def test_it_reaches_no_earlier_token_and_every_later_one(isa, name, spoil):
    """The pages of the earlier tokens are a prefix, which any other request may be given."""
    with load(toy_graph(), isa, name) as runner:
        [expected] = step(runner, span(0))
        [spoilt] = step(runner, span(1, spoil=spoil))
        assert spoilt[:SPOILT] == expected[:SPOILT] and all(failures(spoilt[SPOILT:]))
        assert step(runner, span(1, 2 * PAGE_TOKENS)) == [expected[2 * PAGE_TOKENS :]]


@every_isa
def test_far_pages_and_positions_give_the_bits_of_near_ones(isa):
    """A window sees the same wherever it is, if the segments fall alike."""
    graph = select_outputs(
        ops.Graph({LOGITS: attend(tokens_or_rows(), "only", WINDOW)}, LIMITS.max_context)
    )
    num_pages, far = 1 << 19, 1 << 24  # over 4 GiB, and beyond the whole numbers of a float32

    def samples(runner, origin, pages):
        tokens = array("i", [0]) * origin + span(0).tokens
        table = array("i", [NO_PAGE]) * (origin // PAGE_TOKENS - 4) + array("i", [0, 1, *pages])
        sampling, end = Sampling(prompt_logprobs=VOCABULARY), origin + LENGTH
        earlier = Span(tokens, len(tokens), origin - 32, origin, origin, [table], sampling)
        step(runner, earlier)
        return step(runner, replace(earlier, start=origin, end=end))[0]

    with load(graph, isa, num_pages=num_pages) as runner:
        near = samples(runner, 256, range(2, 7))
        assert samples(runner, far, [num_pages - 1, 7, num_pages - 2, 8, num_pages // 2]) == near
        assert not any(failures(near))


def odd_sampling(rng, size):
    return Sampling(
        temperature=rng.choice([0, 0.01, 1, 2]),
        top_k=rng.choice([0, rng.randrange(size), size - 1]),
        top_p=rng.choice([1, 1e-30, 0.5, 1 - 1e-16]),
        min_p=rng.choice([0, 0, 5e-324, 0.5, 1]),
        repetition_penalty=rng.choice([1, 1, 1e-20, 1e20]),
        frequency_penalty=rng.choice([0, -2]),
        logit_bias=rng.choice([{}, {size - 1: 100.0}]),
        allowed_token_ids=rng.choice([None, None, [size - 1]]),
        seed=rng.getrandbits(64),
        logprobs=rng.choice([0, 1, size]),
    )


@every_isa
@pytest.mark.parametrize("size", [1, 15, 16, 33])
def test_any_logits_give_a_possible_token_or_none(isa, size):
    graph = ops.Graph({LOGITS: ops.Select(ops.Input("rows", size))}, 2, page_groups=(FULL,))
    odd = [math.nan, math.inf, -math.inf, 3.4e38, -3.4e38, 1e-45, 0.0, -0.0, 1e30, -200, 1]
    rng, num_sampled = random.Random(size), 0
    with load(graph, isa, threads=1, logprobs_mode="processed_logprobs") as runner:
        for _ in range(200):
            logits = np.float32(rng.choices(rng.sample(odd, 3), [1, size, 3 * size], k=size))
            bits = rng.choice([2**size - 1, rng.getrandbits(size)])
            mask = array("I", bits.to_bytes(-(-size // 32) * 4, "little"))
            sampling, tokens = odd_sampling(rng, size), array("i", [size - 1])
            one = Span(
                tokens, 0, 0, 1, 0, [], sampling, mask=mask, inputs={"rows": [(0, logits[None])]}
            )
            [[(token, logprobs, _)]] = step(runner, one)

            ids = sampling.allowed_token_ids or range(size)
            possible = [i for i in ids if bits >> i & 1 and logits[i] > -math.inf]
            if not (possible and (logits < math.inf).all()):
                assert token == NO_TOKEN
            elif token == NO_TOKEN:  # only where the temperature makes the best logit overflow
                assert sampling.temperature == 0.01 and abs(logits[possible].max()) > 1e38
            else:
                num_sampled += 1
                top = logprobs.top_token_ids
                assert token in possible and logprobs.logprob <= 0
                assert len(set(top) & set(range(size))) == len(top) == sampling.logprobs
                assert logprobs.top_logprobs == sorted(logprobs.top_logprobs, reverse=True)
    assert num_sampled > 50

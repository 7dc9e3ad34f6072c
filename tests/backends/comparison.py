"""Every format on a toy graph: an instruction set against the portable kernels, and against itself.

It needs only numpy, so that it can run under emulation: `python comparison.py ISA`, where ISA is
the set that the processor should be given.
"""

import functools
import sys
import zlib
from array import array
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.checkpoint.quantized import E2M1, LEVELS, NF4, UINT4, Quantization, Quantized
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import LOGITS, Sampling, Span, Watermark
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from tests.support.watermark import detector_numbers

WIDTH, HEAD, VOCABULARY, EXPERTS = 96, 24, 75, 3
STEPS = range(1, 14)  # rows in each
TOKENS = sum(STEPS)
PAGES = -(-TOKENS // 16)
TEXT = array("i", (i * i // 3 % VOCABULARY for i in range(TOKENS + 1)))
TABLES = [array("i", reversed(range(PAGES)))]


class Case(NamedTuple):
    dtype: str
    tolerance: float  # of the mean difference of the logprobs, which spread by about 1
    form: Quantization | None = None
    stored: bool = False  # quantised in the checkpoint, not on loading
    cache: str | None = None
    is_latent: bool = False


# Where activations are rounded to 8 bits, a last bit of difference can tip one of them over.
FINE, COARSE = 1e-4, 0.02
ZEROS = Quantization("4bit", 32, "float16", UINT4, has_zeros=True)
CASES = {
    "float32": Case("float32", FINE),
    "float16": Case("float16", FINE),
    "bfloat16": Case("bfloat16", COARSE),
    "e4m3 cache": Case("bfloat16", COARSE, cache="float8_e4m3fn"),
    "e5m2 cache": Case("bfloat16", COARSE, cache="float8_e5m2"),
    "latent": Case("bfloat16", COARSE, is_latent=True),
    "latent in e4m3": Case("float32", COARSE, cache="float8_e4m3fn", is_latent=True),
    "e4m3": Case("float16", COARSE, Quantization("e4m3", 32), stored=True),
    "int8": Case("float16", COARSE, Quantization("int8", 0, "bfloat16"), stored=True),
    "4 bits with zeros": Case("float16", COARSE, ZEROS, stored=True),
    "mxfp4": Case("float16", COARSE, Quantization("4bit", 32, "e8m0", E2M1), stored=True),
    "nf4": Case("float16", COARSE, Quantization("4bit", 64, table=NF4), stored=True),
    "4 bits, decoded": Case("float32", FINE, ZEROS, stored=True),
    "e4m3, decoded": Case("float32", FINE, Quantization("e4m3", 0), stored=True),
    "to e4m3": Case("float16", COARSE, Quantization("e4m3", 0)),
    "to int8": Case("float16", COARSE, Quantization("int8", 32, "float16")),
    "to 4 bits": Case(
        "float16", COARSE, Quantization("4bit", 32, "float16", LEVELS, searched=True)
    ),
}


class RandomWeights(NamedTuple):
    stored: dict[ops.Weight, Quantization]

    def read(self, weight, expert=0):
        random = np.random.default_rng([zlib.crc32(weight.name.encode()), expert])
        if weight.name.endswith("_scale"):
            return Tensor("float32", random.uniform(0.3, 0.9, 1).astype(np.float32))
        if weight not in self.stored:
            values = random.standard_normal(weight.shape, np.float32)
            return Tensor("float32", values * WIDTH**-0.5 if values.ndim == 2 else values)
        form, (rows, depth) = self.stored[weight], weight.shape
        codes = random.integers(0, 256, (rows, form.row_bytes(depth)), np.uint8)
        if form.codes == "e4m3":
            codes[codes & 0x7F == 0x7F] = 0  # NaN
        groups = (rows, form.num_groups(depth))
        spread = np.std(form.table) if form.table else 90  # of the codes' values, roughly
        scales = (random.uniform(0.07, 0.14, groups) / spread).astype(np.float32)
        encoded = {
            "float32": scales,
            "float16": scales.astype(np.float16),
            "bfloat16": (scales.view(np.uint32) >> 16).astype(np.uint16),
            "e8m0": (scales.view(np.uint32) >> 23).astype(np.uint8),
        }[form.scale_dtype]
        zeros = random.integers(0, 17, groups, np.uint8) if form.has_zeros else None
        return Quantized(codes, Tensor(form.scale_dtype, encoded), zeros)

    def release(self):
        pass


def linear(x, name, width, route=None):
    weight = ops.Weight(name, (width, x.width), route.width if route else 0)
    return ops.Linear(x, weight, route=route)


def toy_graph(is_latent=False):
    """Every expert is chosen, so that rounding cannot change the route."""
    x = ops.Norm(ops.Embed(ops.Weight("table", (VOCABULARY, WIDTH))), None, 1e-6)
    q, k, v = linear(x, "q", WIDTH), linear(x, "k", 2 * HEAD), linear(x, "v", 2 * HEAD)
    rope = ops.RopeTable(tuple(0.5**i for i in range(HEAD // 2)))
    sinks = ops.Weight("sinks", (WIDTH // HEAD,))
    scales = {name: ops.Weight(name, (1,)) for name in ("key_scale", "value_scale")}
    heads = ops.Attention(q, k, v, rope, HEAD, 0.3, sinks=sinks, **scales)
    if is_latent:
        rotary = {"rotary_queries": q, "rotary_keys": ops.Slice(v, 0, HEAD)}
        absorbed = ops.HeadLinear(q, ops.Weight("absorb", (k.width, HEAD), 4, per_head=True))
        heads = replace(heads, queries=absorbed, values=None, head_size=k.width, **rotary)
    x = ops.Norm(ops.Add(x, linear(heads, "o", WIDTH)), ops.Weight("norm", (WIDTH,)), 1e-6)
    route = ops.Route(linear(x, "router", EXPERTS), EXPERTS, renormalise=True)
    gate, up = linear(x, "gate", 80, route), linear(x, "up", 80, route)
    down = linear(ops.Glu(gate, up, ops.Activation("silu")), "down", WIDTH, route)
    logits = linear(ops.Add(x, ops.Combine(down, route)), "head", VOCABULARY)
    return select_outputs(ops.Graph({LOGITS: logits}, TOKENS + 1))


def loaded(isa, name, threads):
    case, graph = CASES[name], toy_graph(CASES[name].is_latent)
    forms = {w: case.form for w in graph.weights if case.form and len(w.shape) == 2}
    limits = StepLimits(TOKENS, 1, TOKENS, TOKENS + 1)
    spec = ModelSpec(graph, case.dtype, limits, quantizations=forms, kv_cache_dtype=case.cache)
    weights = RandomWeights(forms if case.stored else {})
    return CpuExecutable(spec, Kernels(isa), threads).load(weights, PAGES, lambda count: None)


@functools.cache
def outputs(isa, name, steps, threads):
    """Each position's logprobs, and the tokens sampled after some of them."""
    runner = loaded(isa, name, threads)

    def step(known, start, end, sampling):
        runner.submit([Span(TEXT[:known], known, start, end, start, TABLES, sampling)])
        return runner.collect()

    logprobs, start = np.empty((TOKENS, VOCABULARY), np.float32), 0
    for rows in steps:
        samples = step(len(TEXT), start, start + rows, Sampling(prompt_logprobs=VOCABULARY))
        for position, (_, scores, _) in enumerate(samples, start):
            logprobs[position, scores.top_token_ids] = scores.top_logprobs
        start += rows
    sampling = Sampling(0.8, top_k=40, top_p=0.9, min_p=0.01, repetition_penalty=1.2, seed=7)
    sampled = [step(end, end - 1, end, sampling)[0].token_id for end in range(1, TOKENS, 4)]
    runner.close()
    return logprobs, np.array(sampled)


def check(isa, name):
    logprobs, sampled = outputs(isa, name, (TOKENS,), 1)
    stepwise, sampled_stepwise = outputs(isa, name, STEPS, 2)
    assert logprobs.tobytes() == stepwise.tobytes()
    assert sampled.tolist() == sampled_stepwise.tolist()

    expected, expected_sampled = outputs("portable", name, (TOKENS,), 1)
    differences, tolerance = np.abs(logprobs - expected), CASES[name].tolerance
    assert expected.std() > 0.5 and len(set(expected_sampled)) > 5
    assert differences.mean() < tolerance, differences.mean()
    assert differences.max() < 25 * tolerance, differences.max()
    assert np.mean(sampled == expected_sampled) > 0.8
    return differences.mean(), differences.max()


def check_marked_and_named(isa):
    """A watermark picks the token that a detector's numbers do, and named logprobs are the same."""
    logprobs, _ = outputs(isa, "float32", (TOKENS,), 1)
    runner, key, named = loaded(isa, "float32", 2), 2**63 + 5, [VOCABULARY - 1, 0, 40, 0]
    for end in range(2, 22):
        width = 1 + end // 3
        mark = Watermark(key, width, 0, False)
        sampling = Sampling(1, logprobs=len(named), logprob_token_ids=named, watermark=mark)
        runner.submit([Span(TEXT[:end], 1, 0, end, end - 1, TABLES, sampling)])
        [(token, scores, _)] = runner.collect()
        numbers = detector_numbers(key, TEXT[end - width : end].tolist(), np.arange(VOCABULARY))
        assert token == (logprobs[end - 1] - np.log(-np.log(numbers))).argmax()
        assert scores.top_logprobs == logprobs[end - 1, named].tolist()
    runner.close()


if __name__ == "__main__":
    [wanted] = sys.argv[1:]
    chosen = CpuBackend("auto", "bfloat16", 1, strict=True).kernels.name
    assert chosen == wanted, chosen
    for name in CASES:
        mean, most = check(chosen, name)
        print(f"{chosen}, {name}: differs by {mean:.0e}, at most {most:.0e}", flush=True)
    check_marked_and_named(chosen)
    print(f"{chosen}: watermarks and named logprobs agree with numpy")

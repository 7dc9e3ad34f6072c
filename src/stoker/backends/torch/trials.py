"""The checks of the self-test, as the child process tries them on toy models."""

from __future__ import annotations

import functools
import json
import math
import zlib
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch import ops
from stoker.backends.torch.backend import Buckets, TorchBackend
from stoker.backends.torch.hardware import Hardware, open_hardware
from stoker.backends.torch.indexing import group_scores
from stoker.backends.torch.interface import (
    NO_SLOT,
    Cache,
    Choosing,
    Groups,
    Packed,
    PagedRows,
    SamplerOutputs,
    StateSlots,
)
from stoker.backends.torch.kernel_set import KernelSet, kernel
from stoker.backends.torch.quantization import FEW_ROWS, MANY_ROWS
from stoker.backends.torch.selftest.suite import Setup, subject_of
from stoker.backends.torch.triton import MODULES, RARE
from stoker.checkpoint import tensors
from stoker.checkpoint.quantized import E2M1, UINT4, Quantization
from stoker.contracts.batch import LOGITS, Sampling, Span
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import StepLimits
from stoker.graph import ops as op
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from stoker.weights.dummy import DummySource
from stoker.weights.source import WeightSource

WIDTH, VOCABULARY, EXPERTS, PROMPT = 64, 200, 3, 21
HEADS, CONTEXT = 8, 512  # enough for a product and for attention to split their sums
REPEATS = 17  # of a prompt's first page, which make the context long when it decodes
PRODUCT_INPUTS = 1024  # several superblocks, and enough to split the sum
LIMITS = StepLimits(32, 2, 32, CONTEXT)
# Rounding moves a result by under 1% of its norm, and a logprob by about 0.02.
TOLERANCE, LOGPROB_TOLERANCE = 0.05, 0.25
SCORE_TOLERANCE = 1e-3  # of an indexer, whose sums are float32 from the same inputs
# Before it, attention overflows shared memory, and products spill and use no tensor cores.
OLDEST_GPU = 8, 0

_hardware = functools.cache(open_hardware)


class WrongAnswer(Exception):
    """A kernel ran, but did not give what plain torch gives."""


class Toy(NamedTuple):
    """A small model and its weights."""

    spec: ModelSpec
    source: WeightSource


class _NormalWeights:
    """A `WeightSource` of normal values, with which a recurrent state is slow to fade."""

    def read(self, weight: op.Weight, expert: int = 0) -> tensors.Tensor:
        random = np.random.default_rng([zlib.crc32(weight.name.encode()), expert])
        values = random.standard_normal(weight.shape, np.float32)
        spread = weight.shape[1] ** -0.5 if values.ndim == 2 else 1.0
        return tensors.Tensor("float32", values * np.float32(spread))

    def release(self) -> None:
        """It keeps nothing."""


def attempt(check: str, *arguments: Any) -> str:
    """Runs one check for the fields of a `Setup`, and raises if it fails."""
    setup = Setup(*arguments)
    hardware = _hardware(setup.device)
    if check == "memory":
        return json.dumps(hardware.memory())
    if check == "torch":
        toy = _transformer(setup)
        ours, plain = (_run_toy(toy, each, setup, {}) for each in (hardware, _hardware("cpu")))
        if not np.allclose(ours, plain, rtol=0, atol=LOGPROB_TOLERANCE):
            raise WrongAnswer("a toy model gives other logprobs than on the CPU")
        return hardware.identity
    if check == "triton" and (hardware.compute_capability or OLDEST_GPU) < OLDEST_GPU:
        raise RuntimeError(f"the GPU is older than Ampere: {hardware.identity}")
    if check in ("triton", "graphs"):
        with hardware.running():
            _run_canary(hardware, captured=check == "graphs")
        return "passed"
    name, form = subject_of(check)
    if form:
        toy = _product(setup, form, routed=name == "routed_linear")
    elif MODULES[name] in ("entries", "choosing", "chosen"):
        toy = _indexed(setup)
    else:
        toy = _hybrid(setup) if name in RARE else _transformer(setup)
    compared = _also_with_many_rows(_compared(name)) if form else _compared(name)
    _run_toy(toy, hardware, setup, {name: compared})
    return "passed"


def _run_canary(hardware: Hardware, *, captured: bool) -> None:
    from stoker.backends.torch.selftest.canary import double

    x = torch.ones(16, 16, device=hardware.device)
    result, expected = double(x @ x), 32
    if captured and (recorder := hardware.recorder()):
        replay, result = recorder.capture(lambda: double(x @ x))
        x.fill_(2)
        replay()
        expected = 128
    if not (result == expected).all():
        raise WrongAnswer("it cannot double a number")


def _compared(name: str, *, by_row: bool = False) -> Callable[..., Any]:
    """The plain op, which also holds the kernel to its result: as a whole, or in each row."""
    agree = functools.partial(_agree, by_row=by_row)

    def results(function: Callable[..., Any], arguments: Any, keywords: Any) -> list[Any]:
        written = []
        if name in ("rotate_and_cache", "cache_latents"):
            cache: Cache = arguments[3]
            written = [torch.zeros_like(cache.entries)]
            arguments = *arguments[:3], cache._replace(entries=written[0]), *arguments[4:]
        elif name == "cache_rows":
            x, paged, places = arguments
            function(x, paged._replace(rows=(rows := torch.zeros_like(paged.rows))), places)
            return [rows]
        elif name in ("choose", "choose_by_head"):
            return _flaws(function(*arguments), *arguments)
        elif isinstance(slots := next(iter(arguments[2:]), None), StateSlots):
            states, read = arguments[1], slots.reads[slots.reads != NO_SLOT]
            written = [torch.zeros_like(states)]
            written[0][read] = states[read]
            arguments = arguments[0], written[0], *arguments[2:]
        found = function(*arguments, **keywords)
        if isinstance(found, SamplerOutputs):  # a threshold may lie anywhere between two scores
            found = found.tokens, found.scores
        return [*(found if isinstance(found, tuple) else [found]), *written]

    def call(*arguments: Any, **keywords: Any) -> Any:
        plain_op = getattr(ops, name)
        ours, plain = (results(each, arguments, keywords) for each in (kernel(name), plain_op))
        if len(ours) != len(plain) or not all(map(agree, ours, plain)):
            raise WrongAnswer("its result differs from plain PyTorch's")
        return plain_op(*arguments, **keywords)

    return call


def _flaws(
    chosen: Tensor, queries: Tensor, keys: PagedRows, rule: Choosing, weights: Tensor | None
) -> list[Tensor]:
    """What all right choices have in common, as close scores may go either way.

    That is where each list rises, and how many of its groups are clearly not among the best.
    """
    lists = torch.unflatten(chosen, 1, (-1, rule.width))
    found = [lists < 0, lists.diff() > 0]
    for rows, scores in group_scores(queries, keys, rule, weights):
        worst = scores.topk(min(rule.count, scores.shape[2])).values[..., -1:]
        margin = SCORE_TOLERANCE * scores.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
        is_poor = functional.pad(scores < worst - margin, (0, 1), value=True)
        found.append(is_poor.gather(2, lists[rows].clamp(0, scores.shape[2]).long()).sum(-1))
    return found


def _also_with_many_rows(product: Callable[..., Any]) -> Callable[..., Any]:
    """Its first call is also made with so many rows that it takes another way, if it has one."""
    is_first = True

    def call(x: Tensor, matrix: Tensor | Packed, *others: Any, **options: Any) -> Any:
        nonlocal is_first
        if is_first and isinstance(matrix, Packed) and not options["invariant"]:
            is_first, rounds = False, matrix.quantization.rounds_inputs
            rows = torch.arange(FEW_ROWS * EXPERTS + 1 if rounds else MANY_ROWS, device=x.device)
            if not isinstance(others[0], Groups):
                product(x[rows % len(x)], matrix, *others, **options)
            elif rounds:
                groups = ops.group(rows.int()[:, None] % EXPERTS, EXPERTS)
                product(x[rows % len(x)], matrix, groups, *others[1:], **options)
        return product(x, matrix, *others, **options)

    return call


def _agree(ours: Tensor | int, plain: Tensor | int, *, by_row: bool) -> bool:
    if not isinstance(ours, Tensor) or not isinstance(plain, Tensor):
        return bool(ours == plain)
    if ours.shape != plain.shape or not plain.is_floating_point():
        return ours.tolist() == plain.tolist()
    ours, plain = (x.float()[..., None].flatten(int(by_row)) for x in (ours, plain))
    error = torch.where(ours == plain, 0, ours - plain).square().sum(-1)
    return bool((error <= TOLERANCE**2 * plain.nan_to_num(0, 0, 0).square().sum(-1)).all())


def _run_toy(
    toy: Toy, hardware: Hardware, setup: Setup, own: dict[str, Callable[..., Any]]
) -> list[float]:
    """Two prompts and a step of decoding, in plain torch but for `own`. Gives their logprobs."""
    kernels = KernelSet(triton=False, graphs=False, invariant=setup.invariant)
    vars(kernels).update(own)
    backend = TorchBackend(
        hardware, kernels, Buckets(sizes=()), async_scheduling=False, fp8_inputs=True
    )
    executable = backend.compile(toy.spec)
    runner = executable.load(toy.source, 3, lambda count: None, num_slots=4)
    pages, far = ([2, 0], [2] * REPEATS + [2, 0], [1]), PROMPT + REPEATS * PAGE_TOKENS
    tables = [[array("i", each)] * len(executable.pages.groups) for each in pages]
    tokens = array("i", (n * n % VOCABULARY for n in range(far + 1)))
    random = Sampling(0.8, 50, 0.9, 0.01, 1.2, 0.1, 0.1, seed=1, logit_bias={3: 2.0})
    logprobs = []
    steps = ((0, PROMPT - 1), (0, 3)), ((far - 1, far), (3, 4))
    for step, (first, second) in enumerate(steps):
        scored = Span(tokens, 0, *first, first[0], tables[step], Sampling(prompt_logprobs=0))
        sampled = Span(tokens[: second[1]], 2, *second, second[1] - 1, tables[2], random)
        for number, span in enumerate([scored, sampled]):
            span.state_slot = number if step else NO_SLOT
            span.state_writes = [(span.end, 2 * step + number)]
        runner.submit([scored, sampled])
        scores = [sample.logprobs for sample in runner.collect()[:-1]]
        logprobs += [score.logprob if score else np.nan for score in scores]
    runner.close()
    return logprobs


def _transformer(setup: Setup) -> Toy:
    """It has every usual op and each kind of code. All experts are chosen, however they round."""
    forms: dict[op.Weight, Quantization] = {}

    def linear(
        x: op.Node, name: str, width: int, form: Quantization | None, route: op.Route | None = None
    ) -> op.Node:
        weight = op.Weight(name, (width, x.width), EXPERTS if route else 0)
        forms.update({weight: form} if form else {})
        return op.Linear(x, weight, route=route)

    def norm(x: op.Node, name: str) -> op.Node:
        return op.Norm(x, op.Weight(name, (WIDTH,)), 1e-6)

    int8, mxfp4 = Quantization("int8", 32, "float16"), Quantization("4bit", 32, "e8m0", E2M1)
    int4 = Quantization("4bit", 32, "float16", UINT4, has_zeros=True)
    fp8 = None if setup.device == "mps" else Quantization("e4m3", 0)
    silu = op.Activation("silu")

    x: op.Node = op.Embed(op.Weight("table", (VOCABULARY, WIDTH)))
    normed = norm(x, "first")
    q, k, v = (linear(normed, name, WIDTH * (HEADS if name == "q" else 1), int8) for name in "qkv")
    rope = op.RopeTable(tuple(0.8**i for i in range(WIDTH // 4)))  # which turns half of a head
    head_norms = {name: op.Weight(name, (WIDTH,)) for name in ("query_norm", "key_norm")}
    options: dict[str, Any] = {**head_norms, "sinks": op.Weight("sinks", (HEADS,)), "eps": 1e-6}
    options |= {"cap": 5.0, "position_scale": op.PositionScale(0.5, 4)}
    heads = op.Attention(q, k, v, rope, WIDTH, 0.3, **options)
    x = op.Add(x, linear(heads, "o", WIDTH, int4))
    normed = norm(x, "second")
    route = op.Route(linear(normed, "router", EXPERTS, None), EXPERTS, renormalise=True)
    gate, up = (linear(normed, name, WIDTH, mxfp4, route) for name in ("gate", "up"))
    mixed = op.Combine(linear(op.Glu(gate, up, silu), "down", WIDTH, None, route), route)
    x = op.Add(x, op.Glu(x, mixed, silu))
    graph = op.Graph({LOGITS: linear(norm(x, "last"), "head", VOCABULARY, fp8)}, CONTEXT)
    cache_dtype = setup.dtype if setup.device == "mps" else setup.cache_dtype
    spec = ModelSpec(select_outputs(graph), setup.dtype, LIMITS, "raw_logprobs", forms, cache_dtype)
    return Toy(spec, DummySource(spec.graph, forms, seed=0))


def _product(setup: Setup, form: Quantization, *, routed: bool) -> Toy:
    """It has one matrix of that form. Its sizes are round, so a real model reuses the builds."""
    width = math.lcm(PRODUCT_INPUTS, form.granule)
    x: op.Node = op.Norm(op.Embed(op.Weight("table", (VOCABULARY, width))), None, 1e-6)
    weight, route = op.Weight("matrix", (WIDTH, width), EXPERTS * routed), None
    if routed:
        route = op.Route(
            op.Linear(x, op.Weight("router", (EXPERTS, width))), EXPERTS, renormalise=True
        )
    x = op.Linear(x, weight, route=route)
    x = op.Norm(op.Combine(x, route) if route else x, op.Weight("norm", (WIDTH,)), 1e-6)
    graph = op.Graph({LOGITS: op.Linear(x, op.Weight("head", (VOCABULARY, WIDTH)))}, CONTEXT)
    spec = ModelSpec(select_outputs(graph), setup.dtype, LIMITS, quantizations={weight: form})
    return Toy(spec, DummySource(spec.graph, spec.quantizations, seed=0))


def _hybrid(setup: Setup) -> Toy:
    """It has every rare op. Its keys are as long as published ones, and so are laid out alike."""

    def linear(x: op.Node, name: str, width: int, route: op.Route | None = None) -> op.Node:
        weight = op.Weight(name, (width, x.width), route.width if route else 0)
        return op.Linear(x, weight, route=route)

    x: op.Node = op.Embed(op.Weight("table", (VOCABULARY, WIDTH)))
    x, heads, key_size = op.Norm(x, None, 1e-6), 2, 128
    q, k = (linear(x, name, key_size) for name in "qk")
    dt, beta = (linear(x, name, heads) for name in ("dt", "beta"))
    a_log, dt_bias, d = (op.Weight(name, (heads,)) for name in ("a_log", "dt_bias", "d"))
    taps, bias = op.Weight("taps", (32, 4)), op.Weight("bias", (32,))
    x = op.Convolution(linear(x, "v", 32), taps, bias, op.Activation("silu"))
    x = op.DeltaRule(x, q, k, key_size, dt, beta, a_log, dt_bias)
    by_key = linear(x, "key_dt", heads * key_size), op.Weight("key_bias", (heads * key_size,))
    x = op.DeltaRule(x, q, k, key_size, by_key[0], beta, a_log, by_key[1])
    x = _latent_attention(x, q, k)
    x = op.GroupNorm(x, 16, op.Weight("norm", (32,)), 1e-6)
    x = op.SelectiveScan(x, k, q, key_size, dt, a_log, dt_bias, d)
    streams = op.WriteStreams(q, x, linear(x, "write", 20), rounds=20, eps=1e-6)
    x = op.ReadStreams(streams, linear(x, "read", 4), 4)
    options: dict[str, Any] = {"num_groups": 4, "top_groups": 2, "scale": 2.5}
    options["choice_bias"] = op.Weight("choice_bias", (12,))
    route = op.Route(linear(x, "router", 12), 3, renormalise=True, scoring="sigmoid", **options)
    x = op.Combine(linear(x, "experts", WIDTH, route), route)
    graph = op.Graph({LOGITS: linear(x, "head", VOCABULARY)}, CONTEXT)
    return Toy(ModelSpec(select_outputs(graph), setup.dtype, LIMITS), _NormalWeights())


def _latent_attention(x: op.Node, queries: op.Node, keys: op.Node) -> op.Node:
    """Two heads, whose latents are twice as wide as their rotary parts."""
    latents, rotary_keys = op.Slice(keys, 0, 64), op.Slice(keys, 64, 96)
    absorbed = op.HeadLinear(x, op.Weight("absorb", (64, 16), 2, per_head=True))
    options: dict[str, Any] = {
        "rotary_queries": op.Slice(queries, 0, 64),
        "rotary_keys": rotary_keys,
    }
    options |= {"key_norm": op.Weight("latent_norm", (64,)), "eps": 1e-6}
    options["position_scale"] = op.PositionScale(0.5, 4)
    rope = op.RopeTable(tuple(0.8**i for i in range(16)))
    mixed = op.Attention(absorbed, latents, None, rope, 64, 0.1, **options)
    return op.HeadLinear(mixed, op.Weight("expand", (16, 64), 2, per_head=True))


def _indexed(setup: Setup) -> Toy:
    """A layer that chooses among compressed entries, and one that chooses blocks for each head."""
    x: op.Node = op.Norm(op.Embed(op.Weight("table", (VOCABULARY, WIDTH))), None, 1e-6)

    def linear(name: str, width: int) -> op.Node:
        return op.Linear(x, op.Weight(name, (width, x.width)))

    rope = op.RopeTable(tuple(0.8**i for i in range(WIDTH // 4)))
    q, k, v = (linear(name, 2 * WIDTH) for name in "qkv")
    pooled = op.Compress(k, 4, v, op.Weight("places", (4 * k.width,)), overlaps=True, carried=rope)
    parts = op.Slice(pooled, 0, WIDTH), op.Slice(pooled, WIDTH, pooled.width)
    entries = op.Entries(op.Rotate(*parts, WIDTH, WIDTH // 2, adjacent=True), 4)
    by_sums = op.SumIndexer(linear("index", HEADS * WIDTH), entries, 3, linear("weights", HEADS))
    latent, sinks = linear("latent", WIDTH), op.Weight("sinks", (2,))
    first = op.Attention(q, latent, None, None, WIDTH, 0.2, 8, sinks=sinks, entries=entries)
    by_head = op.MaxIndexer(q, op.Entries(op.Rotate(latent, rope, WIDTH)), 3, group=4, local=1)
    x = op.Attention(first.choosing(by_sums), k, v, rope, WIDTH, 0.2).choosing(by_head)
    graph = op.Graph({LOGITS: linear("head", VOCABULARY)}, CONTEXT)
    return Toy(ModelSpec(select_outputs(graph), setup.dtype, LIMITS), _NormalWeights())

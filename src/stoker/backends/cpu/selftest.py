"""Runs a toy model on an instruction set's kernels and on the portable ones, and compares."""

from __future__ import annotations

import math
from array import array
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.checkpoint.quantized import INT6, LEVELS, UINT4, Quantization, Quantized
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import LOGITS, Sampling, Span
from stoker.contracts.cache import NO_SLOT
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.ops import Activation, Add, Glu, Linear, Node, Weight
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec

WIDTH, TOKENS = 32, 20
NORM = Weight("norm", (WIDTH,))
NESTED = Quantization("4bit", 32, "int8", UINT4, has_offsets=True, super_dtype="float32")
STORED = {  # these two come quantised, as Q4_K and Q6_K do
    "q": NESTED,
    "k": replace(NESTED, codes="6bit", group_size=16, table=INT6, has_offsets=False),
}
TOLERANCE = 0.1  # rounding moves a logprob by about 0.01, and a wrong kernel by about 1


class ToyWeights:
    """A `WeightSource` for the toy model."""

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        name, shape = weight.name, weight.shape
        values = np.sin(np.arange(math.prod(shape)) ** 2 * float(sum(name.encode()) + expert))
        if name in STORED:
            return _quantized(STORED[name], values.reshape(shape))
        scaled = values * {"norm": 1, "taps": 1, "t": 0.6}.get(name, 0.25)
        return Tensor("float32", scaled.astype(np.float32).reshape(shape))

    def release(self) -> None:
        pass


def _quantized(form: Quantization, noise: NDArray[np.float64]) -> Quantized:
    """Weights around zero, of at most about a third."""
    codes = (noise * 1e4 % 256).astype(np.uint8)
    scales = Tensor("int8", (noise[:, : form.num_groups(WIDTH)] * 40).astype(np.int8))
    super_scale = np.full((WIDTH, 1), 0.02 / len(form.table), np.float32)
    return Quantized(
        codes[:, : form.row_bytes(WIDTH)],
        scales,
        high=codes[:, WIDTH - form.high_bytes(WIDTH) :],
        offsets=scales,
        super_scales=Tensor("float32", super_scale),
        super_offsets=Tensor("float32", super_scale * 7.5),
    )


def agrees_with_portable(kernels: Kernels, dtype: str) -> bool:
    ours, portable = _logprobs(kernels, dtype), _logprobs(Kernels("portable"), dtype)
    return bool(np.allclose(ours, portable, rtol=0, atol=TOLERANCE))


def _logprobs(kernels: Kernels, dtype: str) -> list[float]:
    table, q, k, v, gate, up, down = (Weight(name, (WIDTH, WIDTH)) for name in "tqkvgud")
    x = ops.Embed(table)
    normed = ops.Norm(x, NORM, 1e-6)
    rope = ops.RopeTable(tuple(0.5**i for i in range(WIDTH // 2)))
    plain = ops.Attention(Linear(normed, q), Linear(normed, k), Linear(normed, v), rope, WIDTH, 0.3)
    latent = ops.Attention(x, x, None, rope, WIDTH, 0.3, rotary_queries=x, rotary_keys=x, cap=3)
    fixed = Weight("f", (WIDTH, WIDTH))
    heads = Add(plain, Linear(latent, fixed))
    hidden = Add(x, Linear(Glu(Linear(heads, gate), Linear(heads, up), Activation("silu")), down))
    graph = select_outputs(ops.Graph({LOGITS: Linear(Add(hidden, _hybrid(x)), table)}, TOKENS))

    limits = StepLimits(TOKENS, 1, TOKENS, TOKENS + 1)
    forms = {
        q: STORED["q"],
        k: STORED["k"],
        v: Quantization("e4m3", 0),
        up: Quantization("4bit", 32, table=LEVELS),
        down: Quantization("int8", 32),
    }
    spec = ModelSpec(graph, dtype, limits, quantizations=forms)
    executable = CpuExecutable(spec, kernels, threads=1, fixed=[fixed] * (dtype == "bfloat16"))
    runner = executable.load(ToyWeights(), 2, lambda count: None, num_slots=2)
    tokens, pages = array("i", range(TOKENS + 1)), array("i", [1, 0])
    samples = []
    # Products of two rows and of one have loops of their own.
    for (start, read), (end, written) in pairwise([(0, NO_SLOT), (17, 1), (19, 0), (TOKENS, 1)]):
        span = Span(tokens, len(tokens), start, end, start, [pages], Sampling(prompt_logprobs=0))
        runner.submit([replace(span, state_slot=read, state_writes=[(end, written)])])
        samples += runner.collect()
    runner.close()
    return [sample.logprobs.logprob if sample.logprobs else np.nan for sample in samples]


def _hybrid(x: Node) -> Node:
    """The ops of hybrid models. Both experts are chosen, so rounding cannot change the route."""
    x = ops.Convolution(x, Weight("taps", (WIDTH, 4)), activation=Activation("silu"))
    gate, each_head = ops.Slice(x, 1, 2), Weight("head", (1,))
    recalled = ops.DeltaRule(x, x, x, WIDTH, gate, gate, each_head, each_head)
    recalled = ops.DeltaRule(recalled, x, x, WIDTH, x, gate, each_head, NORM)  # a decay by key
    scanned = ops.SelectiveScan(x, recalled, x, WIDTH, gate, each_head, each_head, each_head)
    route = ops.Route(ops.Slice(x, 2, 4), 2, renormalise=True, scoring="sigmoid")
    normed = ops.GroupNorm(scanned, WIDTH // 2, NORM, 1e-6)
    routed = Linear(normed, Weight("e", (WIDTH, WIDTH), experts=2), route=route)
    combined = ops.Combine(ops.Activate(routed, Activation("relu2")), route)
    return ops.Multiply(combined, ops.Activate(gate, Activation("sigmoid")))

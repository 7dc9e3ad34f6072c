"""Runs a toy model on an instruction set's kernels and on the portable ones, and compares."""

from __future__ import annotations

from array import array

import numpy as np

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.checkpoint.quantized import LEVELS, Quantization
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import LOGITS, Sampling, Span
from stoker.contracts.runner import StepLimits
from stoker.graph.ops import (
    Activation,
    Add,
    Attention,
    Embed,
    Glu,
    Graph,
    Linear,
    Norm,
    RopeTable,
    Weight,
)
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec

WIDTH, TOKENS = 32, 20
TOLERANCE = 0.1  # rounding moves a logprob by about 0.01, and a wrong kernel by about 1


class ToyWeights:
    """A `WeightSource` for the toy model."""

    def read(self, weight: Weight, expert: int = 0) -> Tensor:
        name = weight.name
        shape = (WIDTH,) if name == "norm" else (WIDTH, WIDTH)
        values = np.sin(np.arange(np.prod(shape)) ** 2 * float(sum(name.encode())))
        scaled = values * {"norm": 1, "t": 0.6}.get(name, 0.25)
        return Tensor("float32", scaled.astype(np.float32).reshape(shape))

    def release(self) -> None:
        pass


def agrees_with_portable(kernels: Kernels, dtype: str) -> bool:
    ours, portable = _logprobs(kernels, dtype), _logprobs(Kernels("portable"), dtype)
    return bool(np.allclose(ours, portable, rtol=0, atol=TOLERANCE))


def _logprobs(kernels: Kernels, dtype: str) -> list[float]:
    table, q, k, v, gate, up, down = (Weight(name, (WIDTH, WIDTH)) for name in "tqkvgud")
    x = Embed(table)
    normed = Norm(x, Weight("norm", (WIDTH,)), 1e-6)
    rope = RopeTable(tuple(0.5**i for i in range(WIDTH // 2)))
    heads = Attention(Linear(normed, q), Linear(normed, k), Linear(normed, v), rope, WIDTH, 0.3)
    hidden = Add(x, Linear(Glu(Linear(heads, gate), Linear(heads, up), Activation("silu")), down))
    graph = select_outputs(Graph({LOGITS: Linear(hidden, table)}, TOKENS))

    limits = StepLimits(TOKENS, 1, TOKENS, TOKENS + 1)
    forms = {
        v: Quantization("e4m3", 0),
        up: Quantization("4bit", 32, table=LEVELS),
        down: Quantization("int8", 32),
    }
    spec = ModelSpec(graph, dtype, limits, quantizations=forms)
    runner = CpuExecutable(spec, kernels, threads=1).load(ToyWeights(), 2, lambda count: None)
    tokens, pages = array("i", range(TOKENS + 1)), array("i", [1, 0])
    runner.submit([Span(tokens, len(tokens), 0, TOKENS, 0, [pages], Sampling(prompt_logprobs=0))])
    samples = runner.collect()
    runner.close()
    return [sample.logprobs.logprob if sample.logprobs else np.nan for sample in samples]

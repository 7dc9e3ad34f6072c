"""An encoder's products in 16-bit fixed point, against numpy in float64."""

from array import array

import numpy as np
import pytest

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import POOLED, Sampling, Span
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec
from tests.support.running import CPU_KERNELS

pytestmark = pytest.mark.parametrize("isa", CPU_KERNELS)


class Source:
    def __init__(self, matrix):
        self.matrix = matrix

    def read(self, weight, expert=0):
        return Tensor("float32", self.matrix)

    def release(self):
        pass


def product(isa, x, matrix, threads=1):
    weight, count = ops.Weight("matrix", matrix.shape), len(x)
    result = ops.Linear(ops.Input("x", x.shape[1]), weight)
    graph = select_outputs(ops.Graph({POOLED: result}, count, whole_spans=True))
    spec = ModelSpec(graph, "bfloat16", StepLimits(count, 1, count, count))
    executable = CpuExecutable(spec, Kernels(isa), threads, fixed=[weight])
    runner = executable.load(Source(matrix), 1, lambda count: None)
    tokens, pages = array("i", [0] * count), [array("i", [0] * count)]
    runner.submit([Span(tokens, count, 0, count, 0, pages, Sampling(), inputs={"x": [(0, x)]})])
    rows = np.stack([sample.outputs[POOLED] for sample in runner.collect()])
    runner.close()
    return rows


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def errors(found, x, matrix):
    """As shares of the product of the two lengths."""
    x, matrix = np.float64(x), np.float64(matrix)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix, axis=1))
    return np.abs(found - x @ matrix.T) / lengths


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 7, 1), (101, 200, 50), (13, 3072, 33)])
def test_the_error_is_that_of_two_roundings_and_no_row_depends_on_another(
    isa, rows, depth, columns
):
    sizes = np.float32(10) ** np.random.default_rng(0).integers(-6, 6, (rows, 1))
    x, matrix = np.float32(normal(rows, depth) * sizes), normal(columns, depth)
    found = product(isa, x, matrix, threads=2)
    steps = 46_000 if depth > 100 else 16_383  # in a length, unless the largest value limits them
    spread = (2 / 12) ** 0.5 / steps
    assert errors(found, x, matrix).max() < 6 * spread
    assert found[-1].tobytes() == product(isa, x[-1:], matrix)[0].tobytes()


def test_parallel_vectors_and_lone_values_do_not_overflow(isa):
    x = normal(6, 4096)
    x[0], x[1], x[2, 1:], x[3, 2:] = 1, -1, 0, 0
    x[3, :2] = -5
    assert errors(product(isa, x, x), x, x).max() < 2 * 32 / 46_000  # all may round one way


def test_zeros_stay_zeros_and_what_is_not_finite_spoils_only_its_row(isa):
    x, matrix = normal(4, 40), normal(3, 40)
    x[0], x[1, 5], x[2, 39] = 0, np.nan, np.inf
    found = product(isa, x, matrix)
    assert not found[0].any() and not np.isfinite(found[1:3]).any()
    assert errors(found[3:], x[3:], matrix).max() < 1e-4

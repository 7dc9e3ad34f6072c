"""The ops of indexed attention on every instruction set."""

import numpy as np
import pytest

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.contracts.batch import POOLED
from stoker.contracts.runner import StepLimits
from stoker.graph.costs import attention_flops
from stoker.graph.ops import Graph
from stoker.graph.spec import ModelSpec
from tests.backends.indexing_ops import CASES, Model, check
from tests.support.running import SUPPORTED

BEST = SUPPORTED[0]
SHORT = [name for name, (_, tokens) in CASES.items() if tokens < 200]


@pytest.mark.parametrize(
    ("name", "isa"),
    [
        pytest.param(name, isa, marks=[pytest.mark.slow] * (name not in SHORT or isa != BEST))
        for name in CASES
        for isa in SUPPORTED
    ],
)
def test_an_op_matches_numpy_with_the_same_bits_in_any_batch(name, isa):
    check(name, isa)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 1e-2), ("float16", 1e-3)])
@pytest.mark.parametrize("name", ["overlapping pooling", "maxima", "window and chosen entries"])
def test_caches_of_16_bits(name, dtype, tolerance):
    check(name, BEST, tolerance, dtype=dtype)


@pytest.mark.parametrize(("cache", "tolerance"), [("float8_e4m3fn", 0.07), ("float8_e5m2", 0.14)])
@pytest.mark.parametrize("name", ["chosen tokens, latent", "chosen by head"])
def test_attention_reads_a_cache_of_8_bits_beside_the_indexers_wider_one(name, cache, tolerance):
    check(name, BEST, tolerance, dtype="bfloat16", cache=cache)


@pytest.mark.parametrize("name", SHORT)
def test_a_nan_reaches_no_earlier_token_and_no_other_sequence(name):
    model = Model(name, BEST)
    spans = [(sequence, 0, model.tokens) for sequence in range(3)]
    healthy = np.array(model.step(*spans))
    for rows in model.inputs[1].values():
        rows[25:] = np.nan
    poisoned = np.array(model.step(*spans))
    assert poisoned[1, 25:].tobytes() != healthy[1, 25:].tobytes()
    poisoned[1, 25:] = healthy[1, 25:]
    assert poisoned.tobytes() == healthy.tobytes()


@pytest.mark.parametrize(
    ("name", "per_token"),
    [  # the indexer's products, and then attention's
        ("chosen tokens, latent", 2 * 4 * 8 * 10**6 + 2 * 53 * (8 + 6 + 8) * 21),
        ("chosen groups", 2 * 4 * 8 * 10**6 / 4 + 4 * 6 * 40 * 71 * 4),
        ("chosen by head", 2 * 3 * 8 * 10**6 + 4 * 3 * 21 * 3 * 7),
        ("window and entries", 4 * 5 * 21 * (19 + 10**6 / 24)),
        ("window and chosen entries", 2 * 4 * 8 * 10**6 / 4 + 4 * 5 * 32 * (19 + 7)),
    ],
)
def test_the_millionth_token_costs_its_scan_and_its_chosen_keys(name, per_token):
    graph = Graph({POOLED: CASES[name][0]}, 10**6)
    last = attention_flops(graph, 10**6) - attention_flops(graph, 10**6 - 1)
    assert last == pytest.approx(per_token, abs=2)


@pytest.mark.parametrize("name", ["chosen groups", "chosen by head", "window and entries"])
def test_the_workspace_does_not_grow_with_the_context(name):
    def workspace(context):
        graph, limits = Graph({POOLED: CASES[name][0]}, context), StepLimits(64, 4, 64, context)
        return CpuExecutable(ModelSpec(graph, "float32", limits), Kernels(BEST), 2).workspace_bytes

    assert workspace(10**6) == workspace(100)

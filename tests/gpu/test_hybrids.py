"""Recurrent state on a GPU: through padding, graphs, overlapped steps and sleep."""

import numpy as np
import pytest

from stoker import SamplingParams
from stoker.backends.torch.selftest import suite
from stoker.backends.torch.triton import RARE
from stoker.config.engine import EngineArgs
from stoker.loader.devices import open_backend
from tests.backends.hybrid_ops import CASES, TOKENS, Model, expected
from tests.gpu.test_runner import TIGHT, assert_same, workload
from tests.support.checkpoints import random_tokens
from tests.support.running import generate, start
from tests.support.tiers import full, slow

BOTH = ["plain", pytest.param("triton", marks=full)]


@pytest.mark.parametrize("gpu", BOTH, indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_numpy(gpu, name):
    """The steps are padded to one shape, so those after the first replay its CUDA graph."""
    args = EngineArgs("toy", cudagraph_capture_sizes=[48], **gpu)
    model = Model(name, open_backend(args, "float32"))
    wholes = [expected(CASES[name], rows) for rows in model.rows]
    for spans in (
        [(0, 0, 1), (1, 0, 20, 1, 2, 16), (2, 0, 3)],
        [(1, 20, TOKENS), (0, 1, 3)],
        [(2, 3, 4), (1, 2, 9)],  # the second from a snapshot
    ):
        for (sequence, first, end, *_), rows in zip(spans, model.step(*spans), strict=True):
            whole = wholes[sequence]
            bound = 2e-5 * np.abs(whole).max()
            np.testing.assert_allclose(rows, whole[first:end], rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("qwen3.5", {}),
        pytest.param("nemotron-h", {"cudagraph_capture_sizes": [5, 7]}, marks=slow),
        pytest.param(
            "lfm3", {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}, marks=slow
        ),
    ],
)
def test_a_mixed_workload_gives_the_reference_tokens(gpu, variant, settings, checkpoint):
    """Its sequences share prefixes, are preempted, and stop while their next step is in flight."""
    assert_same(checkpoint(variant)[1], gpu, workload(12), TIGHT | settings)


def test_graphs_follow_the_states_to_where_they_wake(gpu, checkpoint):
    llm = start(checkpoint("qwen3.5")[1], **gpu)

    def answer():
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
        [result] = generate(llm, [random_tokens(20)], params)
        return result.outputs[0].token_ids, result.outputs[0].cumulative_logprob

    before = answer()
    llm.sleep(1)
    llm.wake_up()
    assert answer() == before


@pytest.mark.parametrize(
    ("variant", "rare"),
    [
        ("mixtral", set()),
        ("qwen3.5", {"convolve", "delta_rule", "group_norm"}),
        ("nemotron-h", {"convolve", "selective_scan", "group_norm", "scored_route"}),
    ],
)
def test_a_start_tries_only_the_rare_kernels_that_it_needs(
    variant, rare, fake_gpu, checkpoint, monkeypatch
):
    run, tried = suite.run, set()
    monkeypatch.setattr(suite, "run", lambda *args: tried.update(args[1]) or run(*args))
    start(checkpoint(variant)[1], device="cuda")
    assert tried == {*suite.CHECKS} - RARE.keys() | rare
    assert len(fake_gpu.graphs) == 2

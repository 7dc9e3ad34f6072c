"""Several named inputs and outputs on a toy graph: against numpy, on each backend and on ranks."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest

from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.torch.backend import plain_cpu_backend
from stoker.contracts.batch import HIDDEN_STATES, LOGITS, Sampling, Span
from stoker.contracts.runner import StepLimits
from stoker.distributed.wire import BatchReader, BatchWriter
from stoker.graph import ops
from stoker.graph.select import select_outputs
from stoker.graph.shard import ParallelLayout, shard
from stoker.graph.spec import ModelSpec
from stoker.weights.stored import locate, within
from tests.backends.test_encoder_ops import RandomWeights, attend, linear, random_rows
from tests.distributed.test_passes import QueueLink

WIDTH, VOCABULARY, FREQUENCIES = 40, 70, tuple(0.5**i for i in range(10))
TABLE, TYPES = ops.Weight("table", (VOCABULARY, WIDTH)), ops.Weight("types", (3, WIDTH))
TOKENS = array("i", [n * n % VOCABULARY for n in range(12)])
INPUTS = {
    "embeds": [(1, random_rows("first", 2, WIDTH)), (6, random_rows("second", 3, WIDTH))],
    "deep": [(2, random_rows("deep", 5, 7))],
    "types": [(8, [2, 1, 2])],
    "rope_positions": [(3, [3, 3, 4, 4]), (10, [5, 6])],
    "of another graph": [(0, [1])],
}

both_backends = pytest.mark.parametrize("backend", ["cpu", "torch"])


class SharedOut(RandomWeights):
    """Gives a rank its share of a matrix."""

    def read(self, weight, expert=0):
        whole, _, window = locate(weight, expert)
        return within(window, super().read(whole), None)


def toy_graph():
    """But for being outputs, `early` would be written over, and `gate` and the last norm fused."""
    x = ops.Input("embeds", WIDTH, otherwise=ops.Embed(TABLE))
    early = ops.Add(x, ops.Embed(TYPES, ops.IntInput("types")))
    rope = ops.RopeTable(FREQUENCIES, positions=ops.IntInput("rope_positions", "position"))
    deep = ops.Input("deep", 7)
    x = attend(ops.Add(attend(early, "first", rope), linear(deep, "deep")), "second", rope)
    gate, up = linear(x, "gate", 64), linear(x, "up", 64)
    x = ops.Add(x, linear(ops.Glu(gate, up, ops.Activation("silu")), "down"))
    hidden = ops.Norm(x, None, 1e-6)
    outputs = {LOGITS: linear(hidden, "head", VOCABULARY), HIDDEN_STATES: hidden}
    outputs |= {"after the head": linear(early, "probe", 5), "early": early, "gate": gate}
    return select_outputs(ops.Graph(outputs | {"rope": rope, "deep": deep}, 16))


def run(backend, inputs=INPUTS, layout=None):
    """The samples of plain text, and in the same step those of the same tokens with `inputs`."""
    layout = layout or ParallelLayout()
    ranks = range(layout.ranks)
    queues = [[SimpleQueue() for _ in ranks] for _ in ranks]
    if isinstance(backend, str):
        backend = CpuBackend("auto", "float32", 1) if backend == "cpu" else plain_cpu_backend(1)
    batch = [
        Span(TOKENS[:], 12, 0, 12, 0, [array("i", [page])], Sampling(), inputs=own)
        for page, own in enumerate([{}, inputs])
    ]
    sent = BatchWriter().write(batch)

    def run_rank(rank, spec):
        link = QueueLink(queues, rank, layout.tensor)
        with closing(backend.compile(spec).load(SharedOut(), 2, int, link=link)) as runner:
            for _ in range(2):  # the second step replays a CUDA graph, if there are any
                runner.submit(BatchReader().read(sent))
                samples = runner.collect()
            return samples

    whole = ModelSpec(toy_graph(), "float32", StepLimits(24, 2, 24, 16))
    with ThreadPoolExecutor(len(ranks)) as pool:
        *_, samples = pool.map(run_rank, ranks, shard(whole, layout, ranks))
    return samples[:12], samples[12:]


def rows(samples, name):
    return np.array([sample.outputs[name] for sample in samples])


def weight(name, *shape):
    return RandomWeights().read(ops.Weight(name, shape)).array


def overlaid(default, runs):
    for position, values in runs:
        default[position : position + len(values)] = values
    return default


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.token_id for each in ours] == [each.token_id for each in theirs]
        for name in toy_graph().returned:
            np.testing.assert_allclose(rows(ours, name), rows(theirs, name), atol=1e-4)


def test_a_graph_lists_its_inputs_and_outputs():
    graph = toy_graph()
    assert graph.inputs == {"embeds": WIDTH, "deep": 7, "types": None, "rope_positions": None}
    assert graph.returned.keys() == graph.outputs.keys() - {LOGITS}


@both_backends
def test_a_token_has_its_own_value_of_each_input_or_the_default(backend):
    for samples, inputs in zip(run(backend), [dict.fromkeys(INPUTS, ()), INPUTS], strict=True):
        embeds = overlaid(weight("table", *TABLE.shape)[TOKENS], inputs["embeds"])
        early = embeds + weight("types", *TYPES.shape)[overlaid([0] * 12, inputs["types"])]
        angles = np.outer(overlaid(np.arange(12), inputs["rope_positions"]), FREQUENCIES)
        expected = {
            "early": early,
            "after the head": early @ weight("probe", 5, WIDTH).T,
            "rope": np.hstack([np.cos(angles), np.sin(angles)]),
            "deep": overlaid(np.zeros((12, 7)), inputs["deep"]),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(rows(samples, name), values, atol=1e-5)


@both_backends
def test_hidden_states_come_with_the_token_that_they_lead_to(backend):
    for samples in run(backend):
        logits = rows(samples, HIDDEN_STATES) @ weight("head", VOCABULARY, WIDTH).T
        assert samples[-1].token_id == logits[-1].argmax()


def test_the_backends_agree():
    assert_same(run("cpu"), run("torch"))


@both_backends
@pytest.mark.parametrize(
    "layout", [ParallelLayout(2), ParallelLayout(stages=2), ParallelLayout(2, 2)], ids=str
)
def test_ranks_give_what_one_does(backend, layout):
    assert_same(run(backend, layout=layout), run(backend))


@both_backends
@pytest.mark.parametrize(
    "inputs", [{"deep": [(0, np.zeros((2, 6)))]}, {"types": [(11, [1, 1])]}], ids=["narrow", "long"]
)
def test_a_run_that_does_not_fit_is_refused(backend, inputs):
    with pytest.raises(ValueError, match=f"The input {next(iter(inputs))} "):
        run(backend, inputs)

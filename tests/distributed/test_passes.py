"""Ranks against one rank, for each family and format. Here the ranks are threads."""

import functools
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.exchanges import Mailboxes, new_mailboxes
from stoker.graph.ops import AllGather, AllReduce
from stoker.graph.runner import Sampling, Span
from stoker.graph.shard import Layout, shard
from stoker.llm.planning import plan_model
from stoker.settings.engine import EngineArgs
from tests.formats.models import tiny
from tests.formats.test_stored import CASES
from tests.models.variants import VARIANTS
from tests.support.checkpoints import VOCAB_SIZE, random_model, random_tokens, save
from tests.support.quantized import quantize

TOLERANCE = 1e-4  # on any logprob, in float32
TOKENS = array("i", random_tokens(41))  # longer than the windows
STEPS = [(0, 30, 30), (30, 38, 30), (38, 39, 38), (39, 40, 39)]  # start, end and first output
TENSOR, STAGES, EXPERTS = Layout(2), Layout(stages=2), Layout(2, by_expert=True)
FAMILIES = [name for name in VARIANTS if "rope" not in name]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(variant):
        family, settings = VARIANTS[variant]
        return save(random_model(family, **settings), tmp_path_factory.mktemp(variant))

    return make


def plan(folder, **settings):
    usual = {"dtype": "float32", "backend": "cpu", "max_model_len": 64, "max_num_seqs": 4}
    return plan_model(EngineArgs(folder, **usual | settings))


def logprobs(planned, layout=Layout(), threads=1):  # noqa: B008
    """Every token's, at the positions that `STEPS` ask for."""
    model, backend = planned.model, CpuBackend("auto", planned.dtype, threads)

    def run(rank, job):
        source = model.binding.dummy_source(0)
        if model.weights:
            source = model.binding.source(model.weights.open())
        executable = backend.compile(job)
        tables = [array("i", range(3 * n, 3 * n + 3)) for n in range(len(executable.pages.windows))]
        link = Mailboxes(file.fileno(), rank, layout.tensor)
        runner = executable.load(source, 3 * len(tables), lambda count: None, link=link)
        rows = []
        for step in STEPS:
            sampling = Sampling(prompt_logprobs=VOCAB_SIZE)
            runner.submit([Span(TOKENS, len(TOKENS), *step, tables, sampling)])
            for scores in (sample.logprobs for sample in runner.collect()):
                rows.append(np.array(scores.top_logprobs)[np.argsort(scores.top_token_ids)])
        runner.close()
        return np.array(rows)

    ranks = range(layout.ranks)
    with new_mailboxes(len(ranks)) as file, ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(run, ranks, shard(planned.job, layout, ranks)))
    assert {each.tobytes() for each in results[-layout.tensor :]} == {results[-1].tobytes()}
    return results[-1]


def assert_alike(planned, *layouts, tolerance=TOLERANCE):
    expected = logprobs(planned)
    assert expected.shape == (10, VOCAB_SIZE) and expected.std() > 0.3
    for layout in layouts:
        error = np.abs(logprobs(planned, layout) - expected).max()
        assert error <= (tolerance if layout.tensor > 1 else 0), layout


def has_experts(planned):
    return any(weight.experts for weight in planned.job.graph.weights)


@pytest.mark.parametrize("variant", FAMILIES)
def test_each_family_matches_one_rank(variant, checkpoint):
    planned = plan(checkpoint(variant))
    assert_alike(planned, TENSOR, STAGES, *[EXPERTS] * has_experts(planned))


@pytest.mark.parametrize("variant", ["llama-tied-biased", "gpt-oss", "gemma4-text-everything"])
def test_uneven_and_mixed_layouts(variant, checkpoint):
    """Six heads share two KV heads, and there are five experts."""
    layouts = Layout(3), Layout(5), Layout(stages=3), Layout(2, 2), Layout(3, 2, by_expert=True)
    assert_alike(plan(checkpoint(variant)), *layouts)


@pytest.mark.parametrize("case", CASES)
def test_each_stored_format_matches_one_rank(case, tmp_path):
    family, writer, options = CASES[case]
    quantize(folder := save(tiny(family), tmp_path / "model"), writer, **options)
    planned = plan(folder)
    assert_alike(planned, TENSOR, Layout(3), *[EXPERTS] * has_experts(planned), tolerance=3e-4)


@pytest.mark.parametrize("quantization", ["int8", "int4", "bitsandbytes"])
def test_groups_that_are_quantised_on_loading_stay_the_same(quantization, checkpoint):
    assert_alike(plan(checkpoint("qwen3-moe"), quantization=quantization), TENSOR, EXPERTS)


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_dummy_weights_do_not_depend_on_the_layout(quantization, checkpoint):
    planned = plan(checkpoint("gpt-oss"), load_format="dummy", quantization=quantization)
    assert_alike(planned, TENSOR, EXPERTS)


def test_threads_change_no_bit(checkpoint):
    planned, layout = plan(checkpoint("gpt-oss"), dtype="bfloat16"), Layout(3, 2)
    assert logprobs(planned, layout).tobytes() == logprobs(planned, layout, threads=2).tobytes()


@pytest.mark.parametrize("variant", ["llama-tied-biased", "gpt2", "gpt-oss"])
def test_ranks_share_out_the_matrices_and_meet_twice_a_layer(variant, checkpoint):
    job = plan(checkpoint(variant)).job
    graphs = [each.graph for each in shard(job, TENSOR, range(2))]

    def parameters(graph):
        small = ("router", "wpe")  # which every rank has
        matrices = (w for w in graph.weights if not any(name in w.name for name in small))
        return sum(np.prod(w.shape) * (w.experts or 1) for w in matrices if len(w.shape) == 2)

    assert sum(map(parameters, graphs)) == parameters(job.graph)
    for graph in graphs:
        kinds = [type(node) for node in graph.nodes]
        assert (kinds.count(AllReduce), kinds.count(AllGather)) == (1 + 2 * 3, 1)


def test_a_rank_touches_only_its_own_slice_of_a_tensor(checkpoint):
    planned = plan(checkpoint("llama"))
    files = planned.model.weights.open()
    [job] = shard(planned.job, TENSOR, [1])
    for weight in job.graph.weights:
        if weight.share:
            part = planned.model.binding.source(files).read(weight).array
            assert part.shape == weight.shape
            assert np.shares_memory(part, files.read(weight.name).array)

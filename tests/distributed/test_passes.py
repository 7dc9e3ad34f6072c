"""Ranks against one rank, for each family and format. Here the ranks are threads."""

import re
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.exchanges import Mailboxes, new_mailboxes
from stoker.config.engine import EngineArgs
from stoker.contracts.batch import LOGITS, Sampling, Span
from stoker.contracts.cache import FULL, NO_SLOT
from stoker.contracts.runner import StepLimits
from stoker.graph.ops import (
    AllGather,
    AllReduce,
    Embed,
    Graph,
    Linear,
    Norm,
    Receive,
    Recurrence,
    Select,
    Send,
    Weight,
)
from stoker.graph.shard import ParallelLayout, shard
from stoker.graph.spec import ModelSpec
from stoker.graph.tensor_parallel import split_tensors
from stoker.loader.start import plan_model
from stoker.weights.dummy import DummySource
from tests.formats.models import tiny
from tests.formats.test_stored import CASES
from tests.models.variants import HYBRIDS, VARIANTS, tiered
from tests.support.checkpoints import LINEAR, VOCAB_SIZE, random_model, random_tokens, save
from tests.support.quantized import quantize

TOLERANCE = 1e-4  # on any logprob, in float32
TOKENS = array("i", random_tokens(41))  # longer than the windows
STEPS = [(0, 30, 30), (30, 38, 30), (38, 39, 38), (39, 40, 39)]  # start, end and first output
SCORING = Sampling(prompt_logprobs=0)
ONE, TENSOR, STAGES, EXPERTS = (
    ParallelLayout(),
    ParallelLayout(2),
    ParallelLayout(stages=2),
    ParallelLayout(2, by_expert=True),
)
BACKENDS = ["cpu", pytest.param("torch", marks=pytest.mark.slow)]
FAMILIES = [name for name in VARIANTS if not re.search("rope|tuned|window", name)]
QUICK_HYBRIDS = ("qwen3-next", "nemotron-h-tuned")
OTHER_HYBRIDS = [name for name in HYBRIDS if name not in (*QUICK_HYBRIDS, "nemotron-h-latent")]
# One for each way of cutting codes out of a tensor. The other formats are slow.
QUICK = ("awq", "gptq-desc-act", "w4a16-asymmetric", "gpt-oss-mxfp4", "fp8", "gpt2-gptq")
FORMATS = [
    *(pytest.param(name, "cpu", marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES),
    *(pytest.param(name, "torch", marks=pytest.mark.slow) for name in QUICK),
]


def plan(folder, **settings):
    usual = {"dtype": "float32", "backend": "cpu", "max_model_len": 64, "max_num_seqs": 4}
    return plan_model(EngineArgs(folder, **usual | {"threads": 1} | settings))


class QueueLink:
    """What a `Link` must do, for arrays and tensors alike."""

    def __init__(self, queues, rank, size):
        self._queues, self._rank, self._size = queues, rank, size

    def exchange(self, node, x):
        if isinstance(x, torch.Tensor):
            return torch.from_numpy(self.exchange(node, x.detach().numpy()))
        rank, size = self._rank, self._size
        stage = range(rank - rank % size, rank - rank % size + size)
        targets, sources = {Send: ([rank + size], []), Receive: ([], [rank - size])}.get(
            type(node), (stage, stage)
        )
        for target in targets:
            self._queues[rank][target].put(x.copy())
        parts = [self._queues[source][rank].get(timeout=60) for source in sources] or [x]
        if isinstance(node, AllReduce):
            x[:] = np.nan  # as it may
        return np.concatenate(parts, -1) if isinstance(node, AllGather) else sum(parts)


def logprobs(planned, layout=ONE, *, stopping=False):
    """Every token's, where `STEPS` ask. With `stopping`, the CPU's program stops at exchanges."""
    model, backend = planned.decoder.model, planned.backend
    ranks = range(layout.ranks)
    queues = [[SimpleQueue() for _ in ranks] for _ in ranks]

    def run(rank, spec):
        source = model.binding.dummy_source(0)
        if model.weights:
            source = model.binding.source(model.weights.open())
        executable = backend.compile(spec)
        tables = [array("i", range(3 * n, 3 * n + 3)) for n in range(len(executable.pages.groups))]
        link = Mailboxes(file.fileno(), rank, layout.tensor)
        if stopping or planned.args.backend == "torch":
            link = QueueLink(queues, rank, layout.tensor)
        runner = executable.load(source, 3 * len(tables), int, link=link, num_slots=len(STEPS))
        rows = []
        for number, step in enumerate(STEPS):
            span = Span(TOKENS, len(TOKENS), *step, tables, Sampling(prompt_logprobs=VOCAB_SIZE))
            if model.graph.of_type(Recurrence):
                span.state_slot = number - 1 if number else NO_SLOT
                span.state_writes = [(span.end, number)]
            runner.submit([span])
            for scores in (sample.logprobs for sample in runner.collect()):
                rows.append(np.array(scores.top_logprobs)[np.argsort(scores.top_token_ids)])
        runner.close()
        return np.array(rows)

    shares = shard(planned.decoder.spec, layout, ranks)
    meetings = [
        [(type(x), x.width) for x in each.graph.nodes if isinstance(x, AllReduce | AllGather)]
        for each in shares
    ]
    assert meetings == [meetings[rank - rank % layout.tensor] for rank in ranks]  # or they hang
    with new_mailboxes(len(ranks)) as file, ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(run, ranks, shares))
    assert {each.tobytes() for each in results[-layout.tensor :]} == {results[-1].tobytes()}
    return results[-1]


def assert_alike(planned, *layouts, tolerance=TOLERANCE):
    expected = logprobs(planned)
    assert expected.shape == (10, VOCAB_SIZE) and expected.std() > 0.3
    for layout in layouts:
        error = np.abs(logprobs(planned, layout) - expected).max()
        assert error <= (tolerance if layout.tensor > 1 else 0), layout


def has_experts(planned):
    return any(weight.experts for weight in planned.decoder.spec.graph.weights)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", tiered(FAMILIES))
def test_each_family_matches_one_rank(variant, backend, checkpoint):
    planned = plan(checkpoint(variant), backend=backend)
    assert_alike(planned, TENSOR, STAGES, *[EXPERTS] * has_experts(planned))


@pytest.mark.parametrize("variant", ["llama-tied-biased", "gpt-oss", "gemma4-text-everything"])
def test_uneven_and_mixed_layouts(variant, checkpoint):
    """Six heads share two KV heads, and there are five experts."""
    layouts = (
        ParallelLayout(3),
        ParallelLayout(5),
        ParallelLayout(stages=3),
        ParallelLayout(2, 2),
        ParallelLayout(3, 2, by_expert=True),
    )
    assert_alike(plan(checkpoint(variant)), *layouts)


@pytest.mark.parametrize(
    "variant",
    [
        *QUICK_HYBRIDS,
        *(pytest.param(name, marks=pytest.mark.full) for name in OTHER_HYBRIDS),
    ],
)
def test_recurrent_layers_in_uneven_and_mixed_layouts(variant, checkpoint):
    """Three ranks are more than the key heads or Mamba's groups, and a stage has no attention."""
    layouts = ParallelLayout(3), ParallelLayout(stages=3), ParallelLayout(2, 2, by_expert=True)
    assert_alike(plan(checkpoint(variant)), *layouts)


@pytest.mark.parametrize(
    ("variant", "sums", "gathers"),
    [
        ("qwen3.5-moe", 6, 0),
        ("lfm3", 8, 0),
        ("nemotron-h-latent", 3, 0),
        ("granite", 6, 2),  # its two Mamba layers norm all their heads together
    ],
)
def test_ranks_share_out_the_states_and_meet_once_a_block(variant, sums, gathers, checkpoint):
    spec = plan(checkpoint(variant)).decoder.spec
    graphs = [each.graph for each in shard(spec, TENSOR, range(2))]

    def states(graph):
        return sum(node.cached_values() for node in graph.of_type(Recurrence))

    assert states(spec.graph) <= sum(map(states, graphs)) < 1.05 * states(spec.graph)
    for graph in graphs:  # the embeddings and the head take one more of each
        assert len(graph.of_type(AllReduce)) == sums + 1
        assert len(graph.of_type(AllGather)) == gathers + 1


def test_ranks_share_out_a_projection_whose_norm_spans_all_heads(checkpoint):
    planned = plan(checkpoint("olmo2"))
    assert_alike(planned, TENSOR)
    [rank] = shard(planned.decoder.spec, TENSOR, [0])
    assert {each.shape[0] for each in rank.graph.weights if "q_proj" in each.name} == {32}


@pytest.mark.parametrize(("case", "backend"), FORMATS)
def test_each_stored_format_matches_one_rank(case, backend, tmp_path):
    family, writer, options = CASES[case]
    quantize(folder := save(tiny(family), tmp_path / "model"), writer, **options)
    planned = plan(folder, backend=backend)
    assert_alike(
        planned, TENSOR, ParallelLayout(3), *[EXPERTS] * has_experts(planned), tolerance=3e-4
    )


@pytest.mark.parametrize("quantization", ["int8", "int4", "bitsandbytes"])
def test_groups_that_are_quantised_on_loading_stay_the_same(quantization, checkpoint):
    assert_alike(plan(checkpoint("qwen3-moe"), quantization=quantization), TENSOR, EXPERTS)


@pytest.mark.slow
def test_a_model_with_no_attention(tmp_path):
    save(random_model("nemotron_h", layers_block_type=[LINEAR, "moe", LINEAR]), tmp_path)
    assert_alike(plan(tmp_path, quantization="int8"), ParallelLayout(2, 2))


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_dummy_weights_do_not_depend_on_the_layout(quantization, checkpoint):
    planned = plan(checkpoint("gpt-oss"), load_format="dummy", quantization=quantization)
    assert_alike(planned, TENSOR, EXPERTS)


def test_neither_threads_nor_the_kind_of_link_change_a_bit(checkpoint):
    one, two = (plan(checkpoint("gpt-oss"), dtype="bfloat16", threads=n) for n in (1, 2))
    expected = logprobs(one, layout := ParallelLayout(3, 2))
    assert np.array_equal(logprobs(two, layout), expected)
    assert np.array_equal(logprobs(one, layout, stopping=True), expected)


def test_rows_that_fill_many_slots_arrive_whole():
    """They go more than once round the pipe, and every exchange takes several rounds."""
    width, count = 1 << 15, 300
    table, head = Weight("table", (64, width)), Weight("head", (64, width))
    source = DummySource(
        Graph({LOGITS: Linear(Norm(Embed(table), None, 1e-6), head)}, count), {}, 0
    )
    span = Span(array("i", (n % 64 for n in range(count + 1))), count + 1, 0, count, 0, [], SCORING)

    def run(graph, link=None):
        spec = ModelSpec(replace(graph, page_groups=(FULL,)), "float32", StepLimits(*[count] * 4))
        runner = CpuBackend("auto", "float32", 1).compile(spec).load(source, 1, int, link=link)
        runner.submit([span])
        return runner.collect()

    def rank(number):
        first = Graph({"sent": Send(Embed(table))}, count)
        last = Graph({LOGITS: Linear(Select(Receive(width)), head)}, count)
        graph = split_tensors((first, last)[number // 2], {}, number % 2, 2)
        return run(graph, Mailboxes(file.fileno(), number, 2))

    with new_mailboxes(4) as file, ThreadPoolExecutor(4) as pool:
        *_, samples = pool.map(rank, range(4))
    assert samples == run(Graph({LOGITS: Linear(Select(Embed(table)), head)}, count))


@pytest.mark.parametrize("variant", ["llama-tied-biased", "gpt2", "gpt-oss"])
def test_ranks_share_out_the_matrices_and_meet_twice_a_layer(variant, checkpoint):
    spec = plan(checkpoint(variant)).decoder.spec
    graphs = [each.graph for each in shard(spec, TENSOR, range(2))]

    def parameters(graph):
        small = ("router", "wpe")  # which every rank has
        matrices = (w for w in graph.weights if not any(name in w.name for name in small))
        return sum(np.prod(w.shape) * (w.experts or 1) for w in matrices if len(w.shape) == 2)

    assert sum(map(parameters, graphs)) == parameters(spec.graph)
    for graph in graphs:
        kinds = [type(node) for node in graph.nodes]
        assert (kinds.count(AllReduce), kinds.count(AllGather)) == (1 + 2 * 3, 1)
        terms = {node.x for node in graph.nodes if isinstance(node, AllReduce)}
        assert sum(x in terms for node in graph.nodes for x in node.inputs) == len(terms)


def test_a_rank_touches_only_its_own_slice_of_a_tensor(checkpoint):
    planned = plan(checkpoint("llama"))
    files = planned.decoder.model.weights.open()
    [spec] = shard(planned.decoder.spec, TENSOR, [1])
    for weight in spec.graph.weights:
        if weight.share:
            part = planned.decoder.model.binding.source(files).read(weight).array
            assert part.shape == weight.shape
            assert np.shares_memory(part, files.read(weight.name).array)

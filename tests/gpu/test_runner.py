"""Padding, graphs and overlapped steps must give the tokens of the reference runner."""

import itertools
import random
import weakref

import pytest
import torch

from stoker import SamplingParams
from stoker.backends.torch import ceilings, hardware, ops, weights
from stoker.backends.torch.cuda_graphs import bucket_sizes
from stoker.backends.torch.runner import TorchRunner
from stoker.config.engine import EngineArgs
from stoker.contracts.runner import StepLimits
from tests.support.checkpoints import VOCAB_SIZE, random_tokens
from tests.support.internals import inside
from tests.support.running import all_logprobs, generate, start, table

REFERENCE = {"backend": "torch", "device": "cpu", "threads": 1}
# So little cache that sequences are preempted, and so few tokens that prompts go in chunks.
TIGHT = {"max_num_seqs": 6, "max_num_batched_tokens": 24, "max_model_len": 96}
TIGHT |= {"kv_cache_memory_bytes": 200_000}


def workload(count, longest=14):
    rng, shared = random.Random(count), random_tokens(35)
    prompts = [
        shared[: rng.choice([0, 20, 35])] + random_tokens(rng.randint(1, 9), n)
        for n in range(count)
    ]
    params = [
        SamplingParams(
            max_tokens=rng.randint(1, longest),
            min_tokens=rng.choice([0, 1]),
            temperature=rng.choice([0, 0.7, 1.5]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.8]),
            min_p=rng.choice([0, 0.05]),
            repetition_penalty=rng.choice([1, 1.6]),
            frequency_penalty=rng.choice([0, 1.5]),
            logit_bias=rng.choice([None, {9: 4.0}]),
            allowed_token_ids=rng.choice([None, None, list(range(5, 30))]),
            stop_token_ids=list(range(100, 120)),
            logprobs=rng.choice([None, 0, 3]),
            prompt_logprobs=rng.choice([None, None, 2]),
            seed=n,
        )
        for n in range(count)
    ]
    return prompts, params


def answers(llm, prompts, params):
    """Everything that is exact, and the logprobs."""
    exact, logprobs = [], []
    for result in generate(llm, prompts, params):
        [output] = result.outputs
        entries = [*(result.prompt_logprobs or [None])[1:], *(output.logprobs or [])]
        ranks = [{token: each.rank for token, each in entry.items()} for entry in entries]
        exact.append((list(output.token_ids), output.finish_reason, ranks))
        logprobs += [entry[token].logprob for entry in entries for token in sorted(entry)]
    return exact, logprobs


def assert_same(folder, settings, work, common=TIGHT):
    ours, expected = (
        answers(start(folder, **common | each), *work) for each in (settings, REFERENCE)
    )
    assert ours[0] == expected[0]
    assert ours[1] == pytest.approx(expected[1], abs=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"enforce_eager": True, "async_scheduling": False},
        {"cudagraph_capture_sizes": [5, 7], "logprobs_mode": "processed_logprobs"},
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
    ],
)
def test_a_mixed_workload_gives_the_reference_tokens(gpu, settings, checkpoint):
    assert_same(checkpoint("mistral")[1], gpu, workload(12), TIGHT | settings)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
def test_so_it_does_through_the_kernels(gpu, checkpoint):
    assert_same(checkpoint("mistral")[1], gpu, workload(5, longest=6))


def test_a_grammar_and_a_draft_model_run_on_the_gpu(gpu, checkpoint):
    pytest.importorskip("llguidance")
    from stoker.sampling_params import StructuredOutputsParams

    _, folder = checkpoint("llama")
    digits = StructuredOutputsParams(regex="[0-9]{9}")
    params = [
        SamplingParams(seed=1, logprobs=2, structured_outputs=each) for each in (digits, None)
    ]
    drafts = {"speculative_config": {"model": str(folder), "num_speculative_tokens": 3}}
    assert_same(folder, gpu | drafts, ([random_tokens(5), random_tokens(9)], params), {})


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5-moe", "nemotron-h-latent"])
def test_batch_invariance_gives_the_same_bits_alone_and_in_company(gpu, variant, checkpoint):
    def logprobs(others, **settings):
        llm = start(checkpoint(variant)[1], **gpu, **settings, batch_invariant=True)
        params = SamplingParams(seed=0, max_tokens=3, ignore_eos=True, logprobs=-1)
        prompts = [*(random_tokens(4 + n, n) for n in range(others)), random_tokens(20, 9)]
        return table(generate(llm, prompts, params)[-1].outputs[0].logprobs)

    assert torch.equal(logprobs(0, enforce_eager=True), logprobs(2, max_num_batched_tokens=16))


def test_steps_replay_graphs_and_overlap(fake_gpu, checkpoint, monkeypatch):
    submit, pending = TorchRunner.submit, []

    def counting(self, batch):
        pending.append(sum(span.pending is not None for span in batch))
        submit(self, batch)

    monkeypatch.setattr(TorchRunner, "submit", counting)
    llm = start(checkpoint("gpt-oss")[1], device="cuda")
    assert len(fake_gpu.graphs) == 2  # a body and a head: the others wait until they are needed
    params = SamplingParams(max_tokens=10, ignore_eos=True)
    generate(llm, [random_tokens(4, n) for n in range(3)], params)
    assert [graph.replays for graph in fake_gpu.graphs] == [0, 0, 0, 9, 8]
    assert pending == [0, 0, *[3] * 9]

    for flags in (
        {"disable_cuda_graph": True},
        {"cudagraph_capture_sizes": [], "backend": "torch"},
    ):
        del fake_gpu.graphs[:], pending[:]
        llm = start(checkpoint("gpt-oss")[1], device="cuda", disable_overlap_schedule=True, **flags)
        generate(llm, [random_tokens(4)], params)
        assert (fake_gpu.graphs, set(pending)) == ([], {0})


@pytest.mark.parametrize("variant", ["mistral", "qwen3.5-moe"])
def test_graphs_can_all_be_captured_before_any_request(variant, fake_gpu, checkpoint):
    folder, work = checkpoint(variant)[1], workload(8)
    settings = {"max_num_seqs": 6, "max_num_batched_tokens": 24}
    llm = start(folder, device="cuda", strict=True, cudagraph_capture_at_start=True, **settings)
    # For 1, 2, 4 and 8 that decode, for 2, 4, 8, 16 and 24 others, and for six sizes of the head.
    assert len(fake_gpu.graphs) == 15
    llm.sleep()
    llm.wake_up(["weights"])
    llm.wake_up(["kv_cache"])
    ours, expected = answers(llm, *work), answers(start(folder, **REFERENCE), *work)
    assert len(fake_gpu.graphs) == 30
    assert ours[0] == expected[0] and ours[1] == pytest.approx(expected[1], abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
def test_the_kernels_take_a_step_that_is_all_padding(gpu, checkpoint):
    ahead = {"cudagraph_capture_at_start": True, "cudagraph_capture_sizes": [2]}
    assert_same(checkpoint("qwen3-moe")[1], gpu | ahead, workload(1, longest=2))


def test_the_fake_graph_notices_a_read_back(fake_gpu, checkpoint, caplog):
    fake_gpu.kernels["attend"] = ops.attend
    start(checkpoint("llama")[1], device="cuda")
    assert "tolist is not permitted when stream is capturing" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "sequences", "given", "largest", "sizes"),
    [
        (
            8192,
            256,
            None,
            None,
            [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32)],
        ),
        (8192, 256, None, 20, [1, 2, 4, 8, 16, 20]),
        (40, 256, None, None, [1, 2, 4, 8, 16, 24, 32, 40]),
        (8192, 256, [3, 900], None, [3, 900]),
        (8192, 256, [3, 900], 512, [3]),
        (8192, 256, [], None, []),
    ],
)
def test_bucket_sizes(tokens, sequences, given, largest, sizes):
    assert bucket_sizes(StepLimits(tokens, sequences, 256, 99), given, largest) == sizes


def test_padding_adds_at_most_an_eighth_to_a_large_step():
    sizes = bucket_sizes(StepLimits(8192, 3000, 3000, 99), None, None)
    assert all(after <= 1.125 * size for size, after in itertools.pairwise(sizes) if size >= 64)
    assert sizes[-1] == 3000


@pytest.mark.parametrize("settings", [{}, {"load_format": "dummy"}, {"quantization": "int8"}])
def test_weights_arrive_whole_in_many_chunks(gpu, settings, checkpoint, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_BYTES", 3000)
    monkeypatch.setattr("stoker.weights.dummy.SPAN", 2 * VOCAB_SIZE)  # so that rows overlap
    ours, expected = (
        all_logprobs(start(checkpoint("gpt-oss")[1], **each, **settings), random_tokens(9))[1]
        for each in (gpu, REFERENCE)
    )
    assert (ours - expected).abs().max() < 1e-3


def test_closing_lets_go_of_every_tensor(fake_gpu, checkpoint, monkeypatch):
    empty, held = weights.DeviceWeights._empty, []

    def watched(*arguments):
        tensor = empty(*arguments)
        held.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(weights.DeviceWeights, "_empty", watched)
    llm = start(checkpoint("gpt-oss")[1], device="cuda", enforce_eager=True)
    assert all(ref() is not None for ref in held)
    inside(llm).close()
    assert held and not any(ref() is not None for ref in held)


def test_engines_that_are_alive_share_no_stream(fake_gpu, monkeypatch):
    pool = itertools.cycle(range(3))
    monkeypatch.setattr(hardware.torch.cuda, "Stream", lambda device: next(pool))
    kept = hardware.open_hardware("cuda:0")
    assert kept._stream not in [hardware.open_hardware("cuda:0")._stream for _ in range(4)]


def test_a_device_has_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "READ_BYTES", 1 << 16)
    monkeypatch.setattr(ceilings, "SIDE", 32)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert all(1e3 < rate < 1e16 for rate in ceilings.measure_ceilings(device, "bfloat16"))


def test_the_doctor_plans_for_the_gpu_and_its_neighbours(fake_gpu, checkpoint):
    pytest.importorskip("msgspec")
    from stoker.cli.doctor.start import check_start

    fake_gpu.free = fake_gpu.total // 2
    args = EngineArgs(checkpoint("llama")[1], device="cuda", mem_fraction_static=0.8)
    report = check_start({"port": 0}, {}, lambda _: args)
    assert (report.problems, report.rows["GPU"]) == ([], "40.00 GiB available, of 80.00 GiB")
    assert "0.49 would fit" in report.facts["notices"][-1]

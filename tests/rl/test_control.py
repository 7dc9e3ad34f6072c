"""What becomes of requests, and of memory, while an engine is paused, asleep or updated."""

import asyncio
import subprocess
from contextvars import Context
from os import getpid

import pytest
import torch

from stoker import AsyncLLM, EngineArgs, EngineError, RequestError, SamplingParams
from stoker.backends.cpu.runner import CpuRunner
from tests.gpu.fake_gpu import FakeGpu
from tests.rl.conftest import CPU, PROMPT, bits, start, tensors_of
from tests.support.checkpoints import edit_config, random_model, random_tokens, save
from tests.support.internals import stats_of
from tests.support.running import generate

SHORT = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
LONG = SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True, logprobs=0)


@pytest.fixture
def folders(pair, request):
    return pair(getattr(request, "param", "llama"))


@pytest.fixture
def run(folders):
    llm = AsyncLLM(EngineArgs(folders[0], **CPU | {"max_model_len": 1100}))
    yield lambda scenario: asyncio.run(asyncio.wait_for(scenario(llm), 120))
    llm.shutdown()


async def last(outputs):
    return [each async for each in outputs][-1]


async def begun(llm, params=LONG):
    """A request that has its first token."""
    outputs = llm.generate({"prompt_token_ids": PROMPT}, params, "begun")
    await anext(outputs)
    return asyncio.create_task(last(outputs))


async def waiting(llm):
    """A request that the engine holds back."""
    before = stats_of(llm).num_waiting
    outputs = llm.generate({"prompt_token_ids": PROMPT}, SHORT, "waiting")
    task = Context().run(asyncio.create_task, last(outputs))  # as if from outside any update
    while stats_of(llm).num_waiting == before and not task.done():
        await asyncio.sleep(0.001)
    assert not task.done()
    return task


def fresh(folder, params):
    return generate(start(folder, max_model_len=1100), [PROMPT], params)[0].outputs


def test_a_caller_who_would_wait_for_ever_is_refused(folders):
    llm = start(folders[0])
    before = bits(llm)
    for level in (0, 1):
        llm.sleep(level)
        assert llm.is_sleeping()
        with pytest.raises(EngineError, match="call wake_up"):
            bits(llm)
        llm.wake_up(["weights"])
        assert llm.is_sleeping() == bool(level)
    llm.pause_generation()
    llm.wake_up(["kv_cache"])
    assert (llm.is_sleeping(), llm.is_paused()) == (False, True)
    with pytest.raises(EngineError, match="call resume_generation"):
        bits(llm)
    llm.resume_generation()
    assert bits(llm) == before

    llm.sleep(2)
    llm.wake_up()
    with pytest.raises(EngineError, match="level 2 has dropped its weights"):
        bits(llm)


def test_bad_arguments_change_nothing(folders):
    llm = start(folders[0])
    for call, message in [
        (lambda: llm.sleep(3), "level must be 0, 1 or 2"),
        (lambda: llm.sleep(True), "level must be"),
        (lambda: llm.sleep(2, "keep"), "use 1"),
        (lambda: llm.wake_up(["cache"]), "tags must be"),
        (lambda: llm.pause_generation(mode="drain"), "mode must be"),
        (lambda: llm.update_weights(folders[1], mode="keep"), "mode must be 'wait' or 'abort'"),
        (lambda: llm.update_weights(folders[1], version="a\nb"), "version must be"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()
    assert (llm.is_sleeping(), llm.is_paused(), llm.get_weight_version()) == (0, 0, "default")


@pytest.mark.parametrize(
    "folders", ["llama", pytest.param("nemotron-h", marks=pytest.mark.slow)], indirect=True
)
def test_a_request_is_kept_over_a_sleep(run, folders):
    async def scenario(llm):
        kept = await begun(llm)
        await llm.sleep(1, "keep")
        await llm.pause_generation(mode="wait")  # which must not run it without its memory
        await llm.resume_generation()
        assert not kept.done()
        await llm.wake_up()
        return await kept

    assert run(scenario).outputs == fresh(folders[0], LONG)


@pytest.mark.parametrize("mode", ["wait", "abort", "kept"])
def test_each_request_is_of_one_version(run, folders, mode):
    async def scenario(llm):
        early, late = await begun(llm), []

        async def stream():
            for pair in tensors_of(folders[1]).items():
                yield pair
                late[:] = late or [await waiting(llm)]

        if mode == "kept":
            await llm.pause_generation(mode="keep")
        await llm.update_weights(stream(), mode="abort" if mode == "abort" else "wait")
        await llm.resume_generation()
        return await early, await late[0]

    early, late = run(scenario)
    [output], [whole] = early.outputs, fresh(folders[0], LONG)
    assert output.finish_reason == ("length" if mode == "wait" else "abort")
    assert output.logprobs == whole.logprobs[: len(output.logprobs)]
    assert (early.weight_version, late.weight_version) == ("default", "1")
    assert late.outputs == fresh(folders[1], SHORT)


def test_the_stream_of_an_update_may_not_wait_for_the_engine(run):
    async def scenario(llm):
        async def stream():
            yield await last(llm.generate({"prompt_token_ids": PROMPT}, SHORT, "inside"))

        with pytest.raises(EngineError, match="cannot use the engine that it updates"):
            await llm.update_weights(stream())

    run(scenario)


def test_requests_wait_out_a_sleep_and_fail_with_a_cancelled_update(run, folders):
    async def scenario(llm):
        await llm.sleep(2)
        first = await waiting(llm)
        await llm.wake_up(["weights"])
        await llm.update_weights(tensors_of(folders[1]))
        assert await llm.is_sleeping() and not first.done()
        await llm.wake_up(["kv_cache"])
        assert (await first).outputs == fresh(folders[1], SHORT)

        stalled = asyncio.Event()

        async def stream():
            yield next(iter(tensors_of(folders[0]).items()))
            stalled.set()
            await asyncio.Event().wait()

        update = asyncio.create_task(llm.update_weights(stream()))
        await stalled.wait()
        second = await waiting(llm)
        update.cancel()
        with pytest.raises(EngineError, match="failed part-way"):
            await second
        assert await llm.update_weights(folders[0]) == "2"

    run(scenario)


def test_a_draft_model_sleeps_too(folders):
    drafts = {"model": str(folders[0]), "num_speculative_tokens": 2}
    llm = start(folders[0], speculative_config=drafts)
    generate(llm, [PROMPT], SHORT)
    llm.sleep(2)
    llm.update_weights(folders[1])
    llm.wake_up()
    assert generate(llm, [PROMPT], SHORT)[0].outputs == fresh(folders[1], SHORT)


def test_samples_share_their_prefill_and_report_what_they_drew_from(folders, monkeypatch):
    computed, submit = [], CpuRunner.submit

    def counted(runner, batch):
        computed.extend(span.end - span.start for span in batch)
        submit(runner, batch)

    settings = {"dtype": "float32", "logprobs_mode": "processed_logprobs"}
    llm, prompt = start(folders[0], enable_prefix_caching=False, **settings), random_tokens(97)
    monkeypatch.setattr(CpuRunner, "submit", counted)
    params = SamplingParams(n=8, temperature=0.7, top_k=5, max_tokens=1, logprobs=0)
    [result] = generate(llm, [prompt], params)
    assert sum(computed) == 97 + 7  # each of the others computes the last, unfilled page

    with torch.no_grad():
        best = (random_model("llama")(torch.tensor([prompt])).logits[0, -1] / 0.7).topk(5)
    expected = dict(zip(best.indices.tolist(), best.values.log_softmax(0).tolist(), strict=True))
    for output in result.outputs:
        assert output.cumulative_logprob == pytest.approx(expected[output.token_ids[0]], abs=2e-4)


def resident_mib():
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,rss="], text=True)
    rows = [[*map(int, line.split())] for line in listing.splitlines()]
    return sum(kib for *family, kib in rows if getpid() in family) / 1024


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"backend": "torch"}, marks=pytest.mark.slow),
        pytest.param({"device": "cuda"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sleeping_gives_the_memory_back(tmp_path, monkeypatch, settings):
    """The model has 62 MiB of weights, and its prompts fill 36 MiB of pages."""
    if "device" in settings:
        if torch.cuda.is_available():
            pytest.skip("this measures the host's memory")
        FakeGpu(monkeypatch, triton=False)
    folder = save(random_model("llama"), tmp_path)
    wide = {"num_attention_heads": 24, "num_key_value_heads": 24, "head_dim": 128}
    edit_config(folder, **wide, vocab_size=200_000)
    llm = start(folder, load_format="dummy", kv_cache_memory_bytes=64 << 20, **settings)
    generate(llm, [random_tokens(127, seed) for seed in range(8)], SamplingParams(max_tokens=1))
    sizes = [resident_mib()]
    for level in (1, 2):
        llm.sleep(level)
        sizes.append(resident_mib())
    assert sizes[0] - sizes[1] > 30 and sizes[1] - sizes[2] > 50

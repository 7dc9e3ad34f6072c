"""An engine in a process of its own gives the bits of one on a thread, and ends cleanly."""

import asyncio
import gc
import json
import os
import pickle
import signal
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from stoker import AsyncLLM, EngineArgs, EngineError, SamplingParams
from stoker.errors import StartError
from stoker.llm.async_llm import model_of
from stoker.llm.request import ChatPrompt, GenerationRequest
from stoker.loader import engines
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.parsers.tools import ToolChoice
from tests.distributed.in_child import OnFakeGpu, count_kept
from tests.distributed.test_faults import ENDLESS, eventually, is_alive
from tests.media.conftest import tiny  # noqa: F401
from tests.pooling.conftest import bert_folder  # noqa: F401
from tests.rl.conftest import bits, pair, tensors_of  # noqa: F401
from tests.server import actor
from tests.server.harness import COMPLETIONS, STOKER, launch
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import inside, stats_of
from tests.support.running import generate, start
from tests.text import stand_in
from tests.text.families import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
slow = pytest.mark.slow

SMALL = {"threads": 1, "max_model_len": 128}
APART = SMALL | {"engine_process": True}


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for each in lists for child in each.read_text().split()}


def both(folder, **settings):
    return start(folder, **SMALL | settings), start(folder, **APART | settings)


def outputs(results):
    return [(each.outputs, each.prompt_logprobs) for each in results]


def varied():
    shapes = [None, StructuredOutputsParams(json={"enum": ["left", "right"]}), None]
    return [random_tokens(9, n) for n in range(3)], [
        SamplingParams(seed=1, n=2, logprobs=2, prompt_logprobs=1, structured_outputs=each)
        for each in shapes
    ]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"data_parallel_size": 2}, marks=slow),
    ],
    ids=str,
)
def test_requests_sleep_and_updates(layout, pair):  # noqa: F811
    before = children(os.getpid())
    old, new = pair("llama")
    here, apart = both(old, **layout)
    assert outputs(generate(apart, *varied())) == outputs(generate(here, *varied()))
    assert inside(apart).summary == inside(here).summary
    assert stats_of(apart).prefix_cache_queries == stats_of(here).prefix_cache_queries > 0
    for llm in here, apart:
        llm.sleep(2)
        llm.update_weights(tensors_of(new))
        llm.wake_up()
    assert bits(apart) == bits(here)
    del here, apart, llm
    gc.collect()
    assert children(os.getpid()) <= before


def test_a_thinking_budget_and_a_required_call(tmp_path):
    folder = actor.write_family(save(random_model("llama"), tmp_path), FAMILIES["hermes"])
    tools = {"f": {"type": "object", "properties": {}, "additionalProperties": False}}
    chat = ChatPrompt(
        messages=[{"role": "user", "content": "Hi"}], tool_use=ToolChoice(tools, required=True)
    )
    request = GenerationRequest(
        chat, SamplingParams(seed=0, max_tokens=70, thinking_token_budget=3)
    )

    async def reply(model):
        stream = model.stream(model.prepare(request), "id")
        return [event async for deltas in stream for each in deltas for event in each.events]

    here, apart = (asyncio.run(reply(inside(each))) for each in both(folder, max_model_len=256))
    assert apart == here and apart[-1].block.name == "f"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_format_of_replies_can_cross(family):
    form = stand_in.model_of(family).form()
    assert pickle.loads(pickle.dumps(form)).tools == form.tools


@slow
def test_pictures_and_vectors(tiny, bert_folder):  # noqa: F811
    from tests.media.test_requests import PARAMS, A, B, seeing

    prompts = [seeing(each) for each in (A, B, A)]
    here, apart = (
        x.generate(prompts, PARAMS) for x in both(tiny("gemma4").folder, max_model_len=400)
    )
    assert outputs(apart) == outputs(here)
    here, apart = (x.embed(["a b", "c"]) for x in both(bert_folder, max_model_len=None))
    assert [each.outputs for each in apart] == [each.outputs for each in here]


@slow
def test_an_adapter_is_sent_once_and_goes_when_ours_does(tmp_path):
    from tests.lora.adapters import Adapter, assert_same, score

    folder = save(model := random_model("llama"), tmp_path / "model")
    request = Adapter(model, tmp_path / "adapter").request
    here, apart = both(folder, enable_lora=True)
    assert_same(score(apart, [request, None, request]), score(here, [request, None, request]))
    [engine] = inside(apart).engines
    assert engine.call(count_kept).result() == 2  # with the tokenizer
    inside(apart).adapters.remove(request.lora_int_id)
    gc.collect()
    assert engine.call(count_kept).result() == 1


def test_aborts_a_request_that_cannot_cross_and_the_end(checkpoint):
    llm = AsyncLLM(EngineArgs(checkpoint("gpt-oss"), threads=1, engine_process=True))
    model, endless = model_of(llm), SamplingParams(max_tokens=None, ignore_eos=True)

    async def last_reason(interrupt):
        async for output in llm.generate({"prompt_token_ids": [5]}, endless, "id"):
            await interrupt()
            reason = output.outputs[0].finish_reason
        return reason

    async def main():
        assert await last_reason(lambda: llm.abort("id")) == "abort"
        prepared = model.prepare(GenerationRequest("a", endless))
        prepared.requests[0] = replace(prepared.requests[0], constrain=lambda: None)
        with pytest.raises(EngineError, match="in being sent to the engine"):
            await anext(model.stream(prepared, "other"))
        assert await last_reason(lambda: asyncio.to_thread(llm.shutdown)) == "abort"
        with pytest.raises(EngineError, match="has been shut down"):
            await llm.check_health()

    asyncio.run(main())


def test_a_start_has_the_same_problems_and_says_each_notice_once(checkpoint, caplog):
    before, found = children(os.getpid()), []
    for settings in SMALL, APART:
        with pytest.raises(StartError) as error:
            start(
                checkpoint("llama"), **settings, kv_cache_memory_bytes=1, chat_template="/no/file"
            )
        found.append(error.value.problems)
    assert found[0] == found[1] and len(found[0]) == 2
    assert children(os.getpid()) <= before
    start(
        checkpoint("llama"), **APART, allowed_media_domains=["a"], cudagraph_capture_at_start=True
    )
    assert caplog.text.count("has no effect") == 2


@slow
def test_each_replica_opens_its_own_gpu(checkpoint, monkeypatch):
    monkeypatch.setattr(engines, "ReplicaLoader", OnFakeGpu)
    folder = checkpoint("llama")
    llm = start(folder, **APART, device="cuda", data_parallel_size=2)
    assert "(cuda:0), with CUDA graphs, in each of 2 replicas" in inside(llm).summary["kernels"]
    assert [x.call(OnFakeGpu.opened).result() for x in inside(llm).engines] == ["cuda:0", "cuda:1"]
    ours, expected = (generate(each, *varied()) for each in (llm, start(folder, **SMALL)))
    assert [x.outputs[1].text for x in ours] == [x.outputs[1].text for x in expected]


@contextmanager
def streaming(folder, *flags):
    with launch(STOKER, folder, "--threads", "1", "--engine-process", *flags) as server:
        [engine] = children(server.wait_until_ready().process.pid)
        with closing(server.send(COMPLETIONS, ENDLESS)) as link:
            server.wait_for_load(1, 0)
            yield server, engine, link


def test_a_dead_engine_fails_its_requests_by_name(checkpoint):
    with streaming(checkpoint("gpt-oss")) as (server, engine, link):
        os.kill(engine, signal.SIGSEGV)
        message = json.loads(link.getresponse().read())["error"]["message"]
        assert f"The engine (process {engine}) was ended by signal 11" in message
        assert server.request("/health")[0] == 503 and message in server.log()


@slow
def test_the_watchdog_sees_a_frozen_engine_and_it_ends_with_the_server(checkpoint):
    with streaming(checkpoint("gpt-oss"), "--watchdog-timeout=0.5") as (server, engine, _):
        os.kill(engine, signal.SIGSTOP)
        eventually(lambda: server.request("/health")[0] == 503)
        os.kill(engine, signal.SIGCONT)
        eventually(lambda: server.request("/health")[0] == 200)
        os.kill(engine, signal.SIGSTOP)  # so that it cannot end by itself
        server.process.kill()
        eventually(lambda: not is_alive(engine))


@slow
def test_a_drain_ends_both_processes(checkpoint):
    with streaming(checkpoint("gpt-oss"), "--shutdown-timeout=0.3") as (server, engine, link):
        server.process.terminate()
        assert b"has been shut down" in link.getresponse().read()
        assert server.process.wait() == 0 and not is_alive(engine)

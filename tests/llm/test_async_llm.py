import asyncio
import threading

import pytest

from stoker import EngineError, RequestOutputKind, SamplingParams
from stoker.llm.request import GenerationRequest
from tests.llm.parrot import CONTEXT, POISON
from tests.support.internals import inside, stats_of
from tests.text.vocabularies import BOS

DELTA = RequestOutputKind.DELTA


def generate(llm, prompt, request_id="id", **params):
    return llm.generate(prompt, SamplingParams(**params), request_id)


async def collect(outputs):
    return [each async for each in outputs]


async def started(outputs):
    """A task that has handed its request to the engine."""
    task = asyncio.create_task(collect(outputs))
    await asyncio.sleep(0)
    return task


def test_output_kinds_on_one_loop_after_another(async_llm):
    def run(kind):
        outputs = generate(
            async_llm, "é😀", n=2, max_tokens=10, prompt_logprobs=0, output_kind=kind
        )
        results = asyncio.run(collect(outputs))
        assert [each.finished for each in results] == [False] * (len(results) - 1) + [True]
        assert results[0].prompt_logprobs is not None
        return results

    (final,) = run(RequestOutputKind.FINAL_ONLY)
    assert [each.text for each in final.outputs] == ["é😀é😀"] * 2
    assert run(RequestOutputKind.CUMULATIVE)[-1].outputs == final.outputs
    deltas = run(DELTA)
    for index in range(2):
        parts = [part for each in deltas for part in each.outputs if part.index == index]
        assert "".join(part.text for part in parts) == "é😀é😀"
        assert [part.finish_reason for part in parts if part.finished()] == ["length"]
    assert all(each.prompt_logprobs is None for each in deltas[1:])
    times = final.metrics
    assert (
        times.arrival_time
        <= times.first_scheduled_time
        <= times.first_token_time
        <= times.last_token_time
    )


def test_a_slow_reader_gets_merged_outputs(async_llm, parrot):
    steps = threading.Semaphore(1)
    parrot.on_step = lambda: steps.acquire(timeout=60)

    async def main():
        slow = generate(async_llm, "x", max_tokens=50, output_kind=DELTA)
        first = await anext(slow)
        steps.release(1000)
        await collect(generate(async_llm, "y", max_tokens=60))
        return [each.outputs[0].text for each in (first, *await collect(slow))]

    assert asyncio.run(main()) == ["x", "x" * 49]


def test_one_crossing_for_each_step(async_llm, parrot):
    crossings, steps = [], []
    parrot.on_step = lambda: steps.append(None)
    parrot.gate.clear()

    async def main():
        loop = asyncio.get_running_loop()
        post = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda work: crossings.append(post(work))
        tasks = [await started(generate(async_llm, "x")) for _ in range(10)]
        parrot.gate.set()
        await asyncio.gather(*tasks)
        del loop.call_soon_threadsafe

    asyncio.run(main())
    assert len(crossings) <= len(steps) <= 17


@pytest.mark.parametrize("prompt", ["x", "x" * 5000], ids=["running", "still tokenising"])
def test_abort_ends_only_that_request(async_llm, parrot, prompt):
    async def main():
        parrot.gate.clear()
        doomed = await started(generate(async_llm, prompt, "a", n=2, truncate_prompt_tokens=9))
        spared = await started(generate(async_llm, "y", "b"))
        await async_llm.abort(["a", "unknown"])
        parrot.gate.set()
        return [
            each.finish_reason for task in (doomed, spared) for each in (await task)[-1].outputs
        ]

    assert asyncio.run(main()) == ["abort", "abort", "length"]


def test_cancelling_the_reader_aborts(async_llm, parrot):
    async def main():
        parrot.gate.clear()
        task = await started(generate(async_llm, "x", max_tokens=None))
        task.cancel()
        await asyncio.wait([task])
        parrot.gate.set()
        await collect(generate(async_llm, "y", max_tokens=5))

    asyncio.run(main())
    assert len(parrot.spans) <= 1 + 5
    assert stats_of(async_llm).num_running == 0


def test_a_stop_string_frees_the_engine(async_llm, parrot):
    steps = threading.Semaphore(2)
    parrot.on_step = lambda: steps.acquire(timeout=60)

    async def main():
        outputs = generate(async_llm, "xy", stop="y", max_tokens=None)
        while not (await anext(outputs)).finished:
            pass
        steps.release(1000)
        await collect(generate(async_llm, "z", max_tokens=5))

    asyncio.run(main())
    assert len(parrot.spans) <= 3 + 5


def test_a_closed_loop_does_not_harm_the_engine(async_llm, parrot):
    parrot.gate.clear()
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # its task is abandoned on purpose
    loop.run_until_complete(started(generate(async_llm, "x", max_tokens=None)))
    loop.close()
    parrot.gate.set()
    assert asyncio.run(collect(generate(async_llm, "y")))[-1].outputs[0].text == "y" * 16
    assert len(parrot.spans) == 1 + 16


def test_a_failed_request_raises_alone(async_llm):
    async def main():
        readers = [collect(generate(async_llm, prompt)) for prompt in ([BOS, POISON], "y")]
        results = await asyncio.gather(*readers, return_exceptions=True)
        await async_llm.check_health()
        return results

    failed, spared = asyncio.run(main())
    assert isinstance(failed, EngineError)
    assert spared[-1].outputs[0].text == "y" * 16


def test_scoring_generates_nothing(async_llm):
    model = inside(async_llm)
    request = GenerationRequest([5] * CONTEXT, SamplingParams(prompt_logprobs=1), score_only=True)
    [[delta]] = asyncio.run(collect(model.stream(model.prepare(request), "id")))
    assert len(delta.state.prompt_logprobs) == CONTEXT
    assert (delta.token_ids, delta.finish_reason) == ([], "length")


def test_after_shutdown(async_llm, parrot):
    async_llm.shutdown()
    async_llm.shutdown()
    assert parrot.times_closed == 1
    for call in (async_llm.check_health(), collect(generate(async_llm, "x"))):
        with pytest.raises(EngineError, match="shut down"):
            asyncio.run(call)

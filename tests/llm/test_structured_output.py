import asyncio
import json
import threading

import jsonschema
import pytest

from stoker import LLM, RequestError, SamplingParams
from stoker.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from stoker.text.structured import grammar_source
from tests.server.harness import MODEL
from tests.support.internals import stats_of

NUMBERS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": 99},
    "minItems": 12,
    "maxItems": 12,
}


@pytest.fixture(scope="module")
def cramped():
    """The real model, with five pages of cache."""
    return LLM(MODEL, max_model_len=64, kv_cache_memory_bytes=5 * 16 * 30 * 2 * 192 * 2)


@pytest.mark.slow
def test_samples_keep_their_place_in_the_schema_when_preempted(cramped):
    structure = StructuredOutputsParams(json=NUMBERS, disable_any_whitespace=True)
    params = SamplingParams(n=3, seed=0, max_tokens=50, structured_outputs=structure)
    [result] = cramped.generate("Twelve lucky numbers, as a JSON array:", params, use_tqdm=False)
    for output in result.outputs:
        jsonschema.validate(json.loads(output.text), NUMBERS)
    assert len({output.text for output in result.outputs}) == 3
    assert stats_of(cramped).num_preemptions > 0


def test_a_request_that_no_token_can_serve_fails_alone(cramped):
    digit = GuidedDecodingParams(regex="[0-9]", backend="outlines")
    letters = cramped.get_tokenizer().encode("abc")
    params = [
        SamplingParams(guided_decoding=digit, allowed_token_ids=letters),
        SamplingParams(guided_decoding=digit),
        SamplingParams(guided_decoding=digit, ignore_eos=True, max_tokens=4),
    ]
    results = cramped.generate(["1 + 1 ="] * 3, params, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    assert [output.finish_reason for output in outputs] == ["error", "stop", "length"]
    assert [output.text.isdigit() and len(output.text) for output in outputs] == [False, 1, 1]


def test_a_bad_grammar_starts_nothing(llm, parrot):
    bad = SamplingParams(structured_outputs=StructuredOutputsParams(regex="("))
    with pytest.raises(RequestError, match=r"(?s)unclosed group.*index 1") as caught:
        llm.generate(["a", "b"], [SamplingParams(), bad])
    assert (caught.value.param, parrot.spans) == ("structured_outputs", [])


def test_a_request_can_be_overtaken_and_aborted_while_it_compiles(async_llm, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def slowly(*_):
        began.set()
        assert may_end.wait(60)
        return "start: /.*/"

    async def finish(name, **fields):
        results = [each async for each in async_llm.generate("ab", SamplingParams(**fields), name)]
        return results[-1].outputs[0].finish_reason

    async def main():
        structure = StructuredOutputsParams(json_object=True)
        slow = asyncio.create_task(finish("slow", structured_outputs=structure))
        assert await asyncio.to_thread(began.wait, 60)
        assert await finish("plain") == "length"
        await async_llm.abort("slow")
        may_end.set()
        assert await slow == "abort"

    monkeypatch.setattr(grammar_source, "grammar_source", slowly)
    asyncio.run(main())

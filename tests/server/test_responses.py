"""Responses in the background, with logprobs, and truncated; through the official client."""

import signal
from contextlib import contextmanager
from itertools import islice

import openai
import pytest

from stoker.server.api.openai.responses.truncation import truncated
from tests.server.harness import PARROT, launch, until
from tests.server.test_tools import PLAIN_HTTP, RESPONSES, refusal

ENDLESS = {"model": "", "input": "ab", "max_output_tokens": 8000, "background": True}
SHORT = ENDLESS | {"max_output_tokens": 5}
LOGPROBS = ["message.output_text.logprobs"]


@contextmanager
def responses_of(server, key="ann"):
    http = openai.DefaultHttpxClient(**PLAIN_HTTP)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http
    ) as client:
        yield client.responses


@pytest.fixture(scope="module")
def slow(parrot_folder):
    flags = "--api-key ann bob --max-num-seqs 1 --max-queued-requests 1 --responses-store-bytes 30K"
    with launch(
        PARROT, parrot_folder, *flags.split(), "--hf-overrides", '{"step_seconds": 0.01}'
    ) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.log()


@pytest.fixture
def ann(slow):
    with responses_of(slow) as responses:
        yield responses
    slow.wait_for(num_requests_admitted=0, num_requests_running=0)


def finished(responses, key):
    return until(
        lambda: (x := responses.retrieve(key)).status not in ("queued", "in_progress") and x
    )


def test_a_background_response_is_the_plain_one(ann):
    begun = ann.create(**SHORT)
    assert (begun.status, begun.background, begun.output) == ("queued", True, [])
    ended, plain = finished(ann, begun.id), ann.create(**SHORT | {"background": False})
    assert (ended.status, ended.usage.output_tokens) == ("incomplete", 5)
    assert ended.output_text == plain.output_text
    assert ann.cancel(begun.id) == ended
    assert ann.create(**SHORT | {"background": False}, previous_response_id=begun.id).output_text
    with pytest.raises(openai.BadRequestError, match="made with background"):
        ann.cancel(plain.id)
    with pytest.raises(openai.BadRequestError, match="no events"):
        ann.retrieve(begun.id, stream=True)


def test_it_holds_a_slot_until_it_is_cancelled_or_deleted(slow, ann):
    running = ann.create(**ENDLESS)
    assert until(lambda: (x := ann.retrieve(running.id)).output_text and x).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="still running"):
        ann.create(**SHORT, previous_response_id=running.id)
    waiting = ann.create(**ENDLESS)
    assert ann.retrieve(waiting.id).status == "queued"
    with pytest.raises(openai.InternalServerError, match="server is full"):
        ann.create(**SHORT)
    assert slow.metrics()["num_requests_refused_total"] == 1

    ann.delete(waiting.id)
    with pytest.raises(openai.NotFoundError):
        ann.retrieve(waiting.id)
    cancelled = ann.cancel(running.id)
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    assert len(cancelled.output_text) == cancelled.usage.output_tokens
    assert ann.retrieve(running.id) == cancelled == ann.cancel(running.id)


def test_another_key_cannot_reach_it(slow, ann):
    key = next(iter(ann.create(**ENDLESS, stream=True))).response.id
    with responses_of(slow, "bob") as bob:
        for reach in (bob.retrieve, bob.cancel, bob.delete, lambda x: bob.retrieve(x, stream=True)):
            with pytest.raises(openai.NotFoundError):
                reach(key)
    assert ann.cancel(key).status == "cancelled"


def test_its_stream_outlives_the_client_and_resumes_anywhere(ann):
    with ann.create(**ENDLESS | {"max_output_tokens": 40}, stream=True) as stream:
        first = list(islice(stream, 7))
    key = first[0].response.id
    events = [*first, *ann.retrieve(key, stream=True, starting_after=6)]
    assert [each.sequence_number for each in events] == [*range(len(events))]
    assert [(x.type, x.response.status) for x in (*events[:3], events[-1])] == [
        ("response.created", "queued"),
        ("response.queued", "queued"),
        ("response.in_progress", "in_progress"),
        ("response.incomplete", "incomplete"),
    ]
    text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert len(text) == 40 and text == ann.retrieve(key).output_text
    assert list(ann.retrieve(key, stream=True)) == events


def test_a_cancel_ends_its_streams(ann):
    stream = ann.create(**ENDLESS, stream=True)
    ann.cancel(next(stream).response.id)
    assert list(stream)[-1].response.status == "cancelled"


def test_a_failure_is_stored(ann):
    """The parrot heeds no mask."""
    ended = finished(ann, ann.create(**SHORT, extra_body={"regex": "xy"}).id)
    assert ended.status == "failed" and "cannot follow its grammar" in ended.error.message


@pytest.mark.parametrize("fields", [{"store": False}, {"metadata": {"a": "a" * 40_000}}])
def test_one_that_cannot_be_stored_is_refused(ann, fields):
    with pytest.raises(openai.BadRequestError) as refused:
        ann.create(**SHORT, **fields)
    assert refused.value.param == "background"


def test_sigterm_waits_for_it(parrot_folder):
    with launch(PARROT, parrot_folder, "--hf-overrides", '{"step_seconds": 0.01}') as server:
        path = f"{RESPONSES}/{server.wait_until_ready().json(RESPONSES, ENDLESS)['id']}"
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.request("/health")[0] == 503)
        until(lambda: server.json(path)["output"])
        assert server.json(f"{path}/cancel", {})["status"] == "cancelled"
        assert server.process.wait() == 0


def test_logprobs_are_those_of_a_chat_without_its_end(client):
    ask = {"model": "smol", "temperature": 0, "top_logprobs": 2}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [choice] = client.chat.completions.create(**ask, messages=messages, logprobs=True).choices
    *expected, end = (each.model_dump() for each in choice.logprobs.content)
    assert end["token"] == "<|im_end|>"
    *events, last = client.responses.create(**ask, input=messages, include=LOGPROBS, stream=True)
    assert [each.model_dump() for each in last.response.output[0].content[0].logprobs] == expected
    deltas = [each for each in events if each.type == "response.output_text.delta"]
    assert [[x.token for x in each.logprobs] for each in deltas] == [[x.delta] for x in deltas]


def test_logprobs_leave_out_reasoning_and_keep_every_byte(parrot_folder):
    ask = {
        "input": "<think>hm</think>\n\nZü!",
        "include": LOGPROBS,
        "enable_response_messages": True,
    }
    ask["max_output_tokens"] = len(ask["input"].encode())
    flags = "--reasoning-parser", "qwen3", "--chat-template", "{{ messages[0].content }}"
    with launch(PARROT, parrot_folder, *flags) as server:
        reply = server.wait_until_ready().json(RESPONSES, ask)
    [part] = reply["output"][1]["content"]
    assert (
        bytes(x for each in part["logprobs"] for x in each["bytes"]).decode()
        == part["text"]
        == "Zü!"
    )
    assert reply["input_messages"] == reply["output_messages"]
    assert reply["input_messages"][0]["message"] == ask["input"]


def test_the_count_is_the_usage(parrot):
    ask = {"instructions": "Be brief.", "input": "ab", "max_output_tokens": 3}
    with responses_of(parrot) as responses:
        first = responses.create(model="", **ask)
        later = {"input": "cd", "previous_response_id": first.id}
        counted = responses.input_tokens.count(**later).input_tokens
        assert (
            counted == responses.create(model="", **later, max_output_tokens=1).usage.input_tokens
        )


def test_truncation_drops_the_oldest_turns(parrot):
    turns = [
        {"role": role, "content": f"{number}" * 1000}
        for number, role in enumerate(["user", "assistant"] * 4 + ["user"])
    ]
    ask = {"instructions": "Be brief.", "input": turns, "max_output_tokens": 1}
    assert refusal(parrot, RESPONSES, ask)[1]["error"]["code"] == "context_length_exceeded"
    ask |= {"truncation": "auto", "enable_response_messages": True}
    reply = parrot.json(RESPONSES, ask)
    kept = {"messages": [{"role": "system", "content": "Be brief."}, *turns[2:]]}
    assert reply["input_messages"][0]["tokens"] == parrot.json("/tokenize", kept)["tokens"]
    roomy = parrot.json(f"{RESPONSES}/input_tokens", ask | {"max_output_tokens": 4000})
    assert 5000 < roomy["input_tokens"] < 6000
    assert refusal(parrot, RESPONSES, ask | {"input": "x" * 9000})[0] == 400


def test_truncation_takes_a_conversation_that_is_too_long_to_count(parrot):
    turns = [{"role": "user", "content": "x" * 2**22}, {"role": "assistant", "content": "Yes."}]
    last = [{"role": "user", "content": "Hello"}]
    counted = f"{RESPONSES}/input_tokens"
    kept = parrot.json(counted, {"input": turns + last, "truncation": "auto"})
    assert kept == parrot.json(counted, {"input": last})


@pytest.mark.parametrize(
    ("most", "kept"), [(10, "0123456789"), (9, "03456789"), (7, "036789"), (5, "0389"), (1, "0389")]
)
def test_truncation_parts_no_call_from_its_result(most, kept):
    roles = ["system", "user", "assistant", "user", *["assistant", "tool"] * 3]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    found = truncated(messages, lambda some: len(some) <= most)
    assert "".join(each["content"] for each in found) == kept


def test_the_usage_says_what_went_to_the_cache(parrot):
    ask = {"input": "x" * 40, "max_output_tokens": 1, "cache_salt": "written"}
    first, second = (parrot.json(RESPONSES, ask)["usage"] for _ in range(2))
    whole = first["input_tokens"] // 16 * 16
    assert first["input_tokens_details"] == {"cached_tokens": 0, "cache_write_tokens": whole}
    assert second["input_tokens_details"] == {"cached_tokens": whole, "cache_write_tokens": 0}

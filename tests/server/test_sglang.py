"""SGLang's routes. The parrot repeats its prompt, and gives position p the logprob -1/p."""

import json

import pytest

from tests.server.harness import PARROT, launch

GENERATE = "/generate"
ABC = [97, 98, 99]
EOS = 257


def body(**sampling):
    return {"input_ids": ABC, "sampling_params": sampling}


def test_one_prompt_gives_one_object(parrot):
    reply = parrot.json(GENERATE, body(max_new_tokens=4) | {"rid": "r"}, method="PUT")
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply == {
        "text": "abca",
        "output_ids": [*ABC, 97],
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "length", "length": 4},
            "prompt_tokens": 3,
            "completion_tokens": 4,
            "cached_tokens": 0,
            "weight_version": "default",
        },
    }
    assert len(parrot.json(GENERATE, {"text": "ab"})["output_ids"]) == 128


@pytest.mark.parametrize(
    ("request_body", "text", "matched"),
    [
        (body(stop="c"), "ab", "c"),
        (body(stop=["c"], no_stop_trim=True, stop_regex=None), "abc", "c"),
        (body(stop_token_ids=[98], max_new_tokens=None), "a", 98),
        ({"input_ids": [97, EOS]}, "a", EOS),
    ],
)
def test_a_stop_says_what_matched(parrot, request_body, text, matched):
    reply = parrot.json(GENERATE, request_body)
    assert reply["text"] == text
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


def test_each_prompt_of_a_batch_has_its_own_sampling(parrot):
    sampling = [{"max_new_tokens": 3, "n": 2}, {"max_new_tokens": 2, "top_k": -1}]
    batch = {"text": ["ab", "c"], "sampling_params": sampling, "rid": ["x", "y"]}
    replies = parrot.json(GENERATE, batch)
    assert [(each["meta_info"]["id"], each["text"]) for each in replies] == [
        ("x", "ab"),
        ("x", "ab"),
        ("y", "c"),
    ]
    last = {chunk["index"]: chunk["text"] for chunk in parrot.stream(GENERATE, batch)}
    assert last == {0: "ab", 1: "ab", 2: "c"}
    assert isinstance(parrot.json(GENERATE, {"text": ["a"]}), list)


SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}


def test_logprobs(parrot):
    asked = body(max_new_tokens=1) | SCORED | {"return_text_in_logprobs": True}
    meta = parrot.json(GENERATE, asked)["meta_info"]
    assert meta["input_token_logprobs"] == [[None, 97, "a"], [-1, 98, "b"], [-1 / 2, 99, "c"]]
    assert meta["input_top_logprobs"][:2] == [None, [[-1, 98, "b"], [-5, 99, "c"]]]
    assert meta["output_token_logprobs"] == [[-1 / 3, 97, "a"]]
    assert meta["output_top_logprobs"] == [[[-1 / 3, 97, "a"], [-5, 98, "b"]]]


@pytest.mark.parametrize(
    ("start", "scores"), [(1, [[None, 98, None], [-1 / 2, 99, None]]), (-1, []), (9, [])]
)
def test_a_prompt_can_be_scored_alone(parrot, start, scores):
    asked = body(max_new_tokens=0) | {"return_logprob": True, "logprob_start_len": start}
    meta = parrot.json(GENERATE, asked)["meta_info"]
    assert (meta["input_token_logprobs"], meta["output_token_logprobs"]) == (scores, [])
    assert meta["finish_reason"] == {"type": "length", "length": 0}


def test_a_stream_is_cumulative_and_ends_in_the_plain_reply(parrot):
    asked = body(max_new_tokens=200) | SCORED | {"rid": "r"}
    *chunks, last = parrot.stream(GENERATE, asked)
    plain = parrot.json(GENERATE, asked)
    del last["meta_info"]["e2e_latency"], plain["meta_info"]["e2e_latency"]
    assert last == plain
    for chunk in chunks:
        assert plain["text"].startswith(chunk["text"])
        assert len(chunk["output_ids"]) == chunk["meta_info"]["completion_tokens"]
        assert chunk["meta_info"]["finish_reason"] is None


def test_incremental_streams_and_the_probe_of_a_failing_engine(parrot_folder):
    overrides = json.dumps({"step_seconds": 0.01, "poison": 0})
    with launch(PARROT, parrot_folder, "--stream-output", "--hf-overrides", overrides) as server:
        chunks = server.wait_until_ready().stream(GENERATE, body(max_new_tokens=30))
        assert "".join(chunk["text"] for chunk in chunks) == "abc" * 10
        assert [each for chunk in chunks for each in chunk["output_ids"]] == ABC * 10
        server.wait_for_load(0, 0)
        assert (server.request("/health")[0], server.request("/health_generate")[0]) == (200, 503)


@pytest.mark.parametrize(
    ("request_body", "named"),
    [
        ({}, "text and input_ids"),
        ({"text": []}, "empty"),
        ({"input_ids": [1, [2]]}, "not a mix"),
        ({"input_ids": [999]}, "input_ids must"),
        ({"text": ["a", "b"], "rid": ["x"]}, "rid has 1 values for 2"),
        ({"text": ["a"] * 3, "sampling_params": {"n": 2000}}, "split the request"),
        ({"text": "a", "image_data": "cat.png"}, "only text"),
        (body(max_tokens=1), "max_tokens"),
        (body(max_new_tokens=2, min_new_tokens=3), "min_new_tokens must"),
        (body(stop_regex="a+"), "stop_regex"),
        (body(regex="a", ebnf="b"), "regex and ebnf"),
        (body() | SCORED | {"top_logprobs_num": 99}, "top_logprobs_num must"),
    ],
)
def test_a_bad_request_is_named(parrot, request_body, named):
    status, data = parrot.request(GENERATE, request_body)
    assert status == 400
    assert named in json.loads(data)["error"]["message"]


def test_the_real_model_follows_a_regex_and_forgets_its_cache(server):
    asked = {"text": "One, two, three. " * 8, "sampling_params": {"regex": "(yes|no)"}}
    server.json(GENERATE, asked)
    reply = server.json(GENERATE, asked)
    assert reply["text"] in ("yes", "no")
    assert reply["meta_info"]["cached_tokens"] > 0
    assert server.request("/flush_cache", method="POST") == (200, b"Cache flushed.\n")
    assert server.json(GENERATE, asked)["meta_info"]["cached_tokens"] == 0


def test_the_server_describes_itself(parrot, parrot_folder):
    assert parrot.request("/health_generate") == (200, b"")
    assert parrot.json("/get_model_info")["tokenizer_path"] == str(parrot_folder)
    assert parrot.json("/get_server_info")["context_length"] == 8192

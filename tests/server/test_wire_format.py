"""Replies in detail, from a model whose output is known: it repeats its prompt."""

import json
import random

import pytest

from tests.server.harness import CHAT, COMPLETIONS
from tests.server.parrot import BOS, EOS

HELLO = [{"role": "user", "content": "hé"}]


def complete(parrot, prompt, **fields):
    body = {"prompt": prompt, "add_special_tokens": False, **fields}
    return parrot.json(COMPLETIONS, body)["choices"][0]


def join_completion(chunks):
    """The choices that a client would put together from a stream."""
    choices = {}
    for (part,) in (chunk["choices"] for chunk in chunks):
        whole = choices.setdefault(part["index"], part)
        if whole is not part:
            assert whole["finish_reason"] is None
            whole["text"] += part["text"]
            whole["token_ids"] += part["token_ids"]
            for key, values in part["logprobs"].items():
                whole["logprobs"][key] += values
            whole |= {key: part[key] for key in ("finish_reason", "stop_reason")}
    return [choices[index] for index in sorted(choices)]


@pytest.mark.parametrize("seed", range(25))
def test_a_streamed_completion_equals_the_plain_one(parrot, seed):
    rng = random.Random(seed)
    prompts = ["".join(rng.choices("ab é語🙂", k=rng.randint(1, 9))) for _ in range(3)]
    body = {
        "prompt": prompts[: rng.randint(1, 3)],
        "n": rng.randint(1, 3),
        "max_tokens": rng.randint(1, 40),
        "stop": ["".join(rng.choices("ab é語🙂", k=rng.randint(1, 3))) for _ in range(2)],
        "logprobs": rng.randint(0, 3),
        "return_token_ids": True,
        **{key: rng.random() < 0.5 for key in ("echo", "include_stop_str_in_output")},
        **{key: rng.random() < 0.5 for key in ("add_special_tokens", "skip_special_tokens")},
    }
    plain = parrot.json(COMPLETIONS, body)
    *chunks, last = parrot.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert join_completion(chunks) == plain["choices"]
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert len(chunks) == plain["usage"]["completion_tokens"]


def test_every_token_has_a_chunk_even_when_the_engine_outruns_the_server(parrot):
    chunks = parrot.stream(COMPLETIONS, {"prompt": list("a語".encode()), "max_tokens": 2000})
    assert [chunk["choices"][0]["text"] for chunk in chunks[:2]] == ["a", ""]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a語" * 500
    assert len(chunks) == 2000


def test_choices_are_numbered_by_prompt_then_sample_and_prompts_count_once(parrot):
    reply = parrot.json(COMPLETIONS, {"prompt": [[97], [98, 99]], "n": 2, "max_tokens": 2})
    assert [(each["index"], each["text"]) for each in reply["choices"]] == list(
        enumerate(["aa", "aa", "bc", "bc"])
    )
    assert reply["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 8,
        "total_tokens": 11,
        "prompt_tokens_details": None,
    }


@pytest.mark.parametrize(
    ("prompt", "fields", "text", "finish", "stop_reason"),
    [
        ("ab", {}, "ab" * 8, "length", None),
        ("ab", {"max_tokens": None}, "ab" * 8, "length", None),
        ("a語b", {"stop": "語b"}, "a", "stop", "語b"),
        ("abc", {"stop_token_ids": [99]}, "ab", "stop", 99),
        ([97, EOS], {}, "a", "stop", None),
        ([97, EOS], {"ignore_eos": True, "max_tokens": 3}, "aa", "length", None),
        ("abcd", {"truncate_prompt_tokens": 2, "max_tokens": 3}, "cdc", "length", None),
        ("ab", {"priority": -3, "max_tokens": 1, "echo": True}, "aba", "length", None),
    ],
)
def test_how_a_choice_ends(parrot, prompt, fields, text, finish, stop_reason):
    choice = complete(parrot, prompt, **fields)
    assert [choice[key] for key in ("text", "finish_reason", "stop_reason")] == [
        text,
        finish,
        stop_reason,
    ]


def test_offsets_point_into_the_text_and_parts_of_characters_keep_their_bytes(parrot):
    choice = complete(parrot, "aéb", echo=True, logprobs=3, max_tokens=5, add_special_tokens=True)
    logprobs = choice["logprobs"]
    assert choice["text"] == "aébaéb"
    assert logprobs["tokens"] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "b"] * 2
    assert logprobs["text_offset"] == [0, 0, 1, 1, 2, 3, 3, 4, 4, 5]
    assert logprobs["token_logprobs"] == [None, *(-1 / position for position in range(1, 10))]
    assert logprobs["top_logprobs"][:3] == [
        None,
        {"a": -1.0, "b": -5.0, "c": -9999.0},
        {r"bytes:\xc3": -0.5, r"bytes:\xc4": -5.0, r"bytes:\xc5": -9999.0},
    ]


def test_echo_without_new_tokens_scores_the_prompt_in_a_stream_too(parrot):
    body = {"prompt": [97, 98], "echo": True, "max_tokens": 0, "logprobs": 0}
    plain = parrot.json(COMPLETIONS, body)
    (choice,) = plain["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "length")
    assert choice["logprobs"]["token_logprobs"] == [None, -1.0]
    assert plain["usage"]["completion_tokens"] == 0
    assert [chunk["choices"] for chunk in parrot.stream(COMPLETIONS, body)] == [[choice]]


def test_logprobs_and_prompt_logprobs_keep_their_own_counts(parrot):
    choice = complete(parrot, "ab", echo=True, logprobs=1, prompt_logprobs=3, max_tokens=1)
    assert choice["logprobs"]["top_logprobs"] == [None, {"b": -1.0}, {"a": -0.5}]
    assert choice["prompt_logprobs"] == [
        None,
        {
            "98": {"logprob": -1.0, "rank": 1, "decoded_token": "b"},
            "99": {"logprob": -5.0, "rank": 2, "decoded_token": "c"},
            "100": {"logprob": -9999.0, "rank": 3, "decoded_token": "d"},
        },
    ]


def test_tokens_as_ids(parrot):
    ask = {"max_tokens": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = complete(parrot, "ab", logprobs=0, **ask)
    assert choice["logprobs"]["tokens"] == ["token_id:97"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([97, 98], [97])
    reply = parrot.json(CHAT, {"messages": HELLO, "logprobs": True, **ask})
    assert reply["choices"][0]["logprobs"]["content"][0]["token"] == "token_id:117"
    assert bytes(reply["prompt_token_ids"]).decode() == "user: hé\nassistant ():"


def test_a_chat_stream_opens_each_choice_with_its_role_and_equals_the_plain_reply(parrot):
    body = {"messages": HELLO, "n": 2, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    options = {"include_usage": True, "continuous_usage_stats": True}
    plain = parrot.json(CHAT, body)
    *chunks, last = parrot.stream(CHAT, body | {"stream_options": options})
    assert last["usage"] == plain["usage"]
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    for whole in plain["choices"]:
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == whole["index"]]
        assert [chunk["usage"]["completion_tokens"] for chunk in own] == list(range(10))
        first, *rest = (chunk["choices"][0] for chunk in own)
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert "".join(each["delta"]["content"] for each in rest) == "user: hé"
        assert whole["message"]["content"] == "user: hé"
        assert [each["logprobs"]["content"][0] for each in rest] == whole["logprobs"]["content"]
        assert [each["finish_reason"] for each in rest] == [None] * 8 + ["length"]
        assert whole["logprobs"]["content"][7]["bytes"] == [0xC3]


def test_a_chat_fills_the_context_unless_told_otherwise(parrot):
    assert parrot.json(CHAT, {"messages": HELLO})["usage"]["total_tokens"] == 8192
    reply = parrot.json(CHAT, {"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 2})
    assert reply["usage"]["completion_tokens"] == 2


def test_a_chat_echoes_the_message_that_it_continues(parrot):
    messages = [{"role": "assistant", "content": [{"type": "text", "text": "So: "}]}]
    body = {"messages": messages, "continue_final_message": True, "echo": True, "max_tokens": 3}
    assert parrot.json(CHAT, body)["choices"][0]["message"]["content"] == "So: ass"
    deltas = [chunk["choices"][0]["delta"] for chunk in parrot.stream(CHAT, body)]
    assert "".join(delta["content"] for delta in deltas) == "So: ass"


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "user: hé\nassistant ():"),
        ({"add_special_tokens": True}, "<s>user: hé\nassistant ():"),
        ({"add_generation_prompt": False}, "user: hé\n"),
        ({"continue_final_message": True}, "user: hé"),
        ({"reasoning_effort": "none"}, "user: hé\nassistant (False):"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": 7}},
            "user: hé\nassistant (7):",
        ),
        (
            {
                "chat_template": "{{ documents[0].text }}{{ messages[0].content }}",
                "documents": [{"text": "x"}],
            },
            "xhé",
        ),
    ],
)
def test_chat_options_reach_the_template_on_both_routes(parrot, fields, prompt):
    body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True, **fields}
    tokens = parrot.json("/tokenize", body)["tokens"]
    assert parrot.json(CHAT, body)["prompt_token_ids"] == tokens
    assert parrot.json("/detokenize", {"tokens": tokens}) == {"prompt": prompt}


def test_tokenize_adds_special_tokens_to_a_prompt(parrot):
    assert parrot.json("/tokenize", {"prompt": "a", "return_token_strs": True}) == {
        "count": 2,
        "max_model_len": 8192,
        "tokens": [BOS, 97],
        "token_strs": ["<s>", "a"],
    }


def test_the_id_comes_from_the_header_or_the_body_and_is_logged_as_text(parrot):
    body = {"prompt": "a", "max_tokens": 1, "request_id": "two\nlines"}
    assert parrot.json(COMPLETIONS, body, headers={"X-Request-Id": "7"})["id"] == "cmpl-7"
    assert parrot.json(COMPLETIONS, body)["id"] == "cmpl-two\nlines"
    assert r"Request 'cmpl-two\nlines': prompt_tokens=2" in parrot.log()


def test_nulls_unknown_fields_and_neutral_values_change_nothing(parrot):
    body = {"messages": HELLO, "max_tokens": 4}
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "echo", "tools", "top_logprobs"])
    extra = {
        "messages": [{**HELLO[0], "name": None, "tool_calls": None}],
        "logit_bias": {"5": None},
        "response_format": {"type": "text", "json_schema": None},
        "structured_outputs": {"json": None},
        "grammar": "",
        "tool_choice": "none",
        "functions": [],
        "use_beam_search": False,
        "best_of": 1,
        "something_new": {"deep": [1]},
    }
    expected = parrot.json(CHAT, body)["choices"]
    assert parrot.json(CHAT, body | nulls | extra)["choices"] == expected
    options = {"stream_options": {"include_usage": None}}
    assert all("usage" not in chunk for chunk in parrot.stream(CHAT, body | options))


def test_a_large_body_is_served(parrot):
    status, data = parrot.request(COMPLETIONS, {"prompt": "ab" * 4000, "max_tokens": 3})
    assert (status, json.loads(data)["choices"][0]["text"]) == (200, "ab")

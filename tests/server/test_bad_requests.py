import json
from contextlib import closing

import pytest

from tests.server.harness import CHAT, COMPLETIONS

HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": HELLO}}
TOOL = {"type": "function", "function": {"name": "f"}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
NESTED = json.loads("[" * 100 + "]" * 100)

# The last field of each is the one at fault.
BOTH_ROUTES = [
    {"temperature": "hot"},
    {"temperature": 2.5},
    {"temperature": float("nan")},
    {"temperature": 10**400},
    {"top_p": 0},
    {"top_p": float("inf")},
    {"top_k": -2},
    {"top_k": True},
    {"min_p": 1.5},
    {"presence_penalty": 3},
    {"repetition_penalty": 0},
    {"n": 0},
    {"n": 10**30},
    {"n": 5000},
    {"temperature": 0, "n": 2},
    {"seed": 2**70},
    {"max_tokens": 0},
    {"max_tokens": -1},
    {"max_tokens": 1.5},
    {"max_tokens": 2049},
    {"max_tokens": 2, "min_tokens": 3},
    {"stop": [""]},
    {"stop": [1]},
    {"stop": list("abc" * 11)},
    {"stop": "\ud800"},
    {"stop_token_ids": [10**6]},
    {"stop_token_ids": [None]},
    {"logit_bias": {"x": 1}},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {"1": "up"}},
    {"logit_bias": {"1": float("nan")}},
    {"allowed_token_ids": []},
    {"min_tokens": 1, "stop_token_ids": [9], "allowed_token_ids": [9]},
    {"bad_words": "x"},
    {"prompt_logprobs": 21},
    {"truncate_prompt_tokens": 0},
    {"cache_salt": ""},
    {"cache_salt": "x" * 513},
    {"request_id": "x" * 513},
    {"user": "\udc00"},
    {"unknown": {"key \ud83d": 1}},
    {"unknown": NESTED},
    {"model": 5},
    {"tools": [TOOL, TOOL]},
    {"tools": [{"type": "function"}]},
    {"tools": [{"function": {"name": "a\nb"}}]},
    {"tools": [{"function": {"name": "f", "parameters": 1}}]},
    {"tool_choice": {"function": {"name": "f"}}},
    {"tool_choice": "any"},
    {"tool_choice": "required"},
    {"functions": [TOOL["function"]] * 2},
    {"function_call": {"name": "f"}},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "json_object", "schema": {"type": "integre"}}},
    {"response_format": {"type": "structural_tag", "format": {"type": "any_txt"}}},
    {"structured_outputs": {"regex": "(a"}},
    {"structured_outputs": {"regexp": "a"}},
    {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    {"guided_json": "{"},
    {"guided_json": {"const": NESTED}},
    {"guided_choice": []},
    {"guided_grammar": "root ::= missing"},
    {"response_format": {"type": "json_object"}, "guided_regex": "a"},
    {"suffix": "end"},
    {"use_beam_search": True, "n": 21},
    {"use_beam_search": True, "length_penalty": 100},
    {"use_beam_search": True, "frequency_penalty": 1},
    {"best_of": 3},
    {"thinking_token_budget": -2},
    {"logprob_token_ids": [1]},
]
ONE_ROUTE = [
    (COMPLETIONS, {"prompt": None}),
    (COMPLETIONS, {"prompt": ""}),
    (COMPLETIONS, {"prompt": []}),
    (COMPLETIONS, {"prompt": [[]]}),
    (COMPLETIONS, {"prompt": 5}),
    (COMPLETIONS, {"prompt": [1, "a"]}),
    (COMPLETIONS, {"prompt": ["a", 1]}),
    (COMPLETIONS, {"prompt": [[1.5]]}),
    (COMPLETIONS, {"prompt": [{"prompt": "a"}]}),
    (COMPLETIONS, {"prompt": [-1]}),
    (COMPLETIONS, {"prompt": [10**6]}),
    (COMPLETIONS, {"prompt": [10**30]}),
    (COMPLETIONS, {"prompt": [7] * 2048}),
    (COMPLETIONS, {"prompt": "word " * 10**5}),
    (COMPLETIONS, {"prompt": "a\ud800b"}),
    (COMPLETIONS, {"prompt": [[1]] * 5000}),
    (COMPLETIONS, {"prompt": [7] * 2000, "echo": True, "logprobs": 20, "n": 4000}),
    (COMPLETIONS, {"logprobs": 21}),
    (COMPLETIONS, {"logprobs": True}),
    (COMPLETIONS, {"echo": True, "logprobs": -2}),
    (CHAT, {"messages": None}),
    (CHAT, {"messages": []}),
    (CHAT, {"messages": "Hi"}),
    (CHAT, {"messages": ["Hi"]}),
    (CHAT, {"messages": [{"content": "Hi"}]}),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}),
    (CHAT, {"messages": [{"role": "user", "content": [PICTURE]}]}),
    (CHAT, {"messages": [{"role": "user", "content": "\udfff"}]}),
    (CHAT, {"messages": [{"role": "user", "content": "word " * 3000}]}),
    (CHAT, {"max_completion_tokens": 0}),
    (CHAT, {"top_logprobs": 2}),
    (CHAT, {"logprobs": True, "logprob_token_ids": [10**6]}),
    (CHAT, {"tools": [TOOL], "functions": [TOOL["function"]]}),
    (CHAT, {"logprobs": True, "top_logprobs": 21}),
    (CHAT, {"logprobs": 1}),
    (CHAT, {"add_generation_prompt": True, "continue_final_message": True}),
    (CHAT, {"chat_template": "{{ 1 }}"}),
    (CHAT, {"chat_template_kwargs": {"messages": []}}),
    ("/tokenize", {"prompt": None}),
    ("/tokenize", {"messages": HELLO, "prompt": "a"}),
    ("/tokenize", {"prompt": "a" * (2**22 + 1)}),
    ("/tokenize", {"messages": HELLO, "tools": [{}]}),
    ("/detokenize", {"tokens": None}),
    ("/detokenize", {"tokens": [-1]}),
    ("/detokenize", {"tokens": [10**6]}),
]


def refusal(server, path, body=None, **options):
    status, data = server.request(path, body, **options)
    error = json.loads(data)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    overflows = path == CHAT and "leaves no room" in error["message"]
    assert error["code"] == ("context_length_exceeded" if overflows else status)
    assert 10 < len(error["message"]) < 300
    return status, error["param"]


def short(value):
    return ascii(value)[:60]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(path, fields) for path in BODIES for fields in BOTH_ROUTES] + ONE_ROUTE,
    ids=short,
)
def test_a_bad_field_is_named_before_any_stream_starts(server, path, fields):
    for stream in (False, True):
        body = {**BODIES.get(path, {}), "stream": stream, **fields}
        assert refusal(server, path, body) == (400, list(fields)[-1])


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b'{"prompt": "a"', None),
        (b"[]", None),
        (b"null", None),
        (b"NaN", None),
        (b"\xff\xfe{}", None),
        (b'{"prompt": "a\xff"}', "prompt"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p"),
        (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), "seed"),
        (b'{"prompt": %b}' % (b"[" * 10**5 + b"]" * 10**5), None),
        ({"prompt": "a", "stream_options": {"include_usage": True}}, "stream_options"),
        ({"prompt": "a", "stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        (
            {"prompt": "a", "stream": True, "stream_options": {"include_usage": 1}},
            "stream_options.include_usage",
        ),
    ],
    ids=short,
)
def test_a_bad_body(server, body, param):
    assert refusal(server, COMPLETIONS, body) == (400, param)


def test_other_statuses_have_the_same_shape(server):
    assert refusal(server, "/v1/nothing") == (404, None)
    assert refusal(server, COMPLETIONS) == (405, None)
    assert refusal(server, "/health", {}) == (405, None)
    assert refusal(server, COMPLETIONS, {"prompt": "a", "model": "gpt-4"}) == (404, "model")
    assert refusal(server, COMPLETIONS, b" " * (32 * 2**20 + 1)) == (413, None)
    assert refusal(server, COMPLETIONS, b'{"prompt": [%b[]]}' % (b"[]," * 2**20)) == (413, None)
    assert refusal(server, COMPLETIONS, {"prompt": "a"}, headers={"X-Request-Id": "x" * 513}) == (
        400,
        "request_id",
    )
    form = {"Content-Type": "text/plain"}
    assert refusal(server, COMPLETIONS, {"prompt": "a"}, headers=form) == (400, None)


def test_an_error_does_not_repeat_a_long_name(server):
    body = {"prompt": "a", "structured_outputs": {"x" * 10**5: 1}}
    status, data = server.request(COMPLETIONS, body)
    assert status == 400 and b"unknown field" in data and len(data) < 5000


def test_types_and_the_wording_that_clients_match_are_vllms(server):
    def error(body):
        return json.loads(server.request(COMPLETIONS, body)[1])["error"]

    assert error({"prompt": 5})["type"] == "Bad Request"
    assert error({"prompt": "a", "model": "x"})["type"] == "NotFoundError"
    too_long = error({"prompt": [7] * 3000})
    assert too_long["type"] == "BadRequestError"
    assert too_long["message"].startswith("This model's maximum context length is 2048 tokens")


def test_a_compressed_body_is_named_as_such(server):
    status, data = server.request(COMPLETIONS, b"\x1f\x8b", headers={"Content-Encoding": "gzip"})
    assert (status, b"no Content-Encoding" in data) == (400, True)


def test_one_bad_prompt_starts_none(server):
    before = server.metrics()["prefix_cache_queries_total"]
    assert refusal(server, COMPLETIONS, {"prompt": [[1, 2], [10**6]]}) == (400, "prompt")
    server.json(COMPLETIONS, {"prompt": [1], "max_tokens": 1})
    assert server.metrics()["prefix_cache_queries_total"] == before + 1


def test_a_client_that_leaves_in_mid_body_is_no_fault(server):
    with closing(server.connect()) as link:
        link.request("POST", COMPLETIONS, b'{"pro', {"Content-Length": "100"})
    assert server.request("/health") == (200, b"")
    assert "Traceback" not in server.log()

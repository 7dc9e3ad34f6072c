"""Structured output from the real model, through the official client."""

import asyncio
import json
import re
import threading
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from stoker.llm.cancellation import has_caller_left
from stoker.llm.thread_pools import ThreadPool
from tests.server.harness import COMPLETIONS

ASK = {
    "model": "smol",
    "messages": [{"role": "user", "content": "Describe Paris in JSON, briefly."}],
    "max_tokens": 120,
    "temperature": 0,
}
CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "rivers": {"type": "integer", "minimum": 0, "maximum": 9},
        "king": {"const": None},
    },
    "required": ["name", "rivers", "king"],
    "additionalProperties": False,
}
NULL = {"enum": [{"a": None}]}
TAG = {"type": "tag", "begin": "<", "content": {"type": "json_schema", "json_schema": NULL}}
TAG["end"] = "><|im_end|>"


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": None}}


def answer(client, **fields):
    (choice,) = client.chat.completions.create(**ASK, extra_body=fields).choices
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    return choice.message.content


def test_the_client_parses_a_pydantic_model(client):
    class Size(pydantic.BaseModel):
        word: Literal["small", "large"]

    class City(pydantic.BaseModel):
        is_capital: bool
        size: Size | None

    reply = client.chat.completions.parse(**ASK, response_format=City)
    assert isinstance(reply.choices[0].message.parsed, City)


@pytest.mark.slow
def test_each_of_several_streamed_samples_fits_the_schema(client):
    ask = ASK | {"n": 3, "temperature": 1.5, "seed": 1, "response_format": response_format(CITY)}
    texts = [""] * 3
    for chunk in client.chat.completions.create(**ask, stream=True, logprobs=True, top_logprobs=3):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    for text in texts:
        jsonschema.validate(json.loads(text), CITY)
    assert len(set(texts)) > 1
    assert [each.message.content for each in client.chat.completions.create(**ask).choices] == texts


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": response_format(NULL)},
        {"response_format": {"type": "json_object", "schema": NULL}},
        {"structured_outputs": {"json": NULL, "regex": None}},
        {"guided_json": NULL, "guided_decoding_backend": "outlines"},
        {"json_schema": json.dumps(NULL)},
    ],
)
def test_a_null_in_a_schema_is_a_value(client, fields):
    assert json.loads(answer(client, **fields)) == {"a": None}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d\d-é"}}, r"\d\d-é"),
        ({"structured_outputs": {"choice": ["Oui", "Non"]}}, "Oui|Non"),
        ({"structured_outputs": {"grammar": 'start: "x" /[0-9]/'}}, r"x\d"),
        ({"structured_outputs": {"json": NULL, "disable_any_whitespace": True}}, '{"a":null}'),
        ({"guided_regex": "[xy]{3}", "min_tokens": 9}, "[xy]{3}"),
        ({"guided_choice": ["<|im_end|>"]}, re.escape("<|im_end|>")),
        ({"guided_grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"regex": "[xy]"}, "[xy]"),
        ({"ebnf": 'root ::= "x"'}, "x"),
        ({"response_format": {"type": "structural_tag", "format": TAG}}, r"(?s)<\{.*null\s*\}>"),
    ],
)
def test_each_way_to_ask(client, fields, pattern):
    assert re.fullmatch(pattern, answer(client, **fields))


@pytest.mark.slow
def test_a_model_that_loves_white_space_still_ends(client, server):
    def ids(*texts):
        return [server.json("/tokenize", {"prompt": text})["tokens"][0] for text in texts]

    bias = dict.fromkeys(ids(" ", "\n", " " * 8), 100)
    text = answer(client, response_format=response_format(NULL), logit_bias=bias)
    assert json.loads(text) == {"a": None}
    assert " " * 32 in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_does_not_compile_is_a_400(client, stream):
    bad = response_format({"type": "integer", "minimum": 3, "maximum": 1})
    with pytest.raises(openai.BadRequestError, match="minimum") as caught:
        client.chat.completions.create(**ASK, response_format=bad, stream=stream)
    assert caught.value.param == "response_format"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "(a{1000}){1000}"}, "grammar"),
        ({"guided_choice": ["yes", "no"], "allowed_token_ids": [1000]}, "rule out all"),
        ({"guided_choice": ["a"], "bad_words": ["a"]}, "rule out all"),
    ],
)
def test_a_structure_that_leaves_no_way_on_is_a_400(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**ASK, extra_body=fields)


def test_a_grammar_that_fails_ends_only_its_own_request(parrot):
    """The parrot heeds no mask, so it says what the grammar rules out."""
    body = {"prompt": "ab", "add_special_tokens": False, "max_tokens": 6}
    *_, last = parrot.stream(COMPLETIONS, body | {"guided_regex": "abb+"})
    assert "cannot follow its grammar" in last["error"]["message"]
    reply = parrot.json(COMPLETIONS, body | {"guided_regex": "[ab]+"})
    assert reply["choices"][0]["text"] == "ababab"


def test_work_in_an_executor_can_tell_that_its_client_has_gone():
    began, may_end, seen = threading.Event(), threading.Event(), []

    def work():
        seen.append(has_caller_left())
        began.set()
        assert may_end.wait(60)
        seen.append(has_caller_left())

    async def main():
        pool = ThreadPool(1)
        asking = asyncio.create_task(pool.run(work))
        assert await asyncio.to_thread(began.wait, 60)
        asking.cancel()
        await asyncio.wait([asking])
        may_end.set()
        seen.append(await pool.run(has_caller_left))

    asyncio.run(main())
    assert seen == [False, True, False]

"""Nulls and whole floats, in the typed parts of every dialect."""

import json

import pytest

from stoker.errors import RequestError
from stoker.server.api import cohere
from stoker.server.api.anthropic.messages import CountBody
from stoker.server.api.decisions.system_one import SystemOneBody
from stoker.server.api.sglang.generate import GenerateBody
from stoker.server.http.body import parse_body

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
FUNCTION = {"name": "f", "parameters": {"const": None}}


def parsed(schema, fields):
    return parse_body(json.dumps(MESSAGES | fields).encode(), schema)


@pytest.mark.parametrize(
    ("schema", "fields", "plain"),
    [
        (cohere.ChatBody, {"response_format": {"type": None, "schema": None}}, {}),
        (
            cohere.ChatBody,
            {"tools": [{"type": None, "function": FUNCTION}]},
            {"tools": [{"function": FUNCTION}]},
        ),
        (
            SystemOneBody,
            {"state": [None], "questions": {"a": {"type": "noul"}, "b": None}},
            {"state": [None], "questions": {"a": {"type": "noul"}}},
        ),
        (
            GenerateBody,
            {"sampling_params": {"other": None, "max_new_tokens": None}},
            {"sampling_params": {"max_new_tokens": None}},
        ),
    ],
)
def test_a_null_is_absent_beside_one_that_is_a_value(schema, fields, plain):
    assert parsed(schema, fields) == parsed(schema, plain)


def test_each_member_of_a_union_has_its_own_integers():
    def edited(kind):
        edit = {"type": kind, "keep": {"type": "thinking_turns", "value": 2.0}}
        return parsed(CountBody, {"context_management": {"edits": [edit]}})

    assert edited("clear_thinking_20251015").context_management.edits[0].keep.value == 2
    with pytest.raises(RequestError, match=r"edits\[0\]\.type is required"):
        edited(None)

"""The schemas of tools: what a strict one is held to, and what is left of a faulty one."""

import json
import random
import re
from functools import partial
from typing import Literal

import pydantic
import pytest

from stoker import RequestError
from tests.server.parrot import EOS
from tests.text.random_schemas import random_schema, walk
from tests.text.schemas import (
    INT64,
    NOTATIONS,
    TEXT,
    compiled,
    holding,
    is_valid,
    may_call,
    pattern,
    takes_value,
    tool_form,
)
from tests.text.stand_in import model_of, parse


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 110), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", NOTATIONS)
def test_every_call_of_a_strict_tool_is_valid(name, seeds):
    model, num_calls = model_of(name), 0
    thinking, markers = model.ids(model.family.thinking), list(model.formats.marks.by_token)
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_schema(rng, kind="object")
        form = tool_form(model, schema, strict=True)
        try:
            followers = [model.follow(form) for _ in range(3)]
        except RequestError as error:
            assert re.search(r"'f' is strict.* at #.* cannot be enforced", str(error)), seed
            continue
        for follower in followers:
            assert model.allows(follower, thinking)
            if (ids := walk(follower, rng, EOS, markers)) is not None:
                [(_, arguments)] = parse(form, [model.marked(thinking + ids)])[2]
                assert is_valid(schema, json.loads(arguments)) is not False, (seed, arguments)
                num_calls += 1
    assert num_calls > len(seeds) / 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_tagged_union_in_a_tool_has_its_tag(name):
    home = Home.model_json_schema()
    assert may_call(name, home, {"pet": {"kind": "cat", "lives": 3}})
    assert not may_call(name, home, {"pet": {"lives": 3}})
    assert not may_call(name, home, {"pet": {}})
    pet = home["properties"]["pet"] | {"$defs": home["$defs"]}
    assert may_call(name, pet, {"kind": "dog"})
    assert not may_call(name, pet, {"lives": 3})


@pytest.mark.parametrize(
    ("keyword", "odd"),
    [
        ("pattern", {"pattern": r"(a+)\1"}),
        ("pattern", {"pattern": "("}),
        ("minLength", {"minLength": "2"}),
        ("not", {"not": {"format": "date"}}),
        (r"\$ref", {"$ref": "https://schema.invalid/other"}),
    ],
    ids=str,
)
def test_a_keyword_that_is_left_is_refused_by_name_or_alone_left_out(keyword, odd, caplog):
    schema = holding(job=holding(id=TEXT | {"maxLength": 2} | odd))
    cause = f"{keyword} at #/properties/job/properties/id cannot be enforced"
    with pytest.raises(RequestError, match=cause):
        compiled(schema)
    lenient = compiled(schema | {"x-guidance": {"lenient": True}})
    for job, is_good in [({"id": "x"}, True), ({}, False), ({"id": "xyz"}, False)]:
        assert takes_value(lenient, {"job": job}) == is_good
        assert all(may_call(name, schema, {"job": job}) == is_good for name in NOTATIONS)
    assert re.search(cause, caplog.text)
    for name in NOTATIONS:
        with pytest.raises(RequestError, match=f"'f' is strict.*{cause}") as caught:
            may_call(name, schema, {}, strict=True)
        assert caught.value.param == "tools"


def test_a_tool_that_no_arguments_satisfy_can_be_called_unless_it_is_strict():
    schema = holding(a=TEXT, b={"type": "integer", "minimum": 3, "maximum": 1})
    assert may_call("hermes", schema, {"a": "x", "b": 3})
    assert not may_call("hermes", schema, {"a": "x"})
    assert not may_call("hermes", schema, {})
    with pytest.raises(RequestError, match="no arguments satisfy it"):
        may_call("hermes", schema, {}, strict=True)


@pytest.mark.parametrize(
    ("slip", "lost", "good", "bad"),
    [
        ({"type": "integer", "enum": ["1", "2"]}, "enum at {}", 2, 0.5),
        ({"type": "array", "items": TEXT, "enum": ["x"]}, "enum at {}", ["x"], [1]),
        ({"type": "boolean", "enum": ["True"]}, "enum at {}", True, 1),
        (TEXT | {"enum": [1, 2], "maxLength": 1}, "enum at {}", "1", "12"),
        (TEXT | {"enum": [], "minLength": 2, "maxLength": 1}, "maxLength at {}", "ab", "a"),
        (pattern("^abc$") | {"maxLength": 2}, "maxLength at {}", "abc", "ab"),
        ({"type": "array", "items": INT64 | {"const": ""}, "minItems": 1}, "{}/items", [1], []),
        (holding(a=False, b=INT64), "{}/properties/a", {"a": 1, "b": 1}, {"b": 1}),
        (
            holding(a=INT64) | {"required": ["a", "b"], "additionalProperties": False},
            "additionalProperties at {}",
            {"a": 1, "b": 1},
            {"a": 1},
        ),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_subschema_with_no_value_loses_the_keyword_that_clashes(slip, lost, good, bad, caplog):
    place = "#/properties/job/properties/days"
    needed = holding(job=holding(days=slip))
    optional = holding(job={"type": "object", "properties": {"days": slip}})
    for name in NOTATIONS:
        for schema in (needed, optional):
            assert may_call(name, schema, {"job": {"days": good}})
            assert not may_call(name, schema, {"job": {"days": bad}})
        assert not may_call(name, needed, {"job": {}})
        assert not may_call(name, needed, {})
    assert all(f"{lost.format(place)} cannot be" in each for each in caplog.messages)
    assert caplog.messages
    for refused in (partial(compiled, needed), partial(may_call, "hermes", needed, {}, True)):
        with pytest.raises(RequestError, match=place):
            refused()
    caplog.clear()
    assert not takes_value(compiled(optional), {"job": {"days": good}})
    assert not may_call("hermes", optional, {"job": {"days": good}}, strict=True)
    assert [place in each for each in caplog.messages] == [True, True]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_clash_is_found_behind_references_and_a_ban_is_none(name, caplog):
    code = {"anyOf": [TEXT | {"enum": [1]}, {"type": "null"}]}
    schema = holding(code={"$ref": "#/$defs/code"}) | {"$defs": {"code": code, "no": {"not": {}}}}
    schema["properties"] |= {"next": {"$ref": "#"}, "old": {"$ref": "#/$defs/no"}, "gone": False}
    assert may_call(name, schema, {"code": "1", "next": {"code": None}})
    for other in ({"next": {}}, {"old": 1}, {"gone": 1}):
        assert not may_call(name, schema, {"code": "1"} | other)
    assert set(re.findall(r"\S+ at #\S*", caplog.text)) == {"'enum at #/$defs/code/anyOf/0"}
    assert may_call(name, holding(next={"$ref": "#"}), {"next": {}})
    untyped = {"required": ["a"], "additionalProperties": False}
    assert [may_call(name, untyped, each) for each in ({"a": 1}, {})] == [True, False]


def test_a_bare_string_cannot_pass_for_another_type():
    numbers = {"anyOf": [TEXT, {"type": "integer", "minimum": 20}]}
    assert may_call("qwen_xml", holding(a=numbers), {"a": 21})
    assert may_call("qwen_xml", holding(a=numbers), {"a": "1.5"})
    assert not may_call("qwen_xml", holding(a=numbers), {"a": 12})
    lists = holding(a={"anyOf": [TEXT, {"type": "array", "items": TEXT}]})
    assert may_call("qwen_xml", lists, {"a": "[draft] title"})
    assert may_call("qwen_xml", lists, {"a": ["x"]}, strict=True)
    assert not may_call("qwen_xml", lists, {"a": [1]}, strict=True)

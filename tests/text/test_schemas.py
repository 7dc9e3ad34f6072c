"""What schemas allow and forbid, as response formats and as tools, checked by `jsonschema`."""

import json
import random
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest

from stoker import RequestError
from stoker.text.structured.schema.string_formats import FORMATS
from tests.text.random_schemas import orders, random_schema, random_value
from tests.text.schemas import (
    INT64,
    NOTATIONS,
    TEXT,
    compiled,
    holding,
    is_valid,
    may_call,
    outputs,
    pattern,
    takes,
    takes_value,
)

BIG = 1181234567890123457


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 900), marks=pytest.mark.slow)], ids=str
)
def test_a_grammar_allows_the_values_of_its_schema_and_no_others(seeds):
    num_outputs = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema, refusal = random_schema(rng), ""
        try:
            start = compiled(schema)
        except RequestError as error:
            refusal = str(error)
        values = [random_value(rng) for _ in range(20)]
        if "no value can satisfy" in refusal:
            assert not any(is_valid(schema, each) for each in values), seed
        elif refusal:
            assert re.search(r": (oneOf|not|if|uniqueItems|multipleOf) at #", refusal), seed
        else:
            for text in outputs(start, rng, 3):
                assert is_valid(schema, json.loads(text)) is not False, (seed, text)
                num_outputs += 1
            for value in values:
                is_taken = any(takes_value(start, each) for each in orders(value))
                assert is_valid(schema, value) in (is_taken, None), (seed, value)
    assert num_outputs > len(seeds)


# A schema, values that it allows, and values that it forbids.
CASES = [
    ({"enum": [BIG]}, [BIG], [1181234567890123520, BIG - 1]),
    ({"const": {"ids": [-BIG, 10**30]}}, [{"ids": [-BIG, 10**30]}], [{"ids": [-BIG, 10**30 + 1]}]),
    ({"enum": [1e-7, 0.1, 1.5e300]}, [1e-7, 0.1, 1.5e300], [0.10000000000000002, 1]),
    (INT64, [2**63 - 1, -(2**63), 0], [2**63, -(2**63) - 1, 0.5]),
    ({"type": "integer", "exclusiveMinimum": 2**256}, [2**256 + 1], [2**256]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.7976931348623157e308}, [1e-9], [0.0]),
    ({"type": "number", "minimum": 1}, [1e21, 1.0], [1e-7, 0.999]),
    ({"type": "number", "maximum": 1, "exclusiveMaximum": True}, [0.5], [1, 1.0]),
    (INT64 | {"multipleOf": 7}, [-14, 7 * 10**14], [15]),
    ({"type": "number", "multipleOf": 0.01, "maximum": 10}, [9.99, 3], [0.001, 10.01]),
    ({"type": "integer", "multipleOf": 86400, "minimum": 0, "maximum": 10**6}, [172800], [86401]),
    (TEXT | {"nullable": True}, [None, "a"], [1]),
    ({"enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
    ({"allOf": [holding(a=INT64)], "nullable": True}, [None, {"a": 1}], [{}]),
    ({"allOf": [TEXT, {"maxLength": 2.0}], "enum": None}, ["12"], ["123"]),
    ({"type": "object", "propertyNames": TEXT}, [{"a": 1}, {}], []),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 2}], [{"c": 1}]),
    ({"type": "object", "propertyNames": pattern("^[a-z]+$")}, [{"ab": 1}], [{"A": 1}]),
    (holding(a=INT64) | {"additionalProperties": TEXT}, [{"a": 1, "b": "c"}], [{"a": "c"}]),
    (
        {"type": "array", "items": {"enum": ["a", "b", 3]}, "uniqueItems": True, "minItems": 2},
        [["b", "a"], [3, "a", "b"]],
        [["a", "a"], ["a"]],
    ),
    (
        {"type": "array", "items": {"enum": list(range(99))}, "uniqueItems": True, "maxItems": 2},
        [[5, 98], []],
        [[98, 98], [1, 2, 3]],
    ),
    ({"type": "array", "uniqueItems": False, "items": [TEXT]}, [["a", "a"]], [[1]]),
    (TEXT | {"format": "path"}, ["/a b"], []),
    (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    (TEXT | {"format": "date", "pattern": r"^\d\d/\d\d$"}, ["12/31"], ["2024-01-01"]),
    (TEXT | {"not": {"enum": ["", "x"]}}, ["xx"], ["", "x"]),
    ({"oneOf": [TEXT | {"minLength": 2}, TEXT | {"maxLength": 3}]}, ["a", "abcd"], ["ab"]),
    (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 0}]}, [-1, 0.5], [1, 1.0, -0.5]),
    (pattern(r"^(?!0)\d{1,3}$"), ["10"], ["01", "1000"]),
    (pattern(r"^(?=.*[A-Z])(?=.*\d).{4,8}$"), ['a"1B'], ["abc1", "A1"]),
    (pattern(r"^((?!-)[a-z-]{1,9}(?<!-)\.)+com$"), ["a-b.c.com"], ["a-.com", "a.-b.com"]),
    (pattern(r"^((?!ab).)*$"), ["ba", "a"], ["cab"]),
    (pattern("(?x)^ a + [ ] \\# # a note )\n (?-x: b) $ "), ["aa # b"], ["a #b", " a # b"]),
    (pattern(r"\bcat\b"), ["a cat!"], ["cats"]),
    (pattern(r"^a|b$"), ["ax", "xb"], ["xa", "bx"]),
    (pattern(r"^[\w-.]+?\/[^]{2}\e{$"), ["a-./\n.e{"], ["a/e{"]),
    (pattern(r"^(?<x>\p{Lu})\ud83d\ude00\u{e9}\cI[\b]$"), ["Ä😀é\t\b"], ["ä😀é\t\b"]),
    (pattern(r"(?i)\A(?P<x>[[:alpha:]é]k)\z"), ["ÉK"], ["1k"]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=lambda x: str(x)[:40])
def test_a_schema_holds_in_a_response_and_in_calls(schema, good, bad, caplog):
    start, tool = compiled(schema), holding(job=schema)
    for value in [*good, *bad]:
        assert takes_value(start, value) == (value in good), value
        for name in NOTATIONS:
            if name != "qwen_xml" or value != 1 or "nullable" not in schema:  # the string "1"
                assert may_call(name, tool, {"job": value}) == (value in good), (name, value)
    assert not caplog.text


@pytest.mark.parametrize(
    "address",
    ["http://json-schema.org/schema#", "https://json-schema.org/draft-07/schema", "my own", 7],
)
def test_the_name_of_a_draft_forbids_nothing(address):
    parts = {"$defs": {"a": {"$anchor": "one", "const": 1}, "b": {"$id": "b.json", "const": 2}}}
    start = compiled({"$schema": address, "anyOf": [{"$ref": "#one"}, {"$ref": "b.json"}]} | parts)
    assert [takes_value(start, each) for each in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(
    "kind",
    [
        date,
        datetime,
        UUID,
        pydantic.UUID4,
        IPv6Address,
        pydantic.IPvAnyInterface,
        pydantic.Base64Bytes,
        re.Pattern,
        Path,
        frozenset[Literal["a", "b"]],
        dict[Annotated[str, pydantic.Field(max_length=2)], bool],
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::FutureWarning")  # of sets within sets, by `re`
def test_pydantic_reads_what_is_written_under_its_schema(kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = outputs(compiled(adapter.json_schema()), random.Random(0), 6)
    assert [adapter.validate_json(each) for each in texts]


@pytest.mark.parametrize(
    "value",
    [timedelta(days=400, seconds=3601), Decimal("-1.50"), IPv4Network("10.0.0.0/8")],
    ids=str,
)
def test_what_pydantic_writes_is_allowed_by_its_schema(value):
    adapter = pydantic.TypeAdapter(type(value))
    assert takes(compiled(adapter.json_schema()), adapter.dump_json(value).decode())


def test_every_format_compiles():
    assert outputs(
        compiled({"anyOf": [TEXT | {"format": x} for x in FORMATS]}), random.Random(0), 3
    )


def test_the_options_of_llguidance_are_followed_or_refused():
    options = {"x-guidance": {"key_separator": ": "}}
    start = compiled(json=holding(a=TEXT) | options, disable_any_whitespace=True)
    assert [takes(start, each) for each in ('{"a": ""}', '{"a":""}')] == [True, False]
    assert takes(compiled({"oneOf": [TEXT, TEXT], "x-guidance": {"coerce_one_of": True}}), '""')
    with pytest.raises(RequestError, match="json_allowed_escapes"):
        compiled({"x-guidance": {"json_allowed_escapes": "n"}})


def test_no_exponent_overflows_a_double():
    start = compiled({"type": "number"})
    assert [takes(start, each) for each in ("1e307", "-2.5E-07", "1e999")] == [True, True, False]


def test_a_plain_string_may_escape_any_character():
    start = compiled(TEXT | {"maxLength": 3})
    assert takes(start, r'"\u00e9\ud83d\ude00\/"')
    assert not takes(start, r'"\ud83d"')


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= start "!"\nstart ::= "a" | "(" start ")"', "(a)!", "a"),
        ('root ::= a-b a_b A-B 1x\na-b ::= "1"\na_b ::= "2"\nA-B ::= "3"\n1x ::= "4"', "1234", "1"),
        ('root ::= "start: \\u00e9\\[" [\\u0041-\\x43&&\\-]{2} . # start: "', "start: é[B&\n", ""),
    ],
)
def test_gbnf_may_have_any_names_and_escapes(source, good, bad):
    start = compiled(grammar=source)
    assert takes(start, good)
    assert not takes(start, bad)

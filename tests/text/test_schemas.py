"""What schemas allow and forbid, as response formats and as tools, checked by `jsonschema`."""

import json
import random
import re
import threading
from contextlib import ExitStack
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from ipaddress import IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest

from stoker import RequestError
from stoker.llm.cancellation import cancellable
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.structured import grammar
from stoker.text.structured.grammar_source import grammar_source
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.string_formats import FORMATS
from tests.server.parrot import EOS
from tests.text.random_schemas import orders, random_schema, random_value, walk
from tests.text.stand_in import allowed, model_of, parse

BIG = 1181234567890123457
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
TEXT = {"type": "string"}
NOTATIONS = ["hermes", "qwen_xml", "gemma", "lfm2"]


def compiled(schema=None, **structure):
    structure = structure or {"json": json.dumps(schema)}
    return model_of("hermes").compiler.compile(StructuredOutputsParams(**structure))


def takes(start, text):
    follower, ids = start.follow(()), list(text.encode())
    if not follower.accepts(ids):
        return False
    follower.advance(ids)
    return bool(allowed(follower, EOS))


def takes_value(start, value):
    return takes(start, json.dumps(value, ensure_ascii=False))


def outputs(start, rng, number):
    walks = (walk(start.follow(()), rng, EOS, []) for _ in range(number))
    return [bytes(ids).decode() for ids in walks if ids is not None]


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool_form(model, schema, strict=False):
    strict = frozenset(["f"] if strict else [])
    return model.form({"f": schema}, required=True, parallel=False, strict=strict)


def may_call(name, schema, arguments, strict=False):
    """Whether the grammar allows the call. If it does, the call is read as it was meant."""
    model = model_of(name)
    form = tool_form(model, schema, strict)
    ids = model.ids(model.family.thinking + model.formats.calls.syntax.write([("f", arguments)]))
    if not model.allows(model.follow(form), [*ids, EOS]):
        return False
    assert json.loads(parse(form, [model.marked(ids)])[2][0][1]) == arguments
    return True


def is_valid(schema, value):
    """`jsonschema` has Python's classes of characters and its `$`, which differ only on these."""
    is_disputed = re.search(r'\\u|\\n"', json.dumps(value)) and "pattern" in json.dumps(schema)
    return None if is_disputed else jsonschema.Draft202012Validator(schema).is_valid(value)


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


def pattern(source):
    return {"type": "string", "pattern": source}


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


def test_parts_that_all_refer_to_each_other_are_followed():
    def node(number):
        others = [{"$ref": f"#/$defs/{each}"} for each in range(40)]
        return holding(op={"const": number}, of={"anyOf": [*others, *[TEXT] * (number == 39)]})

    start = compiled({"$ref": "#/$defs/0", "$defs": {str(each): node(each) for each in range(40)}})
    assert takes_value(start, {"op": 0, "of": {"op": 39, "of": "x"}})


def test_many_optional_properties_make_a_grammar_that_can_be_followed():
    def schema(size):
        return {"properties": {f"p{each}": TEXT for each in range(size)}, "required": ["p0"]}

    def num_rules(size):
        return grammar_source(StructuredOutputsParams(json=schema(size)), (), Budget()).count("\n")

    assert num_rules(5000) < num_rules(50)  # llguidance takes quadratic time over many
    for size in (500, 5000):
        start = compiled(schema(size))
        assert takes_value(start, {"p0": "", "p9": "", f"p{size - 1}": "", "other": 1})
        assert not takes_value(start, {"p0": "", "p9": 1})
        assert not takes_value(start, {"p9": ""})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "multipleOf": 0.123456789}, "multipleOf at # .* too many digits"),
        ({"allOf": [pattern(f"a{each}") for each in range(30)]}, "pattern at # .* too complex"),
        (pattern(r"\p{L}" * 5000), "too many ways"),
        ({"dependentRequired": {f"{x}": [f"b{x}"] for x in range(30)}}, "too many alternatives"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_short_schema_cannot_take_much_time_or_memory(schema, cause):
    with pytest.raises(RequestError, match=cause):
        compiled(schema)


def test_grammars_that_nobody_waits_for_hold_up_no_other(monkeypatch):
    began, may_end = threading.Semaphore(0), threading.Event()
    make, errors = grammar.LLMatcher, []

    def slowly(vocabulary, source, **options):
        if "slow" in source:
            began.release()
            assert may_end.wait(60)
        return make(vocabulary, source, **options)

    def ask(number):
        with pytest.raises(RequestError, match="given up") as caught:
            compiled(choice=[f"slow {number}"])
        errors.append(caught.value)

    monkeypatch.setattr(grammar, "LLMatcher", slowly)
    with ExitStack() as clients:
        works = [clients.enter_context(cancellable(partial(ask, number))) for number in range(4)]
        threads = [threading.Thread(target=each) for each in works]
        for thread in threads:
            thread.start()
            assert began.acquire(timeout=60)
    for thread in threads:
        thread.join()
    assert takes(compiled(choice=["fast"]), "fast")
    assert len(errors) == 4
    may_end.set()
    assert takes(compiled(choice=["slow 0"]), "slow 0")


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


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "multipleOf": 0.123456789},
        {"enum": [0], "multipleOf": 99991, "minimum": 0},
        {"items": {"allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}},
        {"allOf": [holding(a={"multipleOf": x}) for x in (9973, 9967)]},
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_step_of_many_digits_never_reaches_llguidance(schema):
    def source(**structure):
        return grammar_source(StructuredOutputsParams(**structure), (), Budget())

    tag = {"structures": [{"begin": "<a>", "schema": schema, "end": ""}], "triggers": ["<a>"]}
    for text in (json.dumps(schema), json.dumps(schema).replace("Of", r"\u004ff")):
        with pytest.raises(ValueError, match=r"multipleOf in %json .* too many digits"):
            source(grammar=f'start: "%json {{" | a\na: %json\n{text}')
    if "enum" not in schema:
        with pytest.raises(ValueError, match="too many digits"):
            source(structural_tag=json.dumps(tag))


def test_usual_steps_are_followed_in_a_lark_grammar():
    schema = holding(a={"type": "integer", "multipleOf": 1024}, b={"multipleOf": 0.999})
    start = compiled(grammar=f"start: %json {json.dumps(schema)}")
    assert [takes_value(start, {"a": a, "b": 0}) for a in (2048, 2049)] == [True, False]

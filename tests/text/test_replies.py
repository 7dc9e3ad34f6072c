"""The parser and the grammar of each format, without an engine."""

import json
import random

import jsonschema
import pytest

from stoker.sampling_params import StructuredOutputsParams
from tests.server.parrot import EOS
from tests.text.families import CALLS, FAMILIES, TEXT, THOUGHT, TOOLS
from tests.text.stand_in import allowed, model_of, parse

ODD_TOOLS = {
    "edit": {
        "type": "object",
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {
            "description": {"type": "string", "pattern": "^[a-c]{2}/$"},
            "mode": {"anyOf": [{"enum": ["a", "b c"]}, {"type": "null"}]},
            "again": {"$ref": "#/properties/mode"},
            "short": {"type": "string", "minLength": 1, "maxLength": 3},
            "tree": {"$ref": "#/definitions/tree"},
            "a:b>c": {"enum": ["x", 2, True]},
            "never": False,
        },
        "required": ["description", "mode", "short", "a:b>c"],
        "additionalProperties": False,
        "definitions": {
            "tree": {
                "type": "object",
                "properties": {"n": {"const": 1}, "next": {"$ref": "#/definitions/tree"}},
                "required": ["n"],
                "additionalProperties": False,
            }
        },
    },
    "either": {
        "anyOf": [
            {"properties": {"a": {"type": "boolean"}}, "required": ["a"]},
            {"properties": {"b": {"type": "null"}}, "required": ["b"]},
        ]
    },
}


def tier(name, with_tokens):
    if name in ("dsml", "minimax_m3", "cohere", "muse"):  # others have their parts too
        return pytest.mark.slow if with_tokens else pytest.mark.full
    return [] if with_tokens or name == "hermes" else pytest.mark.slow


@pytest.fixture(
    params=[
        pytest.param((name, tokens), marks=tier(name, tokens))
        for name in FAMILIES
        for tokens in (True, False)
    ],
    ids=str,
)
def model(request):
    return model_of(*request.param)


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def test_a_reply_parses_alike_wherever_it_is_cut(model):
    family, form = model.family, model.form()
    text = model.marked(model.ids(family.reply))
    whole = reasoning, content, calls = parse(form, [text])
    assert (reasoning, content) == (THOUGHT if family.thinking else "", TEXT)
    assert loaded(calls) == CALLS[: family.num_calls]
    assert parse(form, text) == whole
    for cut in range(len(text)):
        assert parse(form, [text[:cut], text[cut:]]) == whole


def test_a_reply_that_a_limit_cuts_shows_no_markup(model):
    form, text = model.form(), model.marked(model.ids(model.family.reply))
    *_, all_calls = parse(form, [text])
    for cut in range(len(text)):
        reasoning, content, calls = parse(form, [text[:cut]], is_cut=True)
        assert THOUGHT.startswith(reasoning)
        assert TEXT.startswith(content.rstrip())
        for (name, arguments), (whole_name, whole) in zip(calls, all_calls, strict=False):
            assert name == whole_name and whole.startswith(arguments)


@pytest.mark.parametrize("name", [each for each in FAMILIES if each != "llama_bare"])
def test_a_stop_string_in_a_call_leaves_no_markup(name):
    model = model_of(name)
    said = model.family.reply.partition("weather")[0]
    assert parse(model.form(), [model.marked(model.ids(said))])[1:] == (TEXT, [])


def test_the_grammar_allows_what_models_write(model):
    family = model.family
    assert model.allows(model.follow(model.form()), [*model.ids(family.reply), EOS])
    forced = model.form(required=True)
    assert model.allows(model.follow(forced), [*model.ids(family.thinking + family.calls), EOS])
    assert not model.allows(model.follow(forced), [*model.ids(family.thinking), EOS])
    assert not model.allows(model.follow(forced), model.ids(family.thinking + family.text))


def test_a_call_that_has_begun_is_held_to_its_schema(model):
    for wrong in (model.family.reply.replace("3", "0"), model.family.reply.replace("city", "town")):
        assert not model.allows(model.follow(model.form()), model.ids(wrong))


def test_whatever_the_grammar_allows_is_a_valid_call(model):
    rng, tools, names = random.Random(1), ODD_TOOLS | {"get": TOOLS["get"]}, set()
    form = model.form(tools, required=True, parallel=False)
    for _ in range(12):
        follower, ids = model.follow(form), model.ids(model.family.thinking)
        assert model.allows(follower, ids)
        while not allowed(follower, EOS):
            ids.append(rng.choice([x for x in range(len(model.tokenizer)) if allowed(follower, x)]))
            follower.advance(ids[-1:])
        _, content, calls = parse(form, [model.marked(ids)])
        ((name, arguments),) = loaded(calls)
        jsonschema.validate(arguments, tools[name])
        assert not content
        names.add(name)
    assert len(names) > 1


@pytest.mark.parametrize("tools", [{}, TOOLS], ids=["alone", "with tools"])
@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.thinking])
def test_a_structure_starts_after_the_reasoning(name, tools):
    model, family = model_of(name), FAMILIES[name]
    form = model.form(tools, structured=True)
    for structure, text in [({"json_object": True}, '{"a": 1}'), ({"choice": ["y", "n"]}, "y")]:
        structure = StructuredOutputsParams(**structure)
        before = family.thinking + family.answer_header
        ids = model.ids(before + text)
        assert model.allows(model.follow(form, structure), [*ids, EOS])
        assert parse(form, [model.marked(ids)]) == (THOUGHT, text, [])
        assert not model.allows(model.follow(form, structure), model.ids(before + "Well"))
        calls = model.ids(family.thinking + family.calls)
        assert model.allows(model.follow(form, structure), calls) == bool(tools)


def test_a_bare_call_and_a_structure_may_begin_alike():
    model, named = model_of("llama_bare"), {"properties": {"name": {"maxLength": 3}}}
    structure = StructuredOutputsParams(json=named | {"additionalProperties": False})
    for text in (model.family.calls, '{\n "name": "Bob" }'):
        follower = model.follow(model.form(structured=True), structure)
        assert model.allows(follower, [*model.ids(text), EOS])


def test_drafts_stop_short_of_whatever_binds(model):
    for form in (model.form(), model.form(required=True)):
        family = model.family
        ids = model.ids(family.thinking + family.calls if form.is_bound else family.reply)
        follower, stepper, most = model.follow(form), model.follow(form), 0
        while ids:
            masks, is_free = follower.look_ahead(ids[:5]), follower.mask is None
            for token, mask in zip(ids, masks, strict=False):
                stepper.advance([token])
                assert stepper.mask == (None if is_free else mask)
            stepper.advance(ids[len(masks) : len(masks) + 1])
            follower.advance(ids[: len(masks) + 1])
            assert follower.mask == stepper.mask
            ids, most = ids[len(masks) + 1 :], max(most, len(masks))
        assert most == 5


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": r"^(a+)\1"},
        {"type": "colour"},
        {"type": "array", "items": {"$ref": "#/nowhere"}, "not": {"const": []}},
        {"type": "object", "not": {"propertyNames": {"pattern": "a"}}},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma"])
def test_a_schema_that_cannot_be_enforced_is_logged_and_the_rest_holds(name, odd, caplog):
    model, weather = model_of(name), TOOLS["get_weather"]
    tools = TOOLS | {"get_weather": weather | {"properties": weather["properties"] | {"odd": odd}}}
    assert model.allows(model.follow(model.form(tools)), model.ids(model.family.reply))
    assert "'get_weather' are held to only part" in caplog.text
    wrong = model.ids(model.family.reply.replace("3", "0"))
    assert not model.allows(model.follow(model.form(tools)), wrong)


def test_schemas_too_large_to_compile_still_serve(caplog):
    model, huge = model_of("hermes"), {"properties": {"x": {"const": "x" * 2**22}}}
    assert model.allows(
        model.follow(model.form(TOOLS | {"z": huge})), model.ids(model.family.reply)
    )
    assert "'z' are held to only part of its schema: 'none of it" in caplog.text
    wrong = model.ids(model.family.reply.replace("3", "0"))
    assert not model.allows(model.follow(model.form(TOOLS | {"z": huge})), wrong)


def test_markers_that_are_only_spelt_or_typed_are_text():
    model = model_of("hermes")
    form = model.form(question="What is <think>")
    spelt = '<think>a</think><tool_call>{"name": "get", "arguments": {}}'
    assert parse(form, [model.marked(spelt.encode())]) == ("", spelt, [])
    later = " a <think> b </think> \n"
    assert parse(form, [model.marked(model.ids(later))]) == ("", later, [])


def test_harmony_needs_no_header_and_takes_the_recipient_first():
    model = model_of("harmony")
    assert parse(model.form(), "Plain", is_cut=True) == ("", "Plain", [])
    ids = model.ids(" to=functions.get<|channel|>commentary json<|message|>{}")
    assert parse(model.form(), [model.marked(ids)]) == ("", "", [["get", "{}"]])
    assert model.allows(model.follow(model.form()), [*ids, EOS])


def test_json_that_names_no_tool_is_content():
    model, text = model_of("llama"), '{"name": "getty", "parameters": {"name": "g"}} {'
    assert parse(model.form(), text) == ("", text, [])
    assert model.allows(model.follow(model.form()), [*model.ids(text), EOS])


def test_a_call_ends_reasoning_that_is_left_open():
    model = model_of("hermes")
    ids = model.ids(f"<think>{THOUGHT}\n{model.family.calls}")
    reasoning, content, calls = parse(model.form(), [model.marked(ids)])
    assert (reasoning, content, loaded(calls)) == (THOUGHT, "", CALLS)
    assert model.allows(model.follow(model.form(required=True)), [*ids, EOS])


def test_a_forced_call_leaves_room_for_reasoning_on_a_new_line():
    model = model_of("glm")
    ids = model.ids(f"\n{model.family.thinking}{model.family.calls}")
    assert model.allows(model.follow(model.form(required=True)), [*ids, EOS])


def test_a_call_within_a_structure_is_content():
    model, text = model_of("llama_bare"), '{"a": {"name": "get", "parameters": {}}}'
    assert parse(model.form(structured=True), text) == ("", text, [])


def test_bare_values_take_their_type_from_the_schema():
    model = model_of("qwen_xml")
    types = {
        "a": "string",
        "b": ["string", "null"],
        "c": ["string", "array"],
        "d": ["string", "array"],
    }
    tools = {"f": {"properties": {key: {"type": each} for key, each in types.items()}}}
    values = {"a": "12", "b": "null", "c": "[1]", "d": "12"}
    text = "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in values.items())
    ids = model.ids(f"</think><function=f>\n{text}</function>")
    *_, calls = parse(model.form(tools), [model.marked(ids)])
    assert loaded(calls) == [("f", {"a": "12", "b": None, "c": [1], "d": "12"})]
    assert model.allows(model.follow(model.form(tools)), ids)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("'sed -n '1,9p' it's'", "sed -n '1,9p' it's"),
        ("'echo 'a''", "echo 'a'"),
        ('"one\n\ttwo"', "one\n\ttwo"),
        (r"'\d+\.\n\x41\', \\'", "\\d+\\.\nA', \\"),
        ("'s/a\\/b/'", "s/a\\/b/"),
        ("''", ""),
    ],
)
def test_an_lfm2_string_need_not_be_escaped(written, meant):
    model = model_of("lfm2")
    ids = model.ids(f"<|tool_call_start|>[get_weather(city={written},days=2)]<|tool_call_end|>")
    assert model.allows(model.follow(model.form()), [*ids, EOS])
    *_, calls = parse(model.form(), model.marked(ids))
    assert loaded(calls) == [("get_weather", {"city": meant, "days": 2})]


def test_what_a_format_writes_it_reads(model):
    written = model.formats.calls.syntax.write(CALLS[:1])
    *_, calls = parse(model.form(), [model.marked(model.ids(model.family.thinking + written))])
    assert loaded(calls) == CALLS[:1]

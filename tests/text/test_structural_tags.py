"""Structural tags: texts that each format takes and refuses, as xgrammar judges them too."""

import json

import pytest

from stoker import RequestError
from stoker.sampling_params import StructuredOutputsParams
from tests.server.parrot import EOS as MODEL_EOS
from tests.text.families import TOOLS
from tests.text.stand_in import model_of
from tests.text.test_grammar import Walker, allowed
from tests.text.vocabularies import BOS, EOS, byte_level


def form(kind, **keys):
    return {"type": kind, **keys}


def const(value):
    return form("const_string", value=value)


def schema(value, **keys):
    return form("json_schema", json_schema=value, **keys)


def series(*elements):
    return form("sequence", elements=elements)


def tag(begin, content, end):
    return form("tag", begin=begin, content=content, end=end)


ANY = form("any_text")
LIST = schema({"type": "array", "items": {"type": "integer"}})
PAIR = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}}
CALLS = [tag("<f=a>", LIST, "</f>"), tag("<f=b>", ANY, "</f>")]
BRACKETS = form("grammar", grammar='root ::= "(" root? ")"')


def calls(**keys):
    return form("triggered_tags", triggers=["<f="], tags=CALLS, **keys)


def separated(**keys):
    return form("tags_with_separator", tags=CALLS, separator=",", **keys)


A, B = "<f=a>[1]</f>", "<f=b>é</f>"
# A format, the texts that it takes, and some that it does not.
CASES = [
    (series(const("a/\n"), const(""), form("regex", pattern=r"^\d+/$")), ["a/\n12/"], ["a/\n٣/"]),
    (series(form("regex", pattern="[a-z]+"), const("ing")), ["singing"], ["ing", "sings"]),
    (series(schema({"type": "number"}), const("end")), ["1end", "1e2end"], ["end", "1e"]),
    (series(ANY, const("."), ANY), [".", "a.b.c"], ["ab"]),
    (form("any_text", excludes=["no"], max_chars=3), ["", "éon"], ["ano", "four"]),
    (series(form("any_text", excludes=["["]), LIST), ["so [1, 2]"], ["so", "[ [1]"]),
    (schema(PAIR), ['{"a": 1, "b": 2}'], ['{"b": 2, "a": 1}']),
    (schema(PAIR, any_order=True), ['{"b": 2, "a": 1}'], ['{"b": 1}']),
    (schema(PAIR, max_whitespace_cnt=2), ['{"a":  1}'], ['{"a":   1}']),
    (series(BRACKETS, const("+"), BRACKETS), ["(())+()"], ["(()+()"]),
    (series(form("grammar", grammar="root ::= [a-z]*"), const("z")), ["z", "azz"], ["za"]),
    (form("or", elements=[LIST, const("a"), const("ab")]), ["[]", "a", "ab"], ["", "a[]"]),
    (series(form("optional", content=const("a")), LIST), ["[]", "a[]"], ["aa[]"]),
    (form("star", content=form("or", elements=[LIST, const("a")])), ["", "a[]aa[]"], ["b"]),
    (form("plus", content=form("or", elements=[LIST, const("a")])), ["a", "[][]a"], [""]),
    (form("star", content=series(form("star", content=LIST), const("a"))), ["a[][]aa"], ["a[]"]),
    (form("repeat", content=LIST, min=1, max=2), ["[]", "[][1]"], ["", "[][][]"]),
    (form("repeat", content=LIST, min=2, max=-1), ["[][]", "[]" * 5], ["[]"]),
    (form("repeat", content=const("a"), min=2, max=10**9), ["aa", "a" * 9], ["a"]),
    (tag("<", ANY, [">", "/"]), ["<>", "<a</"], ["<a>>", "</>", "<a"]),
    (series(tag("<t>", ANY, "</t>"), calls()), ["<t><f=</t>", f"<t></t>x{A}"], [A]),
    (series(tag("<", form("any_text", max_chars=999), ">"), LIST), ["<[]>[]"], ["<>>[]"]),
    (calls(), ["", "<f", f"x<{A}y{B}{A}"], ["<f=", "<f=c>", "<f=a>x</f>", "<f=b>"]),
    (calls(at_least_one=True), [A, f"{B}x{A}y"], ["", f"x{A}"]),
    (calls(stop_after_first=True), ["x", f"x{B}"], [f"{A}x", A + B]),
    (calls(at_least_one=True, stop_after_first=True), [A], ["", f"x{A}", f"{A}x"]),
    (calls(excludes=["é"]), [B], ["é"]),
    (tag("(", calls(), ")"), [f"(x{A})", "(<f=b>)</f>)"], ["())"]),
    (separated(), ["", A, f"{A},{B},{A}"], [A + B, f"{A},", f"x{A}"]),
    (separated(at_least_one=True, stop_after_first=True), [B], ["", f"{A},{B}"]),
    (form("dispatch", rules=[["aa", LIST]]), ["a", "xaa[]aa[1]y"], ["aa", "aaa[]"]),
    (form("dispatch", rules=[["=", LIST]], loop=False), ["x", "x=[]"], ["=[]x"]),
]


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(byte_level(tmp_path_factory.mktemp("tokenizer")))


def follow(walker, whole):
    return walker.follow(structural_tag={"type": "structural_tag", "format": whole})


def takes(walker, whole, text):
    follower, ids = follow(walker, whole), walker.ids(text)
    if not follower.accepts(ids):
        return False
    follower.advance(ids)
    return EOS in allowed(follower.mask)


@pytest.mark.parametrize(("whole", "good", "bad"), CASES)
def test_a_format_takes_its_texts_and_no_others(walker, whole, good, bad):
    assert [text for text in good + bad if takes(walker, whole, text)] == good


@pytest.mark.parametrize(
    "whole",
    [
        form("triggered_tags", triggers=["<s"], tags=[tag("<s>", schema({"const": 1}), "<unk>")]),
        form("token_dispatch", rules=[[BOS, series(const("1"), form("token", token="<unk>"))]]),
        form(
            "token_triggered_tags",
            trigger_tokens=["<s>"],
            tags=[tag(form("token", token=BOS), const("1"), form("token", token=0))],
        ),
    ],
)
def test_a_special_token_is_never_spelt_out(walker, whole):
    follower = follow(walker, whole)
    assert not follower.accepts([x for letter in "<s>" for x in walker.ids(letter)])
    specials = [BOS, EOS], [], [0], [BOS, EOS]
    for token, expected in zip(walker.ids("x<s>1<unk>"), specials, strict=True):
        follower.advance([token])
        assert [each for each in allowed(follower.mask) if each <= EOS] == expected


@pytest.mark.parametrize("tools", [{}, TOOLS], ids=["alone", "with tools"])
def test_a_tag_binds_after_the_reasoning(tools):
    model = model_of("hermes")
    token = model.tokenizer.added_tokens[max(model.tokenizer.special_ids - {MODEL_EOS})]
    digit = schema({"type": "integer", "minimum": 0, "maximum": 9})
    structure = StructuredOutputsParams(structural_tag={"format": tag("=", digit, f"{token}.")})
    for text, is_taken in ((f"=3{token}.", True), ("=3.", False)):
        follower = model.follow(model.form(tools, structured=True), structure)
        ids = [*model.ids(model.family.thinking + text), MODEL_EOS]
        assert model.allows(follower, ids) == is_taken


@pytest.mark.parametrize("length", [2, 6], ids=["one trigger", "many"])
def test_many_tags_may_have_ends_of_their_own(walker, length):
    tags = [tag(f"<f{number}>", LIST, f"</f{number}>") for number in range(200)]
    whole = form("triggered_tags", triggers=[each["begin"][:length] for each in tags], tags=tags)
    assert takes(walker, whole, "<f7>[]</f7> and <f199>[1]</f199>")
    assert not takes(walker, whole, "<f7>[]</f8>")


def nested(depth, **keys):
    return form(content=nested(depth - 1, **keys), **keys) if depth else LIST


@pytest.mark.parametrize(
    ("whole", "cause"),
    [
        (form("exclude_token"), "'exclude_token' - at `\\$.format.type"),
        (series(form("any_text", exclude=["a"])), "unknown field `exclude` - at .*elements\\[0\\]"),
        (series(), "length >= 1"),
        (form("any_tokens", max_tokens=3), "max_tokens"),
        (form("token", token=50), "token 50 is not an added one"),
        (schema({}, style="qwen_xml"), "style 'qwen_xml'"),
        (schema({}, excludes=["a"]), "excludes of a json_schema"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (series(form("regex", pattern="(a"), ANY), "unclosed group"),
        (form("grammar", grammar='start: "a"', syntax="lark"), "'lark' - at .*syntax"),
        (form("grammar", grammar="root ::= other"), "no rule named 'other'"),
        (form("repeat", content=ANY, min=2, max=1), "min of 2, above its max"),
        (form("triggered_tags", triggers=["x"], tags=CALLS), "no trigger .* '<f=a>'"),
        (series(ANY, const("so:"), LIST), "other text could go on too"),
        (series(ANY, BRACKETS), "other text could go on too"),
        (nested(32, kind="optional"), "more than 32 deep"),
        (nested(9, kind="repeat", min=9, max=9), "simplify it"),
    ],
    ids=lambda x: json.dumps(x)[:30],
)
def test_what_cannot_be_held_is_refused_by_name(walker, whole, cause):
    with pytest.raises(RequestError, match=cause):
        follow(walker, whole)

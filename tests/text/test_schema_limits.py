"""Schemas that are large or costly: they are followed, or refused before they do harm."""

import json
import threading
from contextlib import ExitStack
from functools import partial

import pytest

from stoker import RequestError
from stoker.llm.cancellation import cancellable
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.structured import grammar
from stoker.text.structured.grammar_source import grammar_source
from stoker.text.structured.schema.limits import Budget
from stoker.text.tokenizer import Tokenizer
from tests.text.schemas import (
    TEXT,
    compiled,
    holding,
    pattern,
    takes,
    takes_value,
)

TOKENIZER = Tokenizer(None)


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
        return grammar_source(
            StructuredOutputsParams(json=schema(size)), TOKENIZER, Budget()
        ).count("\n")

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
        return grammar_source(StructuredOutputsParams(**structure), TOKENIZER, Budget())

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

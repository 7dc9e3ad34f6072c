"""Checks the schemas in a request's own Lark (`%json {...}`), which llguidance reads by itself."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.limits import Budget, Unenforceable
from stoker.text.structured.schema.normalise import Normaliser
from stoker.text.structured.schema.numerals import checked_digits
from stoker.text.structured.schema.shapes import Array, Number, Object, conjoined, exact

_OPENER = re.compile(r"%json\s*(?=\{)")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_CHARACTERS_IN_A_STEP = 1000


def check_inline_schemas(lark: str, budget: Budget) -> None:
    """Raises `ValueError` for a `multipleOf` over which llguidance would take gigabytes."""
    for opener in _OPENER.finditer(lark):
        try:
            schema, end = json.JSONDecoder().raw_decode(lark, opener.end())
        except json.JSONDecodeError:  # it is within a string, or llguidance will refuse it
            budget.spend(len(lark) // _CHARACTERS_IN_A_STEP)
            continue
        budget.spend((end - opener.end()) // _CHARACTERS_IN_A_STEP)
        numbers = list(_written_numbers(schema))
        for number in numbers:
            _check(number)
        if numbers:
            for number in _combined_numbers(schema, budget):
                _check(number)


def _check(number: Number) -> None:
    assert number.step is not None
    try:
        checked_digits(number.step, is_bounded=number != Number(step=number.step))
    except Unenforceable as error:
        raise ValueError(f"multipleOf in %json cannot be enforced: {error}") from None


def _written_numbers(value: Any) -> Iterator[Number]:
    """Each step, even one that the normal form drops, with a bound if it has any."""
    if isinstance(value, dict):
        step = value.get("multipleOf")
        if (
            isinstance(step, int | float)
            and not isinstance(step, bool)
            and 0 < abs(step) < math.inf
        ):
            low = (0, 0) if value.keys() & _BOUNDS else Number().low
            yield Number(low, step=exact(abs(step)))
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _written_numbers(each)


def _combined_numbers(schema: object, budget: Budget) -> Iterator[Number]:
    """Steps that meet, as under `allOf`, make their least common multiple."""
    normaliser = Normaliser(schema, budget, _leave, one_of_is_any_of=True)
    waiting, seen = [normaliser.root], set()
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        for shape in normaliser.shapes(node):
            budget.spend()
            match shape:
                case Number() if shape.step is not None:
                    yield shape
                case Array():
                    waiting += (*shape.first, shape.rest)
                case Object():
                    waiting += (normaliser.strings.value_of(shape, x) for x in shape.named)
                    others: Node = ()
                    for rule in shape.rules:
                        others = conjoined(others, rule.value)
                        waiting += (rule.value, others)


def _leave(why: str) -> None:
    """Other keywords are for llguidance to judge, but a part that goes unread may hide a step."""
    if why.endswith("too many alternatives"):
        raise ValueError(why)

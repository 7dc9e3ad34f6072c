"""Whole floats as integers. A client whose numbers are all doubles writes 20 as `20.0`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import inspect

# For each type of JSON value that may hold an integer at some place, what to do with one.
_Rules = dict[type, Callable[[Any], Any]]


def with_integers(value: Any, schema: type) -> Any:
    """`value` with whole floats made integers, only where the schema wants an integer."""
    return _apply(_rules_of(schema), value)


@cache
def _rules_of(schema: type) -> _Rules:
    return _rules(inspect.type_info(schema))


def _apply(rules: _Rules, value: Any) -> Any:
    rule = rules.get(type(value))
    return rule(value) if rule else value


def _rules(expected: inspect.Type) -> _Rules:
    match expected:
        case inspect.IntType() | inspect.LiteralType():
            return {float: lambda number: int(number) if number.is_integer() else number}
        case inspect.Metadata():
            return _rules(expected.type)
        case inspect.UnionType():
            return {kind: rule for each in expected.types for kind, rule in _rules(each).items()}
        case inspect.CollectionType() if items := _rules(expected.item_type):
            return {list: lambda given: [_apply(items, each) for each in given]}
        case inspect.DictType() if values := _rules(expected.value_type):
            return {dict: lambda given: {key: _apply(values, given[key]) for key in given}}
        case inspect.StructType():
            fields = {each.encode_name: _rules(each.type) for each in expected.fields}
            return {dict: lambda given: {k: _apply(fields.get(k, {}), given[k]) for k in given}}
    return {}

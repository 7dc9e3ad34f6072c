"""Decoded JSON to a schema's structs, with two liberties that clients take.

One whose numbers are all doubles writes 20 as `20.0`, and many write a null for what they leave
out. Both can be mended only where the schema is known, as a null within free JSON is a value.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
# For each type of JSON value that may need mending at some place, what to do with one.
_Rules = dict[type, Callable[[Any], Any]]
_MENDABLE = re.compile("got `(float|null|NoneType)`|unknown field")  # the third is for a tag


def converted(fields: dict[str, Any], schema: type[_Struct]) -> _Struct:
    """Raises msgspec's `ValidationError`. Only fields that fail as they are pay for a pass."""
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        if not _MENDABLE.search(str(error)):
            raise
    return msgspec.convert(_apply(_rules_of(schema), fields), schema, str_keys=True)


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
            rules = {kind: rule for each in expected.types for kind, rule in _rules(each).items()}
            structs = [each for each in expected.types if isinstance(each, inspect.StructType)]
            return rules | _tagged_rules(structs) if len(structs) > 1 else rules
        case inspect.CollectionType() if items := _rules(expected.item_type):
            return {list: lambda given: [_apply(items, each) for each in given]}
        case inspect.DictType() if values := _rules(expected.value_type):
            return {dict: partial(_mend_map, values, _takes_null(expected.value_type))}
        case inspect.StructType():
            fields = {each.encode_name: _rules(each.type) for each in expected.fields}
            nullable = {each.encode_name for each in expected.fields if _takes_null(each.type)}
            return {dict: partial(_mend_struct, fields, nullable)}
    return {}


def _tagged_rules(structs: Sequence[inspect.StructType]) -> _Rules:
    """An object goes by the struct that its tag names. With no such tag, it fails by any."""
    field, choices = str(structs[0].tag_field), [(each.tag, _rules(each)) for each in structs]

    def mend(given: dict[str, Any]) -> Any:
        named = (rules for tag, rules in choices if tag == given.get(field))
        return _apply(next(named, choices[0][1]), given)

    return {dict: mend}


def _mend_map(values: _Rules, takes_null: bool, given: dict[str, Any]) -> Any:
    return {key: _apply(values, x) for key, x in given.items() if x is not None or takes_null}


def _mend_struct(fields: dict[str, _Rules], nullable: set[str], given: dict[str, Any]) -> Any:
    present = (key for key in given if given[key] is not None or key in nullable)
    return {key: _apply(fields.get(key, {}), given[key]) for key in present}


def _takes_null(expected: inspect.Type) -> bool:
    if isinstance(expected, inspect.UnionType):
        return expected.includes_none
    return isinstance(expected, inspect.AnyType)

"""The keywords that bind one kind of value: the shape that each allows, and those it forbids."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from stoker.text.structured.schema.document import NEVER, Document, Node, Term
from stoker.text.structured.schema.limits import Unenforceable
from stoker.text.structured.schema.regular import complement
from stoker.text.structured.schema.shapes import (
    ANYTHING,
    INTEGER,
    NULL,
    Array,
    KeyRule,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Values,
    exact,
)
from stoker.text.structured.schema.strings import Strings, format_named

_TYPES: dict[str, Shape] = {
    "null": NULL,
    "boolean": Values.of([True, False]),
    "integer": INTEGER,
    "number": Number(),
    "string": String(),
    "array": Array(),
    "object": Object(),
}
_SIZES: dict[str, type[String | Array | Object]] = {
    "Length": String,
    "Items": Array,
    "Properties": Object,
}
_BY_KIND = {
    Number: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    String: "minLength maxLength pattern format",
    Array: "minItems maxItems items prefixItems uniqueItems contains",
    Object: """minProperties maxProperties properties patternProperties additionalProperties
        propertyNames required discriminator""",
}
KINDS = {keyword: kind for kind, listed in _BY_KIND.items() for keyword in listed.split()}
_UNREACHED = 2**30  # no output has so many characters, items or properties

Value = TypeVar("Value")


def expect(value: object, kind: type[Value], described: str) -> Value:
    if not isinstance(value, kind):
        raise Unenforceable(f"it must be {described}")
    return value


def names_in(value: object) -> dict[str, None]:
    described = "a list of names"
    return dict.fromkeys(expect(each, str, described) for each in expect(value, list, described))


def of_types(value: object) -> list[Shape]:
    return [_TYPES[each] for each in _type_names(value)]


def of_other_types(value: object) -> list[Shape]:
    names = _type_names(value)
    others = _TYPES | ({"number": Number(is_fractional=True)} if "integer" in names else {})
    return [each for name, each in others.items() if name not in (*names, "integer")]


def _type_names(value: object) -> list[str]:
    names = [str(each).lower() for each in (value if isinstance(value, list) else [value])]
    if unknown := [each for each in names if each not in _TYPES]:
        raise Unenforceable(f"{unknown[0]!r:.60} is no type")
    return [
        each for each in _TYPES if each in names and (each != "integer" or "number" not in names)
    ]


def of_values(values: list[Any], term: Term) -> list[Shape]:
    def node(value: object) -> Node:
        return (Term({"const": value}, term.path),)

    shapes: list[Shape] = [Values.of(scalars)] if (scalars := _scalars(values)) else []
    for each in values:
        if isinstance(each, list):
            shapes.append(Array(len(each), len(each), tuple(map(node, each))))
        elif isinstance(each, dict):
            named = {name: node(value) for name, value in each.items()}
            rule = KeyRule(NEVER, but_names=frozenset(each))
            shapes.append(Object(named=named, required=dict.fromkeys(each), rules=(rule,)))
    return shapes


def of_other_values(values: list[Any]) -> list[Shape]:
    if any(each for each in values if isinstance(each, list | dict)):
        raise Unenforceable("it asks for what is not a certain array or object")
    scalars = _scalars(values)
    numbers = sorted({x for x in scalars if isinstance(x, int | float) and not isinstance(x, bool)})
    lows = [Number().low, *((each, 1) for each in numbers)]
    highs = [*((each, -1) for each in numbers), Number().high]
    return [
        Values.of(x for x in (None, True, False) if not any(x is each for each in scalars)),
        *map(Number, lows, highs),
        String(excluded=frozenset(each for each in scalars if isinstance(each, str))),
        Array(least=int([] in values)),
        Object(least=int({} in values)),
    ]


def _scalars(values: list[Any]) -> list[Scalar]:
    """JSON has no infinity and no NaN."""
    scalars = (each for each in values if not isinstance(each, list | dict))
    return [each for each in scalars if not isinstance(each, float) or math.isfinite(each)]


class Keywords:
    """Turns the keywords of `KINDS` into shapes. Its methods raise `Unenforceable`."""

    def __init__(self, document: Document, strings: Strings) -> None:
        self._document = document
        self._strings = strings

    def allowed(self, keyword: str, term: Term) -> Shape | None:
        """What is left of the keyword's kind of value, or None if that is all of it."""
        schema, value = term.schema, term.schema[keyword]
        if kind := _SIZES.get(keyword[3:]):
            size = _size(value)
            if keyword.startswith("max"):
                return kind(most=size) if size < _UNREACHED else None
            if size >= _UNREACHED:
                raise Unenforceable("it is too large")
            return kind(least=size)
        if KINDS[keyword] is Number:
            return _number(keyword, schema)
        match keyword:
            case "pattern":
                return String(patterns=(self._strings.pattern(expect(value, str, "a string")),))
            case "format":
                return self._format(term)
            case "items" if isinstance(value, list):
                rest = self._node(term, "additionalItems") if "additionalItems" in schema else ()
                return Array(first=self._nodes(term, keyword), rest=rest, num_declared=len(value))
            case "items":
                first = schema.get("prefixItems")
                skipped = len(first) if isinstance(first, list) else 0
                return Array(first=((),) * skipped, rest=self._node(term, keyword))
            case "prefixItems":
                return Array(first=self._nodes(term, keyword), num_declared=len(value))
            case "uniqueItems":
                return Array(is_unique=True) if value else None
            case "contains" if schema.get("minContains") == 0 and "maxContains" not in schema:
                return None
            case "contains":
                raise Unenforceable("it is not supported")
        return self._object(keyword, term)

    def forbidden(self, keyword: str, term: Term, by: str) -> Iterator[Shape]:
        """What a keyword forbids, for the keyword `by`, which asks for just that."""

        def negated(node: Node) -> Node:
            return tuple(self._document.negation(each, by) for each in node)

        match shape := self.allowed(keyword, term):
            case _ if shape is None or keyword == "discriminator" or _is_idle(shape):
                return
            case Number(step=None):
                (low, above), (high, below) = shape.low, shape.high
                yield (
                    Number(high=(low, above - 1)) if low > -math.inf else Number((high, below + 1))
                )
            case String() | Array() | Object() if keyword[3:] in _SIZES:
                kind = type(shape)
                yield kind(most=shape.least - 1) if shape.least else kind(int(shape.most) + 1)
            case String(patterns=(pattern,)):
                yield String(patterns=(complement(pattern),))
            case Array(is_unique=False) if _is_free(shape.rest):
                for index, node in enumerate(shape.first):
                    yield Array(least=index + 1, first=(*[()] * index, negated(node)))
            case Object(rules=(), keys=()):
                for name in shape.required:
                    yield Object(implied={name: NEVER})
                for name, node in shape.named.items():
                    yield Object(implied={name: negated(node)}, required={name: None})
            case _:
                raise Unenforceable(f"it asks for what breaks {keyword}")

    def _object(self, keyword: str, term: Term) -> Object | None:
        schema, value = term.schema, term.schema[keyword]
        match keyword:
            case "properties":
                named = self._by_name(term, keyword)
                # Draft 3 marks a property itself as required, and many authors still do.
                marked = (k for k, v in value.items() if isinstance(v, dict) and _is_marked(v))
                return Object(named=named, required=dict.fromkeys(marked), lists_keys=True)
            case "patternProperties":
                by_pattern = self._by_name(term, keyword).items()
                rules = (KeyRule(node, self._strings.pattern(each)) for each, node in by_pattern)
                return Object(rules=tuple(rules), lists_keys=True)
            case "additionalProperties":
                names, patterns = (
                    expect(schema.get(each) or {}, dict, f"beside a map of {each}")
                    for each in ("properties", "patternProperties")
                )
                excepted = frozenset(names), tuple(map(self._strings.pattern, patterns))
                return Object(rules=(KeyRule(self._node(term, keyword), None, *excepted),))
            case "propertyNames":
                return Object(keys=self._node(term, keyword))
            case "required" if not isinstance(value, bool):
                return Object(required=names_in(value))
            case "discriminator" if isinstance(value, dict) and schema.keys() & {"oneOf", "anyOf"}:
                # pydantic needs the tag to parse a union, yet does not require one with a default.
                tag = value.get("propertyName")
                return Object(required={tag: None}) if isinstance(tag, str) else None
        return None

    def _format(self, term: Term) -> String | None:
        """A format that contradicts the pattern beside it was meant loosely."""
        if (found := format_named(str(term.schema["format"]))) is None:
            return None
        shape = String(formats=(found,))
        try:
            pattern = self._strings.pattern(expect(term.schema.get("pattern"), str, "a string"))
            return shape if self._strings.exist(replace(shape, patterns=(pattern,))) else None
        except Unenforceable:  # which is for `pattern` to report
            return shape

    def _node(self, term: Term, keyword: str) -> Node:
        return (self._document.child(term, term.schema[keyword], keyword),)

    def _nodes(self, term: Term, keyword: str) -> tuple[Node, ...]:
        listed = enumerate(expect(term.schema[keyword], list, "a list of schemas"))
        return tuple((self._document.child(term, each, keyword, index),) for index, each in listed)

    def _by_name(self, term: Term, keyword: str) -> dict[str, Node]:
        named = expect(term.schema[keyword], dict, "a map of schemas").items()
        return {name: (self._document.child(term, each, keyword, name),) for name, each in named}


def _number(keyword: str, schema: dict[str, Any]) -> Number | None:
    value, is_exclusive = schema[keyword], keyword.startswith("exclusive")
    if is_exclusive and isinstance(value, bool):
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise Unenforceable("it must be a number")
    if keyword == "multipleOf":
        if not 0 < abs(value) < math.inf:
            raise Unenforceable("it must be above 0")
        return Number(step=exact(abs(value)))
    is_exclusive |= schema.get(f"exclusive{keyword.title()}") is True  # in draft 4
    if keyword.endswith("inimum"):
        return Number(low=(value, int(is_exclusive))) if value > -math.inf else None
    return Number(high=(value, -is_exclusive)) if value < math.inf else None


def _size(value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise Unenforceable("it must be a whole number")
    return value


def _is_marked(schema: dict[str, Any]) -> bool:
    return schema.get("required") is True


def _is_free(node: Node) -> bool:
    return all(each.schema is True or each.schema == {} for each in node)


def _is_idle(shape: Shape) -> bool:
    if isinstance(shape, Object) and shape.rules:
        return all(_is_free(each.value) for each in shape.rules)
    return shape in ANYTHING

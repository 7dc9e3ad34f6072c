"""The pass from a JSON schema to its normal form.

What forbids nothing is dropped. `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and the dependent
keywords become unions and intersections of shapes. Each keyword that is left goes to `leave`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from stoker.text.structured.schema.document import NEVER, Document, Node, Term
from stoker.text.structured.schema.keywords import (
    KINDS,
    Keywords,
    expect,
    names_in,
    of_other_types,
    of_other_values,
    of_types,
    of_values,
)
from stoker.text.structured.schema.limits import Budget, Unenforceable
from stoker.text.structured.schema.overlaps import Overlaps
from stoker.text.structured.schema.shapes import (
    ANYTHING,
    NULL,
    Array,
    KeyRule,
    Number,
    Object,
    Shape,
    String,
    Values,
    by_name,
    conjoined,
    intersection,
    weight,
)
from stoker.text.structured.schema.strings import Strings

# Is told, in a clause, of each keyword that cannot be enforced. It may raise `ValueError`.
Leave = Callable[[str], None]

_DEPENDENT = ("dependencies", "dependentRequired", "dependentSchemas")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_COMBINING = ("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if")
_KNOWN = {"type", "enum", "const", *KINDS, *_COMBINING, *_DEPENDENT, *_UNEVALUATED}
# The first narrow the work of the others, whose own order is that of the properties.
_TURNS = {"type": -2, "required": -1, "discriminator": -1} | dict.fromkeys(_UNEVALUATED, 1)
_MAX_NEW_SHAPES = 128  # where keywords multiply them, as each is a rule for the parser to follow


class _Undecided(Exception):
    """A look into a union's parts has led back to that union."""


class Normaliser:
    """Turns a JSON schema into unions of shapes, each node when it is first asked for."""

    def __init__(
        self,
        schema: object,
        budget: Budget,
        leave: Leave,
        *,
        one_of_is_any_of: bool = False,
        strings: Strings | None = None,
    ) -> None:
        self.budget = budget
        self.strings = strings or Strings(budget)
        self._leave = leave
        self._one_of_is_any_of = one_of_is_any_of
        self.document = Document(schema, budget)
        self._keywords = Keywords(self.document, self.strings)
        self._overlaps = Overlaps(budget, self.strings, self._peek)
        self._terms: dict[Term, list[Shape]] = {}
        self._nodes: dict[Node, list[Shape]] = {}
        self._num_looks = 0  # by `_peek`, that are under way
        self._open: dict[Term, int] = {}  # those that are being read, and `_num_looks` then
        self.root: Node = (self.document.root,)

    def for_schema(self, schema: object, *, is_quiet: bool = False) -> Normaliser:
        """A fresh one that shares what is known of patterns. A quiet one reports nothing."""
        leave: Leave = (lambda why: None) if is_quiet else self._leave
        return Normaliser(
            schema,
            self.budget,
            leave,
            one_of_is_any_of=self._one_of_is_any_of,
            strings=self.strings,
        )

    def shapes(self, node: Node) -> list[Shape]:
        """Some of them may hold no value, by what lies within them."""
        if node not in self._nodes:
            shapes = ANYTHING
            for term in node:
                try:
                    shapes = self._both(shapes, self._read(term))
                except Unenforceable as error:
                    self.leave(term.negated_by or "the schema", term.path, error)
            self._nodes[node] = shapes
        return self._nodes[node]

    def leave(self, keyword: str, path: str, why: object) -> None:
        self._leave(f"{keyword} at {path} cannot be enforced: {why}")

    def _read(self, term: Term) -> list[Shape]:
        if term in self._terms:
            return self._terms[term]
        if term in self._open:
            if self._open[term] < self._num_looks:
                raise _Undecided
            raise Unenforceable("it leads back to itself")
        if isinstance(term.schema, bool):
            return ANYTHING if term.schema != bool(term.negated_by) else []
        expect(term.schema, dict, "a JSON object")
        self.budget.spend(5 + len(term.schema))
        self._open[term] = self._num_looks
        try:
            self._terms[term] = self._failing(term) if term.negated_by else self._passing(term)
        finally:
            del self._open[term]
        return self._terms[term]

    def _passing(self, term: Term) -> list[Shape]:
        shapes = ANYTHING
        for keyword in keywords_of(term):
            try:
                shapes = self._narrowed(shapes, keyword, term)
            except Unenforceable as error:
                self.leave(keyword, term.path, error)
        return self._any([shapes, [NULL]]) if term.schema.get("nullable") is True else shapes

    def _narrowed(self, shapes: list[Shape], keyword: str, term: Term) -> list[Shape]:
        value = term.schema[keyword]
        if kind := KINDS.get(keyword):
            if not any(_may_hold(each, kind) for each in shapes):
                return shapes
            if (allowed := self._keywords.allowed(keyword, term)) is None:
                return shapes
            return self._both(shapes, _only_where(allowed))
        match keyword:
            case "type":
                return self._any([of_types(value)])
            case "const" | "enum":
                return self._both(shapes, of_values(_listed(term, keyword), term))
            case "$ref" | "allOf":
                for each in self._parts(term, keyword):
                    shapes = self._both(shapes, self._read(each))
                return shapes
            case "anyOf":
                return self._both(shapes, self._any(map(self._read, self._parts(term, keyword))))
            case "oneOf":
                return self._one_of(shapes, term)
            case "not":
                return self._both(shapes, self._opposite(self._child(term, keyword), keyword))
            case "if":
                return self._both(shapes, self._conditional(term, self._read))
            case _ if keyword in _UNEVALUATED:
                return [_with_rest(x, keyword, (self._child(term, keyword),)) for x in shapes]
            case _ if keyword in _DEPENDENT:
                for name, needed in self._dependencies(term, keyword):
                    absent = _only_where(Object(implied={name: NEVER}))
                    present = self._both([Object(required={name: None})], self._read(needed))
                    shapes = self._both(shapes, absent + present)
                return shapes
        raise Unenforceable("it is not supported")

    def _failing(self, term: Term) -> list[Shape]:
        """A value fails a schema by failing any one of its keywords."""
        shapes = self._any(self._breaking(each, term) for each in keywords_of(term))
        shapes = [_undeclared(each) for each in shapes]
        if term.schema.get("nullable") is True:
            return self._both(shapes, of_other_types("null"))
        return shapes

    def _breaking(self, keyword: str, term: Term) -> list[Shape]:
        value, by = term.schema[keyword], term.negated_by
        if keyword in KINDS:
            return list(self._keywords.forbidden(keyword, term, by))
        match keyword:
            case "type":
                return of_other_types(value)
            case "const" | "enum":
                return of_other_values(_listed(term, keyword))
            case "$ref" | "allOf":
                return self._any(self._opposite(x, by) for x in self._parts(term, keyword))
            case "anyOf":
                shapes = ANYTHING
                for each in self._parts(term, keyword):
                    shapes = self._both(shapes, self._opposite(each, by))
                return shapes
            case "not":
                return self._read(self._child(term, keyword))
            case "if":
                return self._conditional(term, lambda each: self._opposite(each, by))
            case _ if keyword in _DEPENDENT:
                return self._any(
                    self._both([Object(required={name: None})], self._opposite(needed, by))
                    for name, needed in self._dependencies(term, keyword)
                )
        raise Unenforceable(f"it asks for what breaks {keyword}")

    def _conditional(self, term: Term, read: Callable[[Term], list[Shape]]) -> list[Shape]:
        condition = self._child(term, "if")
        then, otherwise = (read(self._child(term, each)) for each in ("then", "else"))
        met, unmet = self._read(condition), self._opposite(condition, "if")
        return self._any([self._both(met, then), self._both(unmet, otherwise)])

    def _dependencies(self, term: Term, keyword: str) -> Iterator[tuple[str, Term]]:
        for name, needed in expect(term.schema[keyword], dict, "a map").items():
            if isinstance(needed, list):
                needed = {"required": list(names_in(needed))}
            yield name, self.document.child(term, needed, keyword, name)

    def _one_of(self, shapes: list[Shape], term: Term) -> list[Shape]:
        """Each part, without the others that it may overlap."""
        parts = self._parts(term, "oneOf")
        options = [self._both(shapes, self._read(each)) for each in parts]
        if self._one_of_is_any_of:
            return self._any(options)
        kept = list(options)
        try:
            for index, rival in self._overlaps.rivals(options):
                kept[index] = self._any(
                    [shape]
                    if all(self._overlaps.are_apart(shape, each) for each in options[rival])
                    else self._both([shape], self._opposite(parts[rival], "oneOf"))
                    for shape in kept[index]
                )
                if len(kept[index]) > len(options[index]) + _MAX_NEW_SHAPES:
                    raise Unenforceable
        except Unenforceable:
            self.leave("oneOf", term.path, "its parts may overlap; use anyOf")
            kept = options
        return self._any(kept)

    def _peek(self, node: Node) -> list[Shape]:
        """Its shapes, or more if they depend on a schema that is still being read."""
        self.budget.spend()
        self._num_looks += 1
        try:
            return self.shapes(node)
        except _Undecided:
            return ANYTHING
        finally:
            self._num_looks -= 1

    def _opposite(self, term: Term, keyword: str) -> list[Shape]:
        return self._read(self.document.negation(term, keyword))

    def _child(self, term: Term, keyword: str) -> Term:
        return self.document.child(term, term.schema.get(keyword, True), keyword)

    def _parts(self, term: Term, keyword: str) -> list[Term]:
        value = term.schema[keyword]
        if keyword == "$ref":
            return [self.document.target(term, expect(value, str, "a string"))]
        listed = enumerate(expect(value, list, "a list of schemas"))
        return [self.document.child(term, each, keyword, index) for index, each in listed]

    def _both(self, some: list[Shape], others: list[Shape]) -> list[Shape]:
        if some is ANYTHING:
            return self._any([others])
        self.budget.spend(
            len(others) * sum(map(weight, some)) // 4 + len(some) * sum(map(weight, others)) // 4
        )
        pairs = (intersection(a, b, self.strings.matches) for a in some for b in others)
        shapes = self._any([[each for each in pairs if each is not None]])
        if len(shapes) > max(len(some) + len(others), _MAX_NEW_SHAPES):
            raise Unenforceable("it makes too many alternatives")
        return shapes

    def _any(self, unions: Iterable[list[Shape]]) -> list[Shape]:
        """Each shape once, with all listed values in the first."""
        shapes = list({id(each): each for union in unions for each in union}.values())
        listed = [each for each in shapes if isinstance(each, Values)]
        self.budget.spend(len(shapes) + (sum(map(weight, listed)) if len(listed) > 1 else 0))
        if len(listed) > 1:
            listed = [Values.of(value for each in listed for value in each.all)]
        return [*(x for x in listed if x.by_key), *(x for x in shapes if not isinstance(x, Values))]


def keywords_of(term: Term) -> list[str]:
    """Those that may forbid something. SDKs write null for one that is not set."""
    given = (k for k, v in term.schema.items() if k in _KNOWN and (v is not None or k == "const"))
    return sorted(given, key=lambda each: _TURNS.get(each, 0))


def _listed(term: Term, keyword: str) -> list[Any]:
    value = term.schema[keyword]
    return [value] if keyword == "const" else expect(value, list, "a list")


def _only_where(shape: Shape) -> list[Shape]:
    """Any value, but that one of the shape's kind must have that shape."""
    return [shape if type(each) is type(shape) else each for each in ANYTHING]


def _may_hold(shape: Shape, kind: type) -> bool:
    if isinstance(shape, Values):
        kinds = {String: (str,), Number: (int, float)}.get(kind, ())
        return any(type(each) in kinds for each in shape.all)
    return isinstance(shape, kind)


def _undeclared(shape: Shape) -> Shape:
    """A schema that a value fails has not evaluated any part of it."""
    match shape:
        case Object(rules=[_, *_]) | Array(rest=[_, *_]):
            raise Unenforceable("it negates twice")
        case Object() if shape.named:
            return replace(shape, named={}, implied=by_name(shape.named, shape.implied))
        case Array() if shape.num_declared:
            return replace(shape, num_declared=0)
    return shape


def _with_rest(shape: Shape, keyword: str, node: Node) -> Shape:
    """With `node` for the properties or items of which no keyword has spoken."""
    if keyword == "unevaluatedItems":
        if not isinstance(shape, Array) or shape.rest:
            return shape
        later = (conjoined(each, node) for each in shape.first[shape.num_declared :])
        return replace(shape, first=(*shape.first[: shape.num_declared], *later), rest=node)
    if not isinstance(shape, Object) or any(each.pattern is None for each in shape.rules):
        return shape
    patterns = tuple(each.pattern for each in shape.rules if each.pattern)
    rule = KeyRule(node, None, frozenset(shape.named), patterns)
    return replace(shape, rules=(*shape.rules, rule))

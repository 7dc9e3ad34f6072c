"""The normal form of a schema: a union of shapes, each of which holds one kind of value.

Shapes are closed under intersection. What lies within an array or an object is a `Node`, which is
read only when it is needed, so a schema may refer to itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.regular import Regular

Scalar = None | bool | int | float | str


@dataclass(frozen=True, slots=True)
class Values:
    """Some scalars. Null and the booleans have no other shape."""

    by_key: Mapping[tuple[bool, Scalar], Scalar]  # in JSON 1 is 1.0, but not true

    @classmethod
    def of(cls, values: Iterable[Scalar]) -> Values:
        return cls({(isinstance(each, bool), each): each for each in values})

    @property
    def all(self) -> list[Scalar]:
        return list(self.by_key.values())


@dataclass(frozen=True, slots=True)
class Number:
    # A bound and a nudge, which is 1 or -1 where it is exclusive, so that bounds compare.
    low: tuple[float, int] = (-math.inf, 0)
    high: tuple[float, int] = (math.inf, 0)
    step: Fraction | None = None  # of which it is a multiple: an integer has a whole one
    is_fractional: bool = False  # whether it is no integer

    def multiples(self) -> tuple[float, float]:
        """The least and the greatest number of steps within the bounds."""
        assert self.step is not None
        return _first(*self.low, self.step), -_first(-self.high[0], -self.high[1], self.step)

    def admits(self, value: float) -> bool:
        is_multiple = self.step is None or not exact(value) % self.step
        is_within = self.low <= (value, 0) <= self.high
        return is_within and is_multiple and not (self.is_fractional and value == int(value))


@dataclass(frozen=True, slots=True)
class String:
    least: int = 0
    most: float = math.inf
    patterns: tuple[Regular, ...] = ()  # each matches all of it
    formats: tuple[Regular, ...] = ()  # the same, but a listed value need not match these
    excluded: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Array:
    least: int = 0
    most: float = math.inf
    first: tuple[Node, ...] = ()
    rest: Node = ()
    is_unique: bool = False
    num_declared: int = 0  # of `first`, by `prefixItems`

    def item(self, index: int) -> Node:
        return self.first[index] if index < len(self.first) else self.rest


@dataclass(frozen=True, slots=True)
class KeyRule:
    """Holds the value of every key that has the pattern, but for the exceptions."""

    value: Node
    pattern: Regular | None = None
    but_names: frozenset[str] = frozenset()
    but_patterns: tuple[Regular, ...] = ()


@dataclass(frozen=True, slots=True)
class Object:
    least: int = 0
    most: float = math.inf
    named: Mapping[str, Node] = field(default_factory=dict)  # by `properties`, in their order
    implied: Mapping[str, Node] = field(default_factory=dict)  # by other keywords, not offered
    required: Mapping[str, None] = field(default_factory=dict)
    rules: tuple[KeyRule, ...] = ()
    keys: Node = ()
    lists_keys: bool = False  # whether it has `properties` or `patternProperties`, even if empty


Shape = Values | Number | String | Array | Object
Matcher = Callable[[String, str], bool]

NULL = Values.of([None])
INTEGER = Number(step=Fraction(1))
ANYTHING: list[Shape] = [Values.of([None, True, False]), Number(), String(), Array(), Object()]


def exact(number: float) -> Fraction:
    """A float as the decimal that its author wrote."""
    return Fraction(number if isinstance(number, int) else repr(number))


def conjoined(first: Node, second: Node) -> Node:
    return tuple(dict.fromkeys(first + second))


def admits(shape: Shape, value: Scalar, matches: Matcher) -> bool:
    if isinstance(shape, Values):
        return (isinstance(value, bool), value) in shape.by_key
    if isinstance(value, str):
        return isinstance(shape, String) and matches(shape, value)
    is_number = value is not None and not isinstance(value, bool)
    return is_number and isinstance(shape, Number) and shape.admits(value or 0)


def weight(shape: Shape) -> int:
    """How long it takes to intersect, in steps."""
    match shape:
        case Values():
            return 1 + len(shape.by_key)
        case Object():
            return (
                4 + len(shape.named) + len(shape.implied) + len(shape.required) + len(shape.rules)
            )
        case Array():
            return 2 + len(shape.first) + len(shape.rest)
        case String():
            return 1 + len(shape.patterns) + len(shape.excluded) // 10
    return 2


def intersection(a: Shape, b: Shape, matches: Matcher) -> Shape | None:
    """None if it is plainly empty."""
    match a, b:
        case (Values() as some, other) | (other, Values() as some):
            kept = [each for each in some.all if admits(other, each, matches)]
            return Values.of(kept) if kept else None
        case Number(), Number():
            return _numbers(a, b)
        case String() | Array() | Object(), String() | Array() | Object():
            least, most = max(a.least, b.least), min(a.most, b.most)
            return _sized(a, b, least, most) if least <= most else None
    return None


def _numbers(a: Number, b: Number) -> Number | None:
    step, is_fractional = _common_step(a.step, b.step), a.is_fractional or b.is_fractional
    number = Number(max(a.low, b.low), min(a.high, b.high), step, is_fractional)
    if step is None:
        return number if number.low <= number.high else None
    least, most = number.multiples()
    is_empty = (
        least > most or math.inf in (least, -most) or (is_fractional and step.denominator == 1)
    )
    return None if is_empty else number


def _sized(a: Shape, b: Shape, least: int, most: float) -> Shape | None:
    match a, b:
        case String(), String():
            patterns = tuple(dict.fromkeys(a.patterns + b.patterns))
            formats = tuple(dict.fromkeys(a.formats + b.formats))
            return String(least, most, patterns, formats, a.excluded | b.excluded)
        case Array(), Array():
            indices = range(max(len(a.first), len(b.first)))
            first = tuple(conjoined(a.item(index), b.item(index)) for index in indices)
            rest, num_declared = conjoined(a.rest, b.rest), max(a.num_declared, b.num_declared)
            return Array(least, most, first, rest, a.is_unique or b.is_unique, num_declared)
        case Object(), Object():
            return Object(
                least,
                most,
                by_name(a.named, b.named),
                by_name(a.implied, b.implied),
                {**a.required, **b.required},
                a.rules + b.rules,
                conjoined(a.keys, b.keys),
                a.lists_keys or b.lists_keys,
            )
    return None


def by_name(a: Mapping[str, Node], b: Mapping[str, Node]) -> Mapping[str, Node]:
    if not (a and b):
        return a or b
    return {**a, **{name: conjoined(a.get(name, ()), node) for name, node in b.items()}}


def _common_step(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    if a is None or b is None:
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _first(bound: float, nudge: int, step: Fraction) -> float:
    if abs(bound) == math.inf:
        return bound
    steps = (Fraction(bound) if step.denominator == 1 else exact(bound)) / step
    return math.floor(steps) + 1 if nudge else math.ceil(steps)

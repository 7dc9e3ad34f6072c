"""A schema's shapes as a grammar needs them: with no part that leads to a dead end."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.limits import Unenforceable
from stoker.text.structured.schema.normalise import Normaliser, keywords_of
from stoker.text.structured.schema.numerals import (
    has_terminal,
    multiples_grammar,
    number_terminal,
    without_step,
)
from stoker.text.structured.schema.regular import Regular, complement
from stoker.text.structured.schema.shapes import (
    Array,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Values,
    admits,
    conjoined,
)

Text = Sequence[str] | String  # a set of strings

_MAX_LISTED = 1000  # a range of so few integers may be taken as a list of them
_STEPS_FOR_MULTIPLES = 200


@dataclass(frozen=True)
class Items:
    """An array of `first`, or of its beginning, and then of `rest` if that is not None."""

    first: tuple[Node, ...]
    rest: Node | None
    least: int
    most: float


@dataclass(frozen=True)
class Selection:
    """An array of some of the values, each at most once."""

    values: list[Scalar]
    least: int
    most: float


@dataclass(frozen=True)
class Members:
    """The form of an object: the keys that it may and must have, with their values."""

    named: dict[str, Node]  # in the order of the schema
    required: frozenset[str]
    others: Sequence[tuple[Text, Node]]  # sets of further keys, which are apart, and their values
    least: int
    most: float


Form = Values | Number | String | Items | Selection | Members


class Forms:
    """Gives each node of a normalised schema its forms, less those that no value can have."""

    def __init__(self, normaliser: Normaliser) -> None:
        self.root = normaliser.root
        self._normaliser = normaliser
        self._strings, self._budget = normaliser.strings, normaliser.budget
        self._possible: dict[Node, bool] = {}
        self._unsettled: dict[Node, list[Node]] = {}  # and the nodes that wait for each
        self._to_try: deque[Node] = deque()  # the first is being tried

    def of(self, node: Node, *, closed: bool) -> list[Form]:
        """If `closed`, an object that lists its keys has no others, unless it says so."""
        path = node[0].path if node else "#"
        shapes = filter(self._holds_a_value, self._normaliser.shapes(node))
        return [self._form(each, path, closed) for each in shapes]

    def identity(self, node: Node) -> Hashable:
        """The same for all references to one schema."""
        return tuple(map(id, self._normaliser.shapes(node)))

    def is_possible(self, node: Node) -> bool:
        """Whether a finite value passes it. While that is being settled, whether one is known."""
        if node in self._possible:
            return self._possible[node]
        if not self._to_try:
            return self._settle(node)
        if node not in self._unsettled:
            self._to_try.append(node)
        self._unsettled.setdefault(node, []).append(self._to_try[0])
        return False

    def _settle(self, root: Node) -> bool:
        """A node is tried again whenever one that it has asked about turns out to be possible."""
        self._unsettled[root], queued = [], set()
        self._to_try.append(root)
        while self._to_try:
            queued.discard(node := self._to_try[0])
            shapes = self._normaliser.shapes(node)
            if node not in self._possible and any(map(self._holds_a_value, shapes)):
                self._possible[node] = True
                waiting = [x for x in dict.fromkeys(self._unsettled.pop(node)) if x not in queued]
                self._to_try += waiting
                queued.update(waiting)
            self._to_try.popleft()
        self._possible |= dict.fromkeys(self._unsettled, False)
        self._unsettled.clear()
        return self._possible[root]

    def dead_end(self) -> str:
        """For a schema that no value passes: the innermost part that is to blame, in words."""
        node, seen = self.root, set()
        while node not in seen:
            seen.add(node)
            match self._normaliser.shapes(node):
                case [Object() as shape]:
                    needed = (self._strings.value_of(shape, name) for name in shape.required)
                    node = next((each for each in needed if not self.is_possible(each)), node)
                case [Array() as shape]:
                    needed = (shape.item(x) for x in range(min(shape.least, len(shape.first) + 1)))
                    node = next((each for each in needed if not self.is_possible(each)), node)
        return place_of(node)

    def _holds_a_value(self, shape: Shape) -> bool:
        """It asks about all that it needs, so that those are settled side by side."""
        self._budget.spend()
        match shape:
            case Number() if has_terminal(shape):
                self._budget.spend(len(terminal := number_terminal(shape)) // 20)
                return bool(terminal)
            case String():
                return self._may_exist(shape)
            case Array():
                needed = map(shape.item, range(min(shape.least, len(shape.first) + 1)))
                if False in [self.is_possible(each) for each in needed]:
                    return False
                values = self._countable(shape) if shape.is_unique and shape.least else None
                return values is None or len(values) >= shape.least
            case Object():
                if False in [self._may_have(shape, name) for name in shape.required]:
                    return False
                if shape.least <= len(shape.required):
                    return len(shape.required) <= shape.most
                members = self._members(shape, closed=False)
                return bool(members.others) or len(members.named) >= shape.least
        return True

    def _may_exist(self, shape: String) -> bool:
        try:
            return self._strings.exist(shape)
        except Unenforceable:  # which `_string` reports
            return True

    def _form(self, shape: Shape, path: str, closed: bool) -> Form:
        match shape:
            case Number():
                return self._number(shape, path)
            case String():
                return self._string(shape, path)
            case Array():
                return self._array(shape, path)
            case Object():
                members = self._members(shape, closed=closed and shape.lists_keys)
                if not members.others and len(members.named) < shape.least:
                    members = self._members(shape, closed=False)
                return members
        return shape

    def _number(self, shape: Number, path: str) -> Number | Values:
        if has_terminal(shape):
            return shape
        if (values := self._multiples(shape)) is not None:
            return Values.of(values)
        try:
            multiples_grammar(shape)
        except Unenforceable as error:
            self._normaliser.leave("multipleOf", path, error)
            return without_step(shape)
        self._budget.spend(_STEPS_FOR_MULTIPLES + shape.step.numerator if shape.step else 0)
        return shape

    def _multiples(self, shape: Shape) -> list[Scalar] | None:
        """If it is a few integers."""
        if not isinstance(shape, Number) or shape.step is None or shape.step.denominator > 1:
            return None
        least, most = shape.multiples()
        if math.inf in (-least, most) or most - least >= _MAX_LISTED:
            return None
        self._budget.spend(int(most - least))
        return [each * shape.step.numerator for each in range(int(least), int(most) + 1)]

    def _string(self, shape: String, path: str) -> String:
        try:
            if shape.patterns or shape.formats:
                self._strings.exist(shape)
        except Unenforceable as error:
            self._normaliser.leave("pattern" if shape.patterns else "format", path, error)
            return replace(shape, patterns=(), formats=())
        return shape

    def _array(self, shape: Array, path: str) -> Items | Selection:
        first, rest = shape.first[: int(min(shape.most, len(shape.first)))], shape.rest
        end = next((i for i, each in enumerate(first) if not self.is_possible(each)), len(first))
        if end < len(first) or end == shape.most or not self.is_possible(rest):
            items = Items(first[:end], None, shape.least, end)
        else:
            items = Items(first, rest, shape.least, shape.most)
        if shape.is_unique and items.most > 1:
            if (values := self._countable(shape)) is not None:
                return Selection(values, shape.least, shape.most)
            self._normaliser.leave("uniqueItems", path, "its items are not from a list of values")
        return items

    def _countable(self, shape: Array) -> list[Scalar] | None:
        """The values that its items may have, if they are few enough to list."""
        values: list[Scalar] = []
        for each in self._normaliser.shapes(shape.rest):
            if (some := each.all if isinstance(each, Values) else self._multiples(each)) is None:
                return None
            values += some
        self._budget.spend(len(values))
        return None if shape.first else Values.of(values).all

    def _members(self, shape: Object, *, closed: bool) -> Members:
        keys = self._normaliser.shapes(shape.keys)
        listed = [x for each in keys if isinstance(each, Values) for x in each.all]
        offered = [*shape.named, *shape.required, *(x for x in listed if isinstance(x, str))]
        if not closed:
            offered += shape.implied
        names = [name for name in dict.fromkeys(offered) if self._may_have(shape, name)]
        taken = frozenset([*offered, *shape.implied])
        patterns = [x for rule in shape.rules for x in (rule.pattern, *rule.but_patterns) if x]
        others, path = [], shape.keys[0].path if shape.keys else "#"
        for each in keys:
            if isinstance(each, String):
                free = replace(each, excluded=each.excluded | taken)
                for some, held in self._parted(free, list(dict.fromkeys(patterns))):
                    node = _value_by_patterns(shape, held)
                    if (node or not closed) and self.is_possible(node):
                        others.append((self._string(some, path), node))
        named = {name: self._strings.value_of(shape, name) for name in names}
        return Members(named, frozenset(shape.required), others, shape.least, shape.most)

    def _may_have(self, shape: Object, name: str) -> bool:
        keys = self._normaliser.shapes(shape.keys)
        is_key = not shape.keys or any(admits(x, name, self._strings.matches) for x in keys)
        return is_key and self.is_possible(self._strings.value_of(shape, name))

    def _parted(
        self, keys: String, patterns: list[Regular]
    ) -> Iterator[tuple[String, frozenset[Regular]]]:
        """The keys, in groups that have the same of the patterns."""
        self._budget.spend(1 + len(keys.patterns) + len(patterns))
        is_endless = keys.most == math.inf and not (keys.patterns or keys.formats)
        if not is_endless and not self._may_exist(keys):
            return
        if not patterns:
            yield keys, frozenset()
            return
        first, *rest = patterns
        for some, held in self._parted(replace(keys, patterns=(*keys.patterns, first)), rest):
            yield some, held | {first}
        yield from self._parted(replace(keys, patterns=(*keys.patterns, complement(first))), rest)


def place_of(node: Node) -> str:
    """Its keywords and its path, for a message."""
    keywords = (x for term in node if isinstance(term.schema, dict) for x in keywords_of(term))
    return f"{', '.join(dict.fromkeys(keywords)) or 'the schema'} at {node[0].path}"


def _value_by_patterns(shape: Object, held: frozenset[Regular]) -> Node:
    node: Node = ()
    for rule in shape.rules:
        if (rule.pattern is None or rule.pattern in held) and held.isdisjoint(rule.but_patterns):
            node = conjoined(node, rule.value)
    return node

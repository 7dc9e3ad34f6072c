"""Rules for the values of a schema, in JSON or in a notation that nests as JSON does."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.forms import Form, Forms, Items, Members, Selection, Text
from stoker.text.structured.schema.numerals import (
    has_terminal,
    multiples_grammar,
    number_terminal,
    spellings,
)
from stoker.text.structured.schema.rules import NUM_BITS, Listing, Rules
from stoker.text.structured.schema.shapes import Number, Scalar, String, Values
from stoker.text.structured.schema.strings import json_terminal, quoted

Key = str | Text
Constants = Callable[[bool | None], list[str]]  # the ways to write one

# Each property that may come next is some items of the parser, whose time grows as their square.
_MAX_OPTIONAL = 500


class Spelling(Protocol):
    """How a notation writes what does not nest. Each method returns an expression."""

    def key(self, key: Key) -> str: ...

    def string(self, text: Text) -> str: ...

    def constants(self, value: bool | None) -> list[str]:
        """As plain texts."""


class Json:
    """The `Spelling` of JSON. A free string holds the text `without` only with an escape in it."""

    def __init__(self, rules: Rules, without: str = "") -> None:
        self._rules = rules
        self._unlike = without and f" & ~(/(?s:.*)/ {quoted(without)} /(?s:.*)/)"

    def key(self, key: Key) -> str:
        return quoted(quoted(key)) if isinstance(key, str) else self.string(key)

    def string(self, text: Text) -> str:
        if isinstance(text, String):
            return self._rules.terminal(f"({json_terminal(text)}){self._unlike}")
        return self._rules.terminal(" | ".join(map(self.key, text)))

    def constants(self, value: bool | None) -> list[str]:
        return [json.dumps(value)]


@dataclass(frozen=True)
class Layout:
    """The spacing and the keys that arrays and objects may have. Its strings are terminals."""

    space: str = '""'  # within brackets
    comma: str = '"," " "?'
    colon: str = '":" " "?'
    is_closed: bool = True  # whether an object that lists its keys has no others, unless it says so
    keeps_order: bool = False  # of the properties in the schema


def json_layout(rules: Rules, white_space: str, *, is_closed: bool) -> Layout:
    """`white_space` is a regex, for what may stand between any two tokens."""
    space = f"{rules.terminal(f'/{white_space}/')}?" if white_space else '""'
    return Layout(space, f'{space} "," {space}', f'{space} ":" {space}', is_closed, True)


class Writer:
    """Writes a schema's forms as Lark rules. Each method returns an expression."""

    def __init__(self, rules: Rules, forms: Forms, spelling: Spelling, layout: Layout) -> None:
        self._rules, self.forms = rules, forms
        self._spelling, self._layout = spelling, layout
        self._comma, self._colon = rules.terminal(layout.comma), rules.terminal(layout.colon)
        self._written: dict[Hashable, str] = {}
        self._unwritten: list[tuple[str, list[Form]]] = []
        self._is_writing = False

    def value(self, node: Node) -> str:
        """The node must be possible. Nested ones wait in a list, as a schema may be very deep."""
        if (key := self.forms.identity(node)) not in self._written:
            forms = self.forms.of(node, closed=self._layout.is_closed)
            if any(isinstance(each, Items | Members) for each in forms):
                self._written[key] = self._rules.new_name()
                self._unwritten.append((self._written[key], forms))
            else:
                self._written[key] = self._rules.rule(self.one_of(forms))
        if not self._is_writing:
            self._is_writing = True
            while self._unwritten:
                name, forms = self._unwritten.pop()
                self._rules.define(name, self.one_of(forms))
            self._is_writing = False
        return self._written[key]

    def one_of(self, forms: Sequence[Form]) -> str:
        return " | ".join(dict.fromkeys(map(self._form, forms)))

    def object(self, form: Members, *, keeps_order: bool) -> str:
        def member(key: Key, node: Node) -> str:
            return f"{self._spelling.key(key)} {self._colon} {self.value(node)}"

        is_wide = len(form.named) - len(form.required) > _MAX_OPTIONAL
        if is_wide and form.least <= len(form.required) + 1:
            form, keeps_order = self._pooled(form), False
        listing = members_of(form, member)
        arrange = self._rules.in_order if keeps_order else self._rules.in_any_order
        return self._enclosed("{}", arrange(listing, self._comma), listing.may_be_empty)

    def _pooled(self, form: Members) -> Members:
        """With one key for all optional properties of one rule, which then may repeat."""
        pools: dict[str, list[str]] = {}
        for name, node in form.named.items():
            if name not in form.required:
                pools.setdefault(self.value(node), []).append(name)
        named = {name: node for name, node in form.named.items() if name in form.required}
        others = [(names, form.named[names[0]]) for names in pools.values()]
        return replace(form, named=named, others=[*others, *form.others])

    def _form(self, form: Form) -> str:
        match form:
            case Values():
                return self._values(form.all)
            case Number() if has_terminal(form):
                return self._rules.terminal(number_terminal(form))
            case Number():
                return self._rules.rule(multiples_grammar(form))
            case String():
                return self._spelling.string(form)
            case Items():
                some = items_of(self._rules, form, self.value, self._comma)
                return self._enclosed("[]", some, not form.least)
            case Selection():
                entries = [self._values([each]) for each in form.values]
                some = selection_of(self._rules, form, entries, self._comma)
                return self._enclosed("[]", some, not form.least)
        return self.object(form, keeps_order=self._layout.keeps_order)

    def _values(self, values: list[Scalar]) -> str:
        strings = [each for each in values if isinstance(each, str)]
        others = [
            quoted(x) for each in values for x in bare_spellings(each, self._spelling.constants)
        ]
        options = [self._spelling.string(strings)] if strings else []
        options += [self._rules.terminal(" | ".join(others))] if others else []
        return f"({' | '.join(options)})"

    def _enclosed(self, brackets: str, inside: str | None, may_be_empty: bool) -> str:
        (left, right), space = map(quoted, brackets), self._layout.space
        opener = self._rules.terminal(f"{left} {space}")
        options = [f"{inside} {self._rules.terminal(f'{space} {right}')}"] if inside else []
        return f"{opener} ({' | '.join(options + [right] * may_be_empty)})"


def items_of(rules: Rules, form: Items, item: Callable[[Node], str], comma: str) -> str | None:
    """At least one item, or None if there can be none."""
    rest, size = None, len(form.first)
    if form.rest is not None:
        rest = rules.run(item(form.rest), comma, form.least - size, form.most - size)
    for index in reversed(range(size)):
        more = f" ({comma} {rest}){'?' * (index + 1 >= form.least)}" if rest else ""
        rest = rules.rule(item(form.first[index]) + more)
    return rest


def selection_of(rules: Rules, form: Selection, entries: list[str], comma: str) -> str | None:
    arrange = rules.in_any_order if len(entries) <= NUM_BITS else rules.in_order
    return arrange(Listing([(x, False) for x in entries], None, form.least, form.most), comma)


def members_of(form: Members, member: Callable[[Key, Node], str]) -> Listing:
    entries = [(member(name, node), name in form.required) for name, node in form.named.items()]
    others = " | ".join(member(keys, node) for keys, node in form.others)
    return Listing(entries, f"({others})" if others else None, form.least, form.most)


def bare_spellings(value: Scalar, constants: Constants) -> list[str]:
    """Of a number or a constant. A string has none."""
    if value is None or isinstance(value, bool):
        return constants(value)
    return [] if isinstance(value, str) else spellings(value)

"""Arguments as elements of XML at every depth, as MiniMax-M3 writes them.

No tag says a type, so the tool's schema does. An element with nothing in it is the first of an
empty string, list or object, and null, that the schema allows there.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.syntax import Arguments
from stoker.text.parsers.tagged import typed
from stoker.text.parsers.tools import Place

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.document import Node
    from stoker.text.structured.schema.forms import Form
    from stoker.text.structured.schema.writer import Key

_ITEM = "item"
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class Elements(Arguments):
    """`<key>text</key><list><item>1</item></list>`, with a token `sign` before every tag.

    That includes the tag that follows the arguments.
    """

    def __init__(self, sign: str) -> None:
        self._sign = sign
        self.literals = (sign,)

    def translate(self, parser: ReplyParser) -> Steps[bool]:
        cursor, write, sign = parser.cursor, parser.arguments, self._sign
        stack, comma = [(Place(parser.config.tools.schemas[parser.tool]), "{}")], ""
        has_sign = yield from cursor.expect(sign)
        while has_sign:
            outer, brackets = stack[-1]
            if (yield from _opens(parser)):
                key = yield from _read_tag(parser)
                place = outer.item() if brackets == "[]" else outer.member(key)
                write(comma if brackets == "[]" else f"{comma}{dumps(key)}: ")
                if inner := (yield from self._read_content(parser, place.types)):
                    stack.append((place, inner))
                    comma = ""
                    continue
            elif len(stack) == 1:
                return True
            else:
                write(stack.pop()[1][1])
            yield from _read_tag(parser)
            has_sign, comma = (yield from cursor.expect(sign)), ", "
        return False

    def _read_content(self, parser: ReplyParser, types: set[str]) -> Steps[str]:
        """Reads a scalar, up to the next tag. If elements come instead, returns their brackets."""
        if types == {"string"}:
            yield from parser.bare_string(self._sign)
            return ""
        text, _ = yield from parser.cursor.gather(self._sign)
        if not text.strip() and (yield from _opens(parser)):
            is_list = (yield from parser.cursor.peek(f"<{_ITEM}>")) and _has_items(types)
            parser.arguments("[" if is_list else "{")
            return "[]" if is_list else "{}"
        text, scalars = parser.config.marks.spell(text), types - {"array", "object"}
        parser.arguments(typed(text, scalars) if text else _EMPTY[_empty(types)])
        return ""

    def grammar(self, lark: Lark) -> str:
        grammar, root = _Grammar(lark, self._sign), Place(lark.schema)
        members = lark.each_argument(lambda key, node: grammar.member(root, key, node))
        return f"{members} {grammar.sign}"

    def written(self, arguments: dict[str, Any]) -> str:
        return self._content(arguments) + self._sign

    def _content(self, value: object) -> str:
        if not isinstance(value, dict | list):
            return _bare(value)
        pairs = value.items() if isinstance(value, dict) else [(_ITEM, each) for each in value]
        sign = self._sign
        return "".join(f"{sign}<{key}>{self._content(x)}{sign}</{key}>" for key, x in pairs)


def _opens(parser: ReplyParser) -> Steps[bool]:
    """Whether an opening tag comes next. That of a key such as `tool_call` may be one token."""
    found = yield from parser.cursor.peek("<", "</", *parser.config.marks.of)
    return found.startswith("<") and not found.startswith("</")


def _read_tag(parser: ReplyParser) -> Steps[str]:
    found = yield from parser.cursor.take("<", "</", *parser.config.marks.of)
    return found.strip("</>") or (yield from parser.key(">"))[0]


def _has_items(types: set[str]) -> bool:
    """Whether an element that begins with an item is a list."""
    return "array" in types or "object" not in types


def _empty(types: set[str]) -> str:
    return next((each for each in _EMPTY if each in types), "string")


class _Grammar:
    """The rules for one tool's elements. Each value is written so that its `Place` reads it."""

    def __init__(self, lark: Lark, sign: str) -> None:
        self._lark, self._sign = lark, sign
        is_token = sign in lark.marks.of  # or else it must end a text that the lexer is trying
        self.sign = lark.end(sign) if is_token else lark.terminal(lark.text(sign), lazy=True)
        self._names: dict[Hashable, str] = {}

    def member(self, outer: Place, key: Key, node: Node) -> str:
        name = self._lark.bare_key(key, rf'/[^<>\/\n]+/ & ~"{_ITEM}"')
        return self._element(name, self._content(outer.member(key), node))

    def _element(self, name: str, content: str) -> str:
        return self._lark.rule(f'{self.sign} "<" {name} ">" {content} "</" {name} ">"')

    def _content(self, place: Place, node: Node) -> str:
        """What is in an element, and the sign of its closing tag."""
        lark = self._lark
        lark.budget.spend(len(place.schemas))
        if (key := (lark.forms.identity(node), *map(id, place.schemas))) not in self._names:
            self._names[key] = name = lark.rules.new_name()
            forms = lark.forms.of(node, closed=True)
            text = lark.scalars(node, forms, self._sign, place.types - {"array", "object"})
            options = [lark.ended(text, self._sign)] if text else []
            if place.types != {"string"}:
                options += (f"{x} {self.sign}" for each in forms for x in self._nested(place, each))
            if not options:
                raise ValueError("an empty value cannot be told from a string in this format")
            lark.rules.define(name, " | ".join(options))
        return self._names[key]

    def _nested(self, place: Place, form: Form) -> Iterator[str]:
        from stoker.text.structured.schema.forms import Items, Members, Selection
        from stoker.text.structured.schema.writer import items_of, members_of, selection_of

        lark, item, rules = self._lark, f'"{_ITEM}"', self._lark.rules
        if isinstance(form, Members):
            if _ITEM in form.named and _has_items(place.types):
                raise ValueError("a key 'item' cannot be told from a list in this format")
            listing = members_of(form, lambda key, node: self.member(place, key, node))
            kind, may_be_empty = "object", listing.may_be_empty
            some = rules.in_any_order(listing, "")
        elif not _has_items(place.types):
            return
        elif isinstance(form, Items):
            kind, may_be_empty, inner = "array", not form.least, place.item()
            some = items_of(rules, form, lambda x: self._element(item, self._content(inner, x)), "")
        elif isinstance(form, Selection):
            kind, may_be_empty = "array", not form.least
            ended = (lark.ended(lark.text(_bare(x)), self._sign) for x in form.values)
            some = selection_of(rules, form, [self._element(item, each) for each in ended], "")
        else:
            return
        yield from [some] if some else []
        yield from [""] if may_be_empty and _empty(place.types) == kind else []


def _bare(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)

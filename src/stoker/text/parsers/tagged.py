"""Arguments between tags. A value is bare text, and only the tool's schema gives it a type."""

from __future__ import annotations

import json
from ast import literal_eval
from collections.abc import Set
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.literals import CONSTANTS, PythonLiterals, read_python
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.syntax import Arguments
from stoker.text.parsers.tools import argument_types, json_type

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.document import Node
    from stoker.text.structured.schema.writer import Key

# How much of a value a template leaves to Python to spell. `True` is always taken for a boolean,
# and `None` for null where it cannot be a string.
Python = Literal["", "None", "all"]


class Tagged(Arguments):
    """`<key>name</key><value>text</value>` for each, with lists and objects in JSON.

    A value that is given lines of its own ends only at the start of a line, and so can hold XML.
    Where the tags tell a string from other values, `json_tag` stands before those.
    """

    def __init__(self, key: str, value: str, *, json_tag: str = "", python: Python = "") -> None:
        self._key_tag, self._key_end = key.split("$key")
        tag, self._end = value.split("$value")
        self._tag, self._line, _ = tag.partition("\n")
        self._json_tag, self._python = json_tag, python
        self._nulls = ("null", "None") if python else ("null",)
        self.literals = (key, value)

    def translate(self, parser: ReplyParser) -> Steps[bool]:
        cursor, comma = parser.cursor, ""
        while (yield from cursor.expect(self._key_tag)):
            key, _ = yield from parser.key(self._key_end)
            parser.arguments(f"{comma}{dumps(key)}: ")
            if self._tag:
                yield from cursor.space()
            tag = yield from cursor.take(self._tag, self._json_tag)
            if self._json_tag:
                types = {"string"} if tag == self._tag else set()
            else:
                types = argument_types(parser.config.tools.schemas[parser.tool], key)
            if not (yield from self._read_value(parser, types)):
                return False
            comma = ", "
        return True

    def grammar(self, lark: Lark) -> str:
        def member(key: Key, node: Node) -> str:
            name = lark.bare_key(key, r'/[^<>"\n]+/')
            tags = f"{lark.markup(self._key_tag)} {name} {lark.markup(self._key_end)}"
            if self._json_tag:
                return lark.rule(f"{tags} ({self._told_grammar(lark, node)}) GAP?")
            tag = self._tag and f"GAP? {lark.markup(self._tag)}"
            value = self._value_grammar(lark, node, lark.argument_types(key))
            return lark.rule(f"{tags} {tag} ({value}) GAP?")

        return lark.each_argument(member)

    def written(self, arguments: dict[str, Any]) -> str:
        return "".join(
            f"{self._key_tag}{key}{self._key_end}{self._written_value(each)}{self._end}\n"
            for key, each in arguments.items()
        )

    def _written_value(self, value: object) -> str:
        if isinstance(value, str):
            return self._tag + self._line + value
        return (self._json_tag or self._tag) + self._line + dumps(value)

    def _read_value(self, parser: ReplyParser, types: set[str]) -> Steps[bool]:
        """Returns whether the value was complete."""
        cursor, end, write = parser.cursor, self._end, parser.arguments
        nulls = [self._line + each + end for each in self._nulls if "null" in types]
        start = yield from cursor.take(self._line, end, *nulls)
        if start in (end, *nulls):
            write('""' if start == end else "null")
            return True
        if "string" not in types:
            return bool((yield from read_python(parser, end)))
        if types <= {"string", "null"}:
            return bool((yield from parser.bare_string(end)))
        text, found = yield from cursor.gather(end)  # only the whole text can show its type
        write(typed(parser.config.marks.spell(text), types - {"null"}, self._python))
        return bool(found)

    def _value_grammar(self, lark: Lark, node: Node, types: set[str], unless: str = "") -> str:
        """A string does not begin with `unless`."""

        def constants(value: bool | None) -> list[str]:
            is_in_doubt = value is None and "string" in types
            return list(self._nulls) if is_in_doubt else [dumps(value), repr(value)]

        nested = PythonLiterals(lark) if self._python == "all" else lark.json
        text, rule = lark.bare_value(node, self._end, types, constants, nested)
        line = lark.markup(self._line)
        options = [f"{line} {rule} {lark.end(self._end)}"] if rule else []
        if text and unless:
            text = lark.not_from(text, unless)
        if text:  # an empty string needs no line
            options.append(
                lark.ended(f'({line} {text} | {text} & "")' if line else text, self._end)
            )
        return " | ".join(options)

    def _told_grammar(self, lark: Lark, node: Node) -> str:
        text, others = lark.strings_and_others(node, self._end)
        options = [f"{lark.markup(self._tag)} {lark.ended(text, self._end)}"] if text else []
        if others:
            options.append(f"{lark.markup(self._json_tag)} {others} {lark.end(self._end)}")
        return " | ".join(options)


class WithCdata(Tagged):
    """The same, where a value may stand in a CDATA section of XML, to hold the closing tag."""

    _OPENER, _CLOSER = "<![CDATA[", "]]>"

    def __init__(self, key: str, value: str, *, python: Python = "") -> None:
        super().__init__(key, value, python=python)
        self._section = Tagged(key, f"$value{self._CLOSER}{self._end}", python=python)
        self.literals += (self._OPENER, self._CLOSER)

    def _written_value(self, value: object) -> str:
        if isinstance(value, str) and any(each in value for each in "<&\n"):
            value = self._OPENER + value + self._CLOSER
        return super()._written_value(value)

    def _read_value(self, parser: ReplyParser, types: set[str]) -> Steps[bool]:
        is_section = yield from parser.cursor.take(self._OPENER)
        read = self._section._read_value if is_section else super()._read_value
        return (yield from read(parser, types))

    def _value_grammar(self, lark: Lark, node: Node, types: set[str], unless: str = "") -> str:
        bare = super()._value_grammar(lark, node, types, self._OPENER)
        if "string" not in types:
            return bare
        section = self._section._value_grammar(lark, node, types)
        return f"{bare} | {lark.markup(self._OPENER)} ({section})"


def typed(text: str, types: Set[str], python: Python = "") -> str:
    """The JSON of a bare value: one of the types that it looks like, or else a string."""
    allowed = {*types, *["integer"] * ("number" in types)} - {"string"}
    is_python = text in CONSTANTS or (python == "all" and text.startswith(("[", "{")))
    for load in (json.loads, literal_eval) if is_python else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            value = load(text)
            written = json.dumps(value, allow_nan=False)
            if json_type(value) in allowed:
                return text if load is json.loads else written
    return dumps(text)

"""The grammar of values that are nested as JSON is, but spell their strings and constants anew."""

from __future__ import annotations

import json
import sys
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from stoker.text.cursor import Steps
from stoker.text.formats.json_calls import dumps
from stoker.text.reply import ReplyReader
from stoker.text.tools import Schema

if TYPE_CHECKING:
    from stoker.text.lark import Lark

CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Python's, and JSON's

_HEX = "0123456789abcdef"
_ESCAPE = r"""\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-cef][0-9a-f]{3}|U00(0[1-9a-f]|10)[0-9a-f]{4})"""


class Literals(ABC):
    """Each method returns an expression of Lark."""

    def __init__(self, lark: Lark) -> None:
        self.lark = lark

    @abstractmethod
    def key(self, name: str | None) -> str:
        """None is any name."""

    @abstractmethod
    def string(self, schema: Schema) -> str: ...

    def value(self, schema: object) -> str:
        def options() -> str:
            return " | ".join(map(self.typed, self.lark.branches(schema)))

        return self.lark.recursive(schema, options)

    def typed(self, schema: Schema) -> str:
        lark, comma = self.lark, '"," " "?'

        def member(name: str | None, value: object) -> str:
            return f'{self.key(name)} ":" " "? {self.value(value)}'

        match schema["type"]:
            case "object":
                return f'"{{" {lark.members(schema, member, comma)} "}}"'
            case "array":
                lark.note_unenforced(schema)
                item = self.value(schema.get("items"))
                return f'"[" ({item} ({comma} {item})*)? "]"'
            case "string":
                return self.string(schema)
        return " | ".join([lark.json(schema), *map(lark.text, python_constants(schema))])


class PythonLiterals(Literals):
    """What `repr` writes. A string may also be JSON, which alone can have escapes and a pattern."""

    def key(self, name: str | None) -> str:
        if name is None:
            return self.string({"type": "string"})
        return f"({self.lark.text(repr(name))} | {self.lark.text(dumps(name))})"

    def string(self, schema: Schema) -> str:
        lark = self.lark
        if isinstance(values := schema.get("enum"), list):
            return f"({' | '.join(map(self.key, values))})"
        if (bare := lark.bare_text(schema, "'")) == lark.bare_text({}, "'"):
            quoted = (rf"/{q}([^{q}\\\x00-\x1f]|{_ESCAPE})*{q}/" for q in "'\"")
            return lark.terminal(" | ".join(quoted), lazy=False)
        plain = lark.terminal(rf""""'" ({bare} & /[^'\\\x00-\x1f]*/) "'" """, lazy=False)
        return f"({plain} | {lark.json(schema)})"


def python_constants(schema: Schema) -> list[str]:
    """Python's spelling of the booleans or the null that one typed alternative allows."""
    values = {"boolean": [True, False], "null": [None]}.get(schema["type"])
    return [repr(each) for each in schema.get("enum", values)] if values else []


def read_python(reader: ReplyReader, end: str) -> Steps[str]:
    """Translate a value to JSON, which passes as it is. Returns `end`, if that came."""
    cursor, write = reader.cursor, reader.arguments
    while (found := (yield from cursor.until(end, *CONSTANTS, *"'\"", into=write))) not in (
        end,
        "",
    ):
        if found in CONSTANTS:
            write(CONSTANTS[found])
            continue
        write('"')
        while (mark := (yield from cursor.until(end, found, '"', "\\", into=write))) != found:
            if mark in (end, ""):
                return mark
            write('\\"' if mark == '"' else (yield from _read_escape(reader)))
        write('"')
    return found


def _read_escape(reader: ReplyReader) -> Steps[str]:
    """From after its backslash. Returns as much of JSON's as was read."""
    letter = yield from reader.cursor.take(*"\\\"'xU")
    if letter != "U":
        return {"'": "'", "x": "\\u00"}.get(letter, f"\\{letter}")
    digits = "0"
    for _ in range(8):
        digits += yield from reader.cursor.take(*_HEX)
    return json.dumps(chr(min(int(digits, 16), sys.maxunicode)))[1:-1]

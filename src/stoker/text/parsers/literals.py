"""Values as Python writes them: nested as JSON is, but with other strings and constants."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.parser import ReplyParser

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.forms import Text
    from stoker.text.structured.schema.writer import Key

CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Python's, and JSON's

_HEX = "0123456789abcdef"
ESCAPE = r"""\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-cef][0-9a-f]{3}|U00(0[1-9a-f]|10)[0-9a-f]{4})"""


class PythonLiterals:
    """The `Spelling` of values as `repr` writes them.

    A string may also be JSON, which alone can have escapes and a pattern.
    """

    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def key(self, key: Key) -> str:
        return self.string([key] if isinstance(key, str) else key)

    def string(self, text: Text) -> str:
        lark = self._lark
        if isinstance(text, Sequence):
            options = [lark.text(spell(each)) for each in text for spell in (repr, dumps)]
            return lark.terminal(" | ".join(options), lazy=False)
        if lark.is_any_text(text):
            quoted = (rf"/{q}([^{q}\\\x00-\x1f]|{ESCAPE})*{q}/" for q in "'\"")
            return lark.terminal(" | ".join(quoted), lazy=False)
        bare = lark.bare_text(text, "'")
        plain = lark.terminal(rf""""'" ({bare} & /[^'\\\x00-\x1f]*/) "'" """, lazy=False)
        return f"({plain} | {lark.json.string(text)})"

    def constants(self, value: bool | None) -> list[str]:
        return [dumps(value), repr(value)]


def read_python(parser: ReplyParser, end: str) -> Steps[str]:
    """Translate a value to JSON, which passes as it is. Returns `end`, if that came."""
    cursor, write, markers = parser.cursor, parser.arguments, (end, *CONSTANTS, "'", '"')
    while (found := (yield from cursor.until(*markers, into=write))) not in (end, ""):
        if found in CONSTANTS:
            write(CONSTANTS[found])
            continue
        write('"')
        while (mark := (yield from cursor.until(found, '"', "\\", into=write))) != found:
            if not mark:
                return mark
            write('\\"' if mark == '"' else (yield from read_escape(parser, found)))
        write('"')
    return found


def read_escape(parser: ReplyParser, quote: str) -> Steps[str]:
    """From after its backslash. Returns as much of JSON's as was read.

    As in Python, a backslash that begins no escape stands for itself. Within double quotes, the
    string may be JSON's, which can escape a slash.
    """
    letter = yield from parser.cursor.take(*"\\\"'bfnrtuxU", *"/" * (quote == '"'))
    if letter != "U":
        return {"": "\\\\", "'": "'", "x": "\\u00"}.get(letter, f"\\{letter}")
    digits = "0"
    for _ in range(8):
        digits += yield from parser.cursor.take(*_HEX)
    return json.dumps(chr(min(int(digits, 16), sys.maxunicode)))[1:-1]

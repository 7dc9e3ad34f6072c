"""Arguments as in a call of Python's.

Some templates escape nothing in an argument that is a string, and the models copy that. So such a
string may hold new lines, and ends at a quote before `,` or `)`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.literals import CONSTANTS, ESCAPE, PythonLiterals, read_escape
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.syntax import Arguments

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.document import Node
    from stoker.text.structured.schema.writer import Key

_QUOTES = ("'", '"')


class Keywords(Arguments):
    """`(key="text", flag=True)`. A value may also be JSON."""

    opener = "("

    def translate(self, parser: ReplyParser) -> Steps[bool]:
        comma = ""
        while not (yield from parser.cursor.expect(")")):
            key, found = yield from parser.key("=")
            if not found:
                return False
            parser.arguments(f"{comma}{dumps(key)}: ")
            if (end := (yield from _read_value(parser))) != ",":
                return bool(end)
            comma = ", "
        return True

    def grammar(self, lark: Lark) -> str:
        literals = PythonLiterals(lark)
        any_text = lark.terminal(" | ".join(map(_loose_string, _QUOTES)), lazy=False)

        def member(key: Key, node: Node) -> str:
            name = lark.bare_key(key, r"/[^\s=()]+/")
            return lark.rule(f'{name} "=" {lark.value(node, literals, any_text)}')

        return f'"(" {lark.each_argument(member, "/, ?/")} ")"'

    def written(self, arguments: dict[str, Any]) -> str:
        return f"({', '.join(f'{key}={_written(value)}' for key, value in arguments.items())})"


def _loose_string(quote: str) -> str:
    """A terminal. The lexer is greedy, so it goes on after a quote wherever the reader does."""
    escape = rf"{ESCAPE}|\\[^xuU]"
    return rf"/{quote}([^{quote}\\]|{escape}|{quote}+([^{quote}\\,)]|{escape}))*{quote}+/"


def _read_value(parser: ReplyParser) -> Steps[str]:
    """Returns the comma or parenthesis after the value, or "" at the end of the text."""
    cursor, write, depth = parser.cursor, parser.arguments, 0
    if quote := (yield from cursor.take(*_QUOTES)):
        return (yield from _read_string(parser, quote, ",", ")"))[1:]
    while found := (yield from cursor.until(*CONSTANTS, *_QUOTES, *"[]{},)", into=write)):
        if found in _QUOTES:
            yield from _read_string(parser, found, "")
        elif found in (",", ")") and depth <= 0:
            break
        else:
            depth += (found in ("[", "{")) - (found in ("]", "}"))
            write(CONSTANTS.get(found, found))
    return found


def _read_string(parser: ReplyParser, quote: str, *followers: str) -> Steps[str]:
    """From after its opening quote to one before a follower. Returns those two, if they came."""
    cursor, write, ends = parser.cursor, parser.arguments, [quote + each for each in followers]
    write('"')
    while (found := (yield from cursor.until(*ends, "\\", into=parser.letters))) == "\\":
        write((yield from read_escape(parser, quote)))
    write('"' if found else "")
    return found


def _written(value: object) -> str:
    """Not by `repr`, which would spell out a string's marks."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(key)}: {_written(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    return dumps(value) if isinstance(value, str) else repr(value)

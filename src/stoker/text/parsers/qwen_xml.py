"""Qwen3-Coder: `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`.

Each part has its own line. A value is bare text, and only the tool's schema gives it a type.
Many templates leave it to Python to spell a boolean or null, and the first did so for every value.
"""

from __future__ import annotations

import json
from ast import literal_eval
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.hermes import CLOSE, OPEN, tagged
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.literals import CONSTANTS, PythonLiterals, read_python
from stoker.text.parsers.parser import CallFormat, ReplyParser
from stoker.text.parsers.tools import ToolChoice, argument_types, json_type

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.document import Node
    from stoker.text.structured.schema.writer import Key, Spelling

_FUNCTION, _PARAMETER = "<function=", "<parameter="
_END = "\n</parameter>"  # only at the start of a line, so that a value can hold XML


class QwenXml(CallFormat):
    """Qwen3-Coder's tool calls."""

    signature = _PARAMETER
    openers = (OPEN, _FUNCTION)  # the models sometimes forget the first
    tokens = (OPEN, CLOSE)

    def __init__(self, *, writes_none: bool = False, writes_repr: bool = False) -> None:
        """`True` is always taken for a boolean, and `None` for null where it cannot be a string.

        With `writes_none` it is null there too. With `writes_repr`, lists and objects are Python's.
        """
        self._nulls = ("null", "None") if writes_none else ("null",)
        self._writes_repr = writes_repr

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        cursor = parser.cursor
        if opener == OPEN and not (yield from cursor.expect(_FUNCTION)):
            return
        if not ((name := (yield from parser.name())) and (yield from cursor.take(">"))):
            return
        parser.bind()
        parser.call(name)
        comma, schema = "", parser.config.tools.schemas[name]
        while (yield from cursor.expect(_PARAMETER)):
            key, _ = yield from parser.key(name, ">")
            parser.arguments(f"{comma}{dumps(parser.config.marks.spell(key))}: ")
            if not (yield from self._read_value(parser, argument_types(schema, key))):
                return
            comma = ", "
        if (yield from cursor.expect("</function>")):
            parser.end_call()
            yield from cursor.expect(CLOSE)

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        nested = PythonLiterals(lark) if self._writes_repr else lark.json

        def member(key: Key, node: Node) -> str:
            name = lark.bare_key(key, r"/[^<>\n]+/")
            value = self._value_grammar(lark, node, lark.argument_types(key), nested)
            return lark.rule(f'"{_PARAMETER}" {name} ">" "\\n" ({value}) "\\n"?')

        def function(name: str) -> str:
            members = lark.each_argument(member)
            return f'{lark.text(f"{name}>")} "\\n"? {members}'

        opener = f"({lark.markup(OPEN)} SPACE?)?"
        call = f'{opener} "{_FUNCTION}" {lark.each_tool(tools, function)} "</function>"'
        return tagged(lark, call, tools)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        parameters = "".join(
            f"{_PARAMETER}{key}>\n{value if isinstance(value, str) else dumps(value)}{_END}\n"
            for key, value in arguments.items()
        )
        return f"{OPEN}\n{_FUNCTION}{name}>\n{parameters}</function>\n{CLOSE}"

    def _read_value(self, parser: ReplyParser, types: set[str]) -> Steps[bool]:
        """Returns whether the value was complete."""
        cursor, spell, write = parser.cursor, parser.config.marks.spell, parser.arguments
        nulls = [f"\n{each}{_END}" for each in self._nulls if "null" in types]
        start = yield from cursor.take("\n", _END, *nulls)
        if start in (_END, *nulls):
            write('""' if start == _END else "null")
            return True
        if "string" not in types:
            end = yield from read_python(parser, _END)
        elif types <= {"string", "null"}:
            write('"')
            end = yield from cursor.until(_END, into=lambda text: write(dumps(spell(text))[1:-1]))
            write('"' if end else "")
        else:  # only the whole text can show its type
            text, end = yield from cursor.gather(_END)
            write(self._typed(spell(text), types))
        return bool(end)

    def _typed(self, text: str, types: set[str]) -> str:
        """The JSON of a value that may be a string, or else has another of the types."""
        allowed = (types | {"integer"} if "number" in types else types) - {"string", "null"}
        is_python = text in CONSTANTS or (self._writes_repr and text.startswith(("[", "{")))
        for load in (json.loads, literal_eval) if is_python else (json.loads,):
            with suppress(
                ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError
            ):
                value = load(text)
                written = json.dumps(value, allow_nan=False)
                if json_type(value) in allowed:
                    return text if load is json.loads else written
        return dumps(text)

    def _value_grammar(self, lark: Lark, node: Node, types: set[str], nested: Spelling) -> str:
        """From the start of its line. An empty string needs no line."""

        def constants(value: bool | None) -> list[str]:
            is_in_doubt = value is None and "string" in types
            return list(self._nulls) if is_in_doubt else [dumps(value), repr(value)]

        text, rule = lark.bare_value(node, _END, types, constants, nested)
        end = lark.text(_END)
        options = [f"{rule} {end}"] if rule else []
        if text:
            ended = f'{text} {end} | ({text} & "") {lark.text(_END.lstrip())}'
            options.append(lark.terminal(ended, lazy=True))
        return " | ".join(options)


VARIETIES = (QwenXml(), QwenXml(writes_none=True), QwenXml(writes_none=True, writes_repr=True))

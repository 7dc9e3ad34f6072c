"""Qwen3-Coder: `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`.

Each part has its own line. A value is bare text, and only the tool's schema gives it a type.
Many templates leave it to Python to spell a boolean or null, and the first did so for every value.
"""

from __future__ import annotations

import json
from ast import literal_eval
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stoker.text.cursor import Steps
from stoker.text.formats.base import CallFormat
from stoker.text.formats.hermes import CLOSE, OPEN, tagged
from stoker.text.formats.json_calls import dumps
from stoker.text.formats.literals import CONSTANTS, PythonLiterals, python_constants, read_python
from stoker.text.reply import ReplyReader
from stoker.text.tools import Schema, ToolUse, branches, json_type, properties

if TYPE_CHECKING:
    from stoker.text.lark import Lark

_FUNCTION, _PARAMETER = "<function=", "<parameter="
_END = "\n</parameter>"  # only at the start of a line, so that a value can hold XML
_FEW_VALUES: dict[str, list[object]] = {"boolean": [True, False]}


class QwenXml(CallFormat):
    sign = _PARAMETER
    openers = (OPEN, _FUNCTION)  # the models sometimes forget the first
    tokens = (OPEN, CLOSE)

    def __init__(self, *, writes_none: bool = False, writes_repr: bool = False) -> None:
        """`True` is always taken for a boolean, and `None` for null where it cannot be a string.

        With `writes_none` it is null there too. With `writes_repr`, lists and objects are Python's.
        """
        self._nulls = ("null", "None") if writes_none else ("null",)
        self._writes_repr = writes_repr

    def read(self, reader: ReplyReader, opener: str) -> Steps[None]:
        cursor = reader.cursor
        if opener == OPEN and not (yield from cursor.expect(_FUNCTION)):
            return
        if not ((name := (yield from reader.name())) and (yield from cursor.take(">"))):
            return
        reader.bind()
        reader.call(name)
        comma, schema = "", reader.form.tools.schemas[name]
        while (yield from cursor.expect(_PARAMETER)):
            key, _ = yield from reader.key(name, ">")
            reader.arguments(f"{comma}{dumps(reader.form.marks.spell(key))}: ")
            if not (yield from self._read_value(reader, _types(schema, key))):
                return
            comma = ", "
        if (yield from cursor.expect("</function>")):
            reader.end_call()
            yield from cursor.expect(CLOSE)

    def grammar(self, lark: Lark, tools: ToolUse) -> str:
        def member(key: str | None, schema: object) -> str:
            name = r"/[^<>\n]+/" if key is None else lark.text(key)
            return f'"{_PARAMETER}" {name} ">" {self._value_grammar(lark, schema)} "\\n"?'

        def function(name: str) -> str:
            members = " | ".join(lark.members(each, member) for each in lark.objects())
            return f'{lark.text(f"{name}>")} "\\n"? ({members})'

        opener = f"({lark.markup(OPEN)} SPACE?)?"
        call = f'{opener} "{_FUNCTION}" {lark.each_tool(tools, function)} "</function>"'
        return tagged(lark, call, tools)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        parameters = "".join(
            f"{_PARAMETER}{key}>\n{value if isinstance(value, str) else dumps(value)}{_END}\n"
            for key, value in arguments.items()
        )
        return f"{OPEN}\n{_FUNCTION}{name}>\n{parameters}</function>\n{CLOSE}"

    def _read_value(self, reader: ReplyReader, types: set[str]) -> Steps[bool]:
        """Returns whether the value was complete."""
        cursor, spell, write = reader.cursor, reader.form.marks.spell, reader.arguments
        nulls = [f"\n{each}{_END}" for each in self._nulls if "null" in types]
        start = yield from cursor.take("\n", _END, *nulls)
        if start in (_END, *nulls):
            write('""' if start == _END else "null")
            return True
        if "string" not in types:
            end = yield from read_python(reader, _END)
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

    def _value_grammar(self, lark: Lark, schema: object) -> str:
        options, end = lark.branches(schema), lark.text(_END)
        types = {each["type"] for each in options}
        if "string" in types:
            texts = [self._bare_grammar(lark, each) for each in options]
            line = f'("\\n" ({" | ".join(texts)}))'
            is_free = lark.bare_text({}, _END) in texts
            return lark.terminal(f"{line}{'?' if is_free else ''} {end}", lazy=True)
        if self._writes_repr:
            return f'"\\n" {PythonLiterals(lark).value(schema)} {end}'
        constants = (lark.text(x) for each in options for x in python_constants(each))
        return f'"\\n" ({" | ".join([lark.json(schema), *constants])}) {end}'

    def _bare_grammar(self, lark: Lark, schema: Schema) -> str:
        """One alternative of a value that may be a string, and so must be a single terminal."""
        if schema["type"] == "string":
            return lark.bare_text(schema, _END)
        if schema["type"] == "null":
            return f"({' | '.join(map(lark.text, self._nulls))})"
        if isinstance(values := schema.get("enum", _FEW_VALUES.get(schema["type"])), list):
            spellings = [*map(dumps, values), *python_constants(schema)]
            return f"({' | '.join(map(lark.text, spellings))})"
        return lark.bare_text({}, _END)


VARIETIES = (QwenXml(), QwenXml(writes_none=True), QwenXml(writes_none=True, writes_repr=True))


def _types(root: Schema, key: str) -> set[str]:
    objects = [properties(each) for each in branches(root, root) if each["type"] == "object"]
    schemas = [named[key] for named, _, _ in objects if key in named]
    schemas = schemas or [others for _, _, others in objects] or [{}]
    return {each["type"] for schema in schemas for each in branches(schema, root)}

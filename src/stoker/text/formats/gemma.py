"""Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,list:[1,true]}<tool_call|>`.

The arguments are JSON, but that keys are bare and a string stands unescaped between two fences.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.text.cursor import Steps
from stoker.text.formats.base import CallFormat, ReasoningFormat
from stoker.text.formats.json_calls import dumps
from stoker.text.messages import Message
from stoker.text.reply import ReplyReader
from stoker.text.tools import Schema, ToolUse, inlined

if TYPE_CHECKING:
    from stoker.text.lark import Lark

_OPEN, _CLOSE, _FENCE = "<|tool_call>", "<tool_call|>", '<|"|>'

REASONING = ReasoningFormat("<|channel>", "<channel|>", label="thought\n", ends_at_call=True)


class Gemma(CallFormat):
    sign = _OPEN
    openers = (_OPEN,)
    tokens = (_OPEN, _CLOSE, _FENCE)
    end_tokens = ("<|tool_response>",)

    def read(self, reader: ReplyReader, opener: str) -> Steps[None]:
        cursor = reader.cursor
        name = (yield from cursor.expect("call:")) and (yield from reader.name())
        if name and (yield from cursor.expect("{")):
            reader.call(name)
            if (yield from _read_arguments(reader, name)):
                reader.end_call()
                yield from cursor.expect(_CLOSE)

    def grammar(self, lark: Lark, tools: ToolUse) -> str:
        def rest(name: str) -> str:
            return f"{lark.text(name)} ({' | '.join(_typed(lark, x) for x in lark.objects())})"

        named = lark.each_tool(tools, rest)
        call = lark.rule(f'{lark.markup(_OPEN)} "call:" {named} {lark.markup(_CLOSE)}')
        return f'{call} ("\\n"? {call})*' if tools.parallel else call

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_OPEN}call:{name}{_written(arguments)}{_CLOSE}"

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Text that came before calls gets a message of its own.

        The templates would put it after the results, end the turn there, and open no other.
        """
        adapted: list[Message] = []
        for message in messages:
            if "tool_calls" in message and message["content"]:
                text = dict(message)
                calls = text.pop("tool_calls")
                adapted += (text, {"role": message["role"], "content": "", "tool_calls": calls})
            else:
                adapted.append(message)
        return adapted

    def adapt_schema(self, schema: Schema) -> Schema:
        """The templates show nothing of a `$ref` or an `anyOf`, which Pydantic writes all over."""
        return inlined(schema)


def _read_arguments(reader: ReplyReader, tool: str) -> Steps[bool]:
    """Translate to JSON, up to the closing brace. Returns whether that came."""
    cursor, spell, write = reader.cursor, reader.form.marks.spell, reader.arguments
    containers, found = ["{"], "{"
    while found:
        if found in "{," and containers[-1] == "{":
            yield from cursor.space()
            key, found = yield from reader.key(tool, ":", "}")
            if found == ":":
                write(f"{dumps(spell(key).strip())}: ")
                continue
        else:
            found = yield from cursor.until(_FENCE, *"{}[],", into=write)
        if found == _FENCE:
            write('"')
            found = yield from cursor.until(_FENCE, into=lambda x: write(dumps(spell(x))[1:-1]))
            write('"' if found else "")
            continue
        if found in ("{", "["):
            containers.append(found)
        elif found in ("}", "]"):
            containers.pop()
            if not containers:
                return True
        write(found)
    return False


def _value(lark: Lark, schema: object) -> str:
    def options() -> str:
        return " | ".join(_typed(lark, each) for each in lark.branches(schema))

    return lark.recursive(schema, options)


def _typed(lark: Lark, schema: Schema) -> str:
    def member(key: str | None, value: object) -> str:
        name = r"/[^\s:,{}\[\]<>][^\n:,{}\[\]<>]*/" if key is None else lark.text(key)
        return f'{name} ":" " "? {_value(lark, value)}'

    comma, fence = '"," " "?', lark.markup(_FENCE)
    match schema["type"]:
        case "object":
            return f'"{{" {lark.members(schema, member, comma)} "}}"'
        case "array":
            lark.note_unenforced(schema)
            item = _value(lark, schema.get("items"))
            return f'"[" ({item} ({comma} {item})*)? "]"'
        case "string" if _FENCE in lark.marks.special:
            return f"{fence} {lark.terminal(lark.bare_text(schema, _FENCE), lazy=False)} {fence}"
        case "string":
            rest = f"{lark.bare_text(schema, _FENCE)} {lark.text(_FENCE)}"
            return f"{fence} {lark.terminal(rest, lazy=True)}"
    return lark.json(schema)


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_FENCE}{value}{_FENCE}" if isinstance(value, str) else dumps(value)

"""LFM2 and LFM2.5: `<|tool_call_start|>[f(key="text", flag=True), g()]<|tool_call_end|>`.

The calls are Python's, but some templates escape nothing in an argument that is a string, and the
models copy that. So such a string may hold new lines, and ends at a quote before `,` or `)`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.literals import CONSTANTS, ESCAPE, PythonLiterals, read_escape
from stoker.text.parsers.parser import CallFormat, ReplyParser
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.document import Node
    from stoker.text.structured.schema.writer import Key

_OPEN, _CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
_QUOTES = ("'", '"')
_COMMA = "/, ?/"


class Lfm2(CallFormat):
    """LFM2's tool calls."""

    signature = "List of tools: "  # the earlier templates show no call
    openers = (_OPEN,)
    tokens = (_OPEN, _CLOSE)
    has_tool_role = True

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        cursor = parser.cursor
        goes_on = yield from cursor.expect("[")
        while goes_on:
            yield from cursor.space()
            if not ((name := (yield from parser.name())) and (yield from cursor.take("("))):
                return
            parser.call(name)
            if not (yield from _read_arguments(parser, name)):
                return
            parser.end_call()
            goes_on = yield from cursor.expect(",")
        yield from cursor.expect("]", _CLOSE)

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        literals = PythonLiterals(lark)
        any_text = lark.terminal(" | ".join(map(_loose_string, _QUOTES)), lazy=False)

        def member(key: Key, node: Node) -> str:
            name = lark.bare_key(key, r"/[^\s=()]+/")
            return lark.rule(f'{name} "=" {lark.value(node, literals, any_text)}')

        def function(name: str) -> str:
            return f'{lark.text(f"{name}(")} {lark.each_argument(member, _COMMA)} ")"'

        call = lark.each_tool(tools, function)
        more = f"({_COMMA} {call})*" if tools.parallel else ""
        return f'{lark.markup(_OPEN)} "[" {call} {more} "]" {lark.markup(_CLOSE)}'

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        listed = ", ".join(f"{key}={_written(value)}" for key, value in arguments.items())
        return f"{_OPEN}[{name}({listed})]{_CLOSE}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Some of the templates look for reasoning only under `thinking`."""
        return [x | {"thinking": x["reasoning"]} if "reasoning" in x else x for x in messages]

    def fix_prompt(self, prompt: str, mark: Callable[[str], str]) -> str:
        """The calls of one message are one list, also where they were written one by one."""
        return prompt.replace(f"]{mark(_CLOSE)}\n{mark(_OPEN)}[", ", ")


def _loose_string(quote: str) -> str:
    """A terminal. The lexer is greedy, so it goes on after a quote wherever the reader does."""
    escape = rf"{ESCAPE}|\\[^xuU]"
    return rf"/{quote}([^{quote}\\]|{escape}|{quote}+([^{quote}\\,)]|{escape}))*{quote}+/"


def _read_arguments(parser: ReplyParser, tool: str) -> Steps[bool]:
    """Translate to JSON, up to the closing parenthesis. Returns whether that came."""
    comma = ""
    while not (yield from parser.cursor.expect(")")):
        key, found = yield from parser.key(tool, "=")
        if not found:
            return False
        parser.arguments(f"{comma}{dumps(parser.config.marks.spell(key))}: ")
        if (end := (yield from _read_value(parser))) != ",":
            return bool(end)
        comma = ", "
    return True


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
    ends = [quote + each for each in followers]
    write, spell = parser.arguments, parser.config.marks.spell

    def write_text(text: str) -> None:
        write(dumps(spell(text))[1:-1])

    write('"')
    while (found := (yield from parser.cursor.until(*ends, "\\", into=write_text))) == "\\":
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

"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import call_grammar, dumps, read_call
from stoker.text.parsers.parser import CallFormat, ReplyParser
from stoker.text.parsers.tools import ToolChoice

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    """Tool calls as JSON between `<tool_call>` tags."""

    signature = OPEN
    openers = (OPEN,)
    tokens = (OPEN, CLOSE)

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        if (yield from parser.cursor.expect("{")) and (yield from read_call(parser)):
            yield from parser.cursor.expect(CLOSE)

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        return tagged(lark, f"{lark.markup(OPEN)} SPACE? {call_grammar(lark, tools)}", tools)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{OPEN}\n{dumps({'name': name, 'arguments': arguments})}\n{CLOSE}"


def tagged(lark: Lark, call: str, tools: ToolChoice) -> str:
    """The grammar of calls with their closing tags, of which models may leave out the last."""
    call, close = lark.rule(f"{call} SPACE?"), lark.rule(f'{lark.markup(CLOSE)} "\\n"? "\\n"?')
    lead = '("\\n" | " ")?' if tools.required else ""  # where no text can set the first apart
    more = f"({close} {call})*" if tools.parallel else ""
    return f"{lead} {call} {more} {close}?"

"""Mistral: `[TOOL_CALLS]f[ARGS]{...}` for each call, or in older models one JSON list of calls.

Some models write an id of their own, after `[CALL_ID]` or in the JSON. It is not used.
"""

from __future__ import annotations

import hashlib
import os
import re
from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import call_grammar, dumps, read_arguments, read_call
from stoker.text.parsers.parser import CallFormat, ReasoningFormat, ReplyParser
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = re.compile(r"[0-9A-Za-z]{9}")

REASONING = ReasoningFormat("[THINK]", "[/THINK]", ends_at_call=True)


class Mistral(CallFormat):
    """Mistral's tool calls."""

    signature = _CALLS
    openers = tokens = (_CALLS,)
    later_tokens = (_CALL_ID, _ARGS)

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        cursor = parser.cursor
        if (yield from cursor.expect("[")):
            while (yield from cursor.expect("{")) and (yield from read_call(parser, has_id=True)):
                yield from cursor.expect((",", "]"))
        elif name := (yield from parser.name()):
            if (yield from cursor.take(_ARGS, _CALL_ID)) == _CALL_ID:
                yield from cursor.gather(_ARGS)
            if (yield from cursor.expect("{")):
                yield from read_arguments(parser, name)

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        call_id = f"/{_ID.pattern}/"
        between = lark.rule(f"({lark.markup(_CALL_ID)} {call_id})? {lark.markup(_ARGS)}")
        new = lark.each_tool(tools, lambda x: f"{lark.text(x)} {between}? {lark.json_arguments()}")
        opener, old = lark.markup(_CALLS), call_grammar(lark, tools, call_id=call_id)
        if tools.parallel:
            new, old = f"{new} ({opener} {new})*", f'{old} ("," SPACE? {old})*'
        return f'{opener} ({new} | " "? "[" SPACE? {old} SPACE? "]")'

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_CALLS}{name}{_ARGS}{dumps(arguments)}"

    def new_id(self, prefix: str) -> str:
        return _nine(os.urandom(5).hex())

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Gives each call an id of nine letters and digits, as the templates demand."""
        for message in messages:
            if message["role"] == "tool":
                message["tool_call_id"] = _nine(message.get("tool_call_id"))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**call, "id": _nine(call.get("id"))} for call in calls]
        return messages


def _nine(call_id: object) -> str:
    end = str(call_id)[-9:]
    return end if _ID.fullmatch(end) else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

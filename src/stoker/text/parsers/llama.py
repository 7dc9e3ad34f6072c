"""Llama 3: `{"name": "f", "parameters": {...}}`, perhaps after `<|python_tag|>`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import call_grammar, dumps, read_call
from stoker.text.parsers.parser import CallFormat, ReplyParser
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message, with_single_calls

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

_TAG = "<|python_tag|>"


class Llama(CallFormat):
    """Llama 3's tool calls."""

    signature = "ipython"
    openers = (_TAG, "{")  # without the tag, only a tool's name tells a call from other JSON
    tokens = (_TAG,)
    end_tokens = ("<|eom_id|>",)

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        if opener == _TAG and not (yield from parser.cursor.expect("{")):
            return
        if (yield from read_call(parser)):
            yield from parser.cursor.expect((";", ","))

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        call = call_grammar(lark, tools, may_be_typed=True)
        more = f'((";" | ",")? SPACE? {call})*' if tools.parallel else ""
        return f"({lark.markup(_TAG)} SPACE?)? {call} {more}"

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return dumps({"name": name, "parameters": arguments})

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        return with_single_calls(messages)

"""Llama 3: `{"name": "f", "parameters": {...}}`, perhaps after `<|python_tag|>`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.text.cursor import Steps
from stoker.text.formats.base import CallFormat
from stoker.text.formats.json_calls import call_grammar, dumps, read_call
from stoker.text.messages import Message
from stoker.text.reply import ReplyReader
from stoker.text.tools import ToolUse

if TYPE_CHECKING:
    from stoker.text.lark import Lark

_TAG = "<|python_tag|>"


class Llama(CallFormat):
    sign = "ipython"
    openers = (_TAG, "{")  # without the tag, only a tool's name tells a call from other JSON
    tokens = (_TAG,)
    end_tokens = ("<|eom_id|>",)

    def read(self, reader: ReplyReader, opener: str) -> Steps[None]:
        if opener == _TAG and not (yield from reader.cursor.expect("{")):
            return
        if (yield from read_call(reader)):
            yield from reader.cursor.expect((";", ","))

    def grammar(self, lark: Lark, tools: ToolUse) -> str:
        call = call_grammar(lark, tools, may_be_typed=True)
        more = f'((";" | ",")? SPACE? {call})*' if tools.parallel else ""
        return f"({lark.markup(_TAG)} SPACE?)? {call} {more}"

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return dumps({"name": name, "parameters": arguments})

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The templates refuse a message with several calls, so each goes before its result."""
        adapted: list[Message] = []
        waiting: dict[object, Message] = {}  # calls whose results have not come, by id
        for message in messages:
            if message["role"] != "tool":
                adapted += waiting.values()
                waiting = {}
                for index, call in enumerate(message.get("tool_calls", ())):
                    key = str(call.get("id"))
                    waiting[index if key in waiting else key] = message | {"tool_calls": [call]}
            elif waiting:
                key = str(message.get("tool_call_id"))
                adapted.append(waiting.pop(key if key in waiting else next(iter(waiting))))
            if message["role"] == "tool" or "tool_calls" not in message:
                adapted.append(message)
        return [*adapted, *waiting.values()]

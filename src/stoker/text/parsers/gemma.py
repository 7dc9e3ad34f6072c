"""Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,list:[1,true]}<tool_call|>`.

The arguments are JSON, but that keys are bare and a string stands unescaped between two fences.
The earlier templates write null as `None`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.literals import CONSTANTS
from stoker.text.parsers.parser import CallFormat, ReasoningFormat, ReplyParser
from stoker.text.parsers.tools import Schema, ToolChoice, inlined
from stoker.text.templates.messages import Message

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.forms import Text
    from stoker.text.structured.schema.writer import Key

_OPEN, _CLOSE, _FENCE = "<|tool_call>", "<tool_call|>", '<|"|>'
_TURN, _TURN_END, _RESULT_END = "<|turn>", "<turn|>\n", "<tool_response|>"

REASONING = ReasoningFormat("<|channel>", "<channel|>", label="thought\n", ends_at_call=True)


class Gemma(CallFormat):
    """Gemma 4's tool calls."""

    signature = _OPEN
    openers = (_OPEN,)
    tokens = (_OPEN, _CLOSE, _FENCE)
    end_tokens = ("<|tool_response>",)

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        cursor = parser.cursor
        name = (yield from cursor.expect("call:")) and (yield from parser.name())
        if name and (yield from cursor.expect("{")):
            parser.call(name)
            if (yield from _read_arguments(parser, name)):
                parser.end_call()
                yield from cursor.expect(_CLOSE)

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        def rest(name: str) -> str:
            return f"{lark.text(name)} {lark.arguments(_Values(lark))}"

        named = lark.each_tool(tools, rest)
        call = lark.rule(f'{lark.markup(_OPEN)} "call:" {named} {lark.markup(_CLOSE)}')
        return f'{call} ("\\n"? {call})*' if tools.parallel else call

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_OPEN}call:{name}{_written(arguments)}{_CLOSE}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Text that came before calls gets a message of its own, and `fix_prompt` joins the two.

        The templates would put it after the results, end the turn there, and open no other.
        The reasoning stays with the calls, as the earlier ones show it nowhere else.
        """
        adapted: list[Message] = []
        for message in messages:
            if "tool_calls" in message and message["content"]:
                text = {"role": message["role"], "content": message["content"]}
                adapted += (text, message | {"content": ""})
            else:
                adapted.append(message)
        return adapted

    def fix_prompt(self, prompt: str, mark: Callable[[str], str]) -> str:
        """The earlier templates end the model's turn after each text, and go on outside of any."""
        turn_start, turn_end, result_end = map(mark, (_TURN, _TURN_END, _RESULT_END))
        call, channel = mark(_OPEN), mark(REASONING.opener)
        turns = prompt.split(turn_start)
        for index, turn in enumerate(turns):
            role, line_end, body = turn.partition("\n")
            if role == "model":
                end = turn_end if body.endswith(turn_end) else ""
                steps = body.replace(turn_end, "").split(result_end)
                body = result_end.join(_thought_first(each, call, channel) for each in steps)
                turns[index] = role + line_end + body + end
        return turn_start.join(turns)

    def adapt_schema(self, schema: Schema) -> Schema:
        """The templates show nothing of a `$ref` or an `anyOf`, which Pydantic writes all over."""
        return inlined(schema)


def _thought_first(step: str, call: str, channel: str) -> str:
    """Reorders rendered text, reasoning and calls, so that the reasoning comes first."""
    said, opener, calls = step.partition(call)
    text, channel, thought = said.partition(channel)
    return channel + thought + text + opener + calls if opener and text else step


def _read_arguments(parser: ReplyParser, tool: str) -> Steps[bool]:
    """Translate to JSON, up to the closing brace. Returns whether that came."""
    cursor, spell, write = parser.cursor, parser.config.marks.spell, parser.arguments
    containers, found = ["{"], "{"
    while found:
        if found in ("{", ",") and containers[-1] == "{":
            yield from cursor.space()
            key, found = yield from parser.key(tool, ":", "}")
            if found == ":":
                write(f"{dumps(spell(key).strip())}: ")
                continue
        else:
            found = yield from cursor.until(_FENCE, *CONSTANTS, *"{}[],", into=write)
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
        write(CONSTANTS.get(found, found))
    return False


class _Values:
    """The `Spelling` of Gemma's argument values in a grammar."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def key(self, key: Key) -> str:
        return self._lark.bare_key(key, r"/[^\s:,{}\[\]<>]([^\n:,{}\[\]<>]*[^\s:,{}\[\]<>])?/")

    def string(self, text: Text) -> str:
        lark = self._lark
        fence, bare = lark.markup(_FENCE), lark.bare_text(text, _FENCE)
        if _FENCE in lark.marks.special:
            return f"{fence} {lark.terminal(bare, lazy=False)} {fence}"
        return f"{fence} {lark.terminal(f'{bare} {lark.text(_FENCE)}', lazy=True)}"

    def constants(self, value: bool | None) -> list[str]:
        return [dumps(value), repr(value)]


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_FENCE}{value}{_FENCE}" if isinstance(value, str) else dumps(value)

"""gpt-oss: a reply is a run of messages, whose headers say which are reasoning and which calls.

`<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`, or at
the end `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps, read_arguments
from stoker.text.parsers.parser import CallFormat, Phase, ReasoningFormat, ReplyParser
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message, joined, with_single_calls

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _TO = "<|constrain|>", "to="
_CALL_HEADER = f"{CHANNEL}commentary {_TO}"


def _read_reply(parser: ReplyParser) -> Steps[None]:
    if parser.phase is Phase.START:
        yield from _read_header(parser)
    while True:
        is_thinking = parser.phase is Phase.THINKING
        write = parser.reasoning if is_thinking else parser.content
        if not (yield from parser.cursor.until(END, into=write)):
            return
        if is_thinking:
            parser.end_reasoning()
        yield from _read_header(parser)


def _read_header(parser: ReplyParser) -> Steps[None]:
    """Reads a message's header, and its call if it is one. Text with no header is content."""
    cursor, openers, header = parser.cursor, parser.config.openers, ""
    yield from cursor.space()
    end = yield from cursor.take(START, CHANNEL, *openers)
    if end in (START, CHANNEL):
        header, end = yield from cursor.gather(MESSAGE, *openers)
    if end == _TO:
        parser.enter(Phase.CALLS, parser.config.marks.mark(_CALL_HEADER))
        yield from parser.config.calls.read(parser, end)
    else:
        parser.enter(Phase.THINKING if "analysis" in header else Phase.ANSWER)


REASONING = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}",
    END,
    next_turn=f"{START}assistant",
    answer_header=f"{CHANNEL}final{MESSAGE}",
    read_reply=_read_reply,
)


class Harmony(CallFormat):
    """Tool calls in the harmony format."""

    signature = CHANNEL
    openers = (_TO,)
    tokens = (START, CHANNEL, MESSAGE, END, _CONSTRAIN)
    end_tokens = ("<|return|>", "<|call|>")
    framing = REASONING

    def __init__(self, *, is_parallel: bool = False) -> None:
        """gpt-oss ends its reply with a call. Other models in its format go on to the next."""
        self._is_parallel = is_parallel

    def read(self, parser: ReplyParser, opener: str) -> Steps[None]:
        """A recipient that is no function gets no call, and its message is content."""
        cursor = parser.cursor
        name = (yield from cursor.take("functions.")) and (yield from parser.name())
        yield from cursor.gather(MESSAGE)
        if name and (yield from cursor.expect("{")):
            yield from read_arguments(parser, name)
            if not self._is_parallel:
                yield from cursor.until(into=parser.content)

    def grammar(self, lark: Lark, tools: ToolChoice) -> str:
        channel = f'({lark.markup(CHANNEL)} ("commentary" | "analysis"))?'
        kind = f'" "? (({lark.markup(_CONSTRAIN)} " "?)? "json")?'
        header = lark.rule(f"{channel} {kind} {lark.markup(MESSAGE)}")
        named = lark.each_tool(tools, lambda x: f"{lark.text(x)} {header} {lark.json_arguments()}")
        call = lark.rule(f'({lark.markup(CHANNEL)} "commentary")? " {_TO}" "functions." {named}')
        if self._is_parallel and tools.parallel:
            return f"{call} ({lark.markup(END + REASONING.next_turn)} {call})*"
        return call

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_CALL_HEADER}functions.{name} {_CONSTRAIN}json{MESSAGE}{dumps(arguments)}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """The templates know reasoning as `thinking`, and refuse it beside a call's text."""
        messages = [_with_thinking(each) for each in messages]
        return messages if self._is_parallel else with_single_calls(messages)


def _with_thinking(message: Message) -> Message:
    if "tool_calls" not in message or not (reasoning := message.get("reasoning")):
        return message
    key = "content" if message["content"] else "thinking"
    return message | {key: joined(reasoning, message["content"])}


VARIETIES = (Harmony(), Harmony(is_parallel=True))

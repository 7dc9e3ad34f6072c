"""Replies that are a run of messages, whose headers say which are reasoning and which are calls.

gpt-oss names a channel: `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>`.
Muse names a recipient: ` to=self<|message|>...<|eom|><|start|>assistant to=user<|message|>`.
"""

from __future__ import annotations

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.parser import Phase, ReplyParser

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, TO = "<|constrain|>", " to="


def read_messages(parser: ReplyParser, listeners: tuple[str, ...] = ()) -> Steps[None]:
    """Reads a whole reply. `listeners` are the recipients that are no tools."""
    framing = parser.config.reasoning
    assert framing is not None
    if parser.phase is Phase.START:
        yield from _read_header(parser, listeners)
    while True:
        is_thinking = parser.phase is Phase.THINKING
        write = parser.reasoning if is_thinking else parser.content
        if not (yield from parser.cursor.until(framing.closer, framing.next_turn, into=write)):
            return
        if is_thinking:
            parser.end_reasoning()
        yield from _read_header(parser, listeners)


def _read_header(parser: ReplyParser, listeners: tuple[str, ...]) -> Steps[None]:
    """Reads a message's header, and its call if it is one. Text with no header is content."""
    cursor, marks, header = parser.cursor, parser.config.marks, ""
    to = [TO] if listeners or parser.config.tools.schemas else []
    if not (end := (yield from cursor.take(*to))):
        yield from cursor.space()
        end = yield from cursor.take(START, CHANNEL, MESSAGE)
    if end in (START, CHANNEL):
        header, end = yield from cursor.gather(MESSAGE, *to)
    if end == TO:
        cursor.record = []
        header = yield from cursor.take(*(each + MESSAGE for each in listeners))
        if not header:
            parser.enter(Phase.CALLS, TO)
            yield from parser.read_calls(TO)
            if cursor.record is None:  # the calls end a reply
                yield from cursor.until(into=parser.content)
                return
            if marks.mark(MESSAGE) not in "".join(cursor.record):  # no tool's: it is content
                yield from cursor.gather(MESSAGE)
        cursor.record = None
    is_thought = "analysis" in header or header == f"self{MESSAGE}"
    parser.enter(Phase.THINKING if is_thought else Phase.ANSWER)

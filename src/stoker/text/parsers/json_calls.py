"""What the formats share that write a call as JSON: `{"name": ..., "arguments": {...}}`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.tools import ToolChoice

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

_KEYS = ('"arguments"', '"parameters"')


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_call(parser: ReplyParser, *, has_id: bool = False) -> Steps[bool]:
    """Reads a call from after its opening brace. Returns whether it was a call."""
    cursor = parser.cursor
    typed = yield from cursor.expect('"type"')
    if typed and not (yield from cursor.expect(":", '"function"', ",")):
        return False
    name = (yield from cursor.expect('"name"', ":", '"')) and (yield from parser.name())
    if not name or not (yield from cursor.take('"')):
        return False
    parser.bind()
    if not (yield from cursor.expect(",", _KEYS, ":", "{")):
        return False
    yield from read_arguments(parser, name)
    if has_id and (yield from cursor.expect(",", '"id"', ":", '"')):
        yield from cursor.gather('"')
    yield from cursor.expect("}")
    return True


def read_arguments(parser: ReplyParser, name: str) -> Steps[None]:
    """Reads arguments from after their opening brace. Within them no marker means anything."""
    cursor, write, depth = parser.cursor, parser.arguments, 0
    parser.call(name)
    while found := (yield from cursor.until("{", "}", '"', into=write)):
        if found == "}" and not depth:
            parser.end_call()
            return
        write(found)
        depth += (found == "{") - (found == "}")
        if found == '"':
            while (end := (yield from cursor.until('"', "\\", into=write))) == "\\":
                write(end)
                write((yield from cursor.take('"', "\\")))
            write(end)


def call_grammar(
    lark: Lark, tools: ToolChoice, *, may_be_typed: bool = False, call_id: str = ""
) -> str:
    """The grammar of one call. `call_id` is that of an id that may follow the arguments."""
    opener, colon, comma, closer = map(lark.punctuation, "{:,}")

    def key(*options: str) -> str:
        return f"({' | '.join(map(lark.text, options))}) {colon}"

    def rest(name: str) -> str:
        return f"{lark.text(dumps(name))} {comma} {key(*_KEYS)} {lark.json_arguments()}"

    typed = f"({key(dumps('type'))} {lark.text(dumps('function'))} {comma})?"
    head = f"{typed if may_be_typed else ''} {key(dumps('name'))}"
    quote = lark.text('"')
    tail = call_id and f"({comma} {key(dumps('id'))} {quote} {call_id} {quote})?"
    return lark.rule(f"{opener} {head} {lark.each_tool(tools, rest)} {tail} {closer}")

"""Arguments as a JSON object."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.syntax import Arguments

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class JsonArguments(Arguments):
    """`{"key": "text"}`. Within it no marker means anything."""

    opener = "{"

    def translate(self, parser: ReplyParser) -> Steps[bool]:
        cursor, write, depth = parser.cursor, parser.arguments, 0
        while found := (yield from cursor.until("{", "}", '"', into=write)):
            if found == "}" and not depth:
                return True
            write(found)
            depth += (found == "{") - (found == "}")
            if found == '"':
                while (end := (yield from cursor.until('"', "\\", into=write))) == "\\":
                    write(end)
                    write((yield from cursor.take('"', "\\")))
                write(end)
        return False

    def grammar(self, lark: Lark) -> str:
        return lark.json_arguments()

    def written(self, arguments: dict[str, Any]) -> str:
        return dumps(arguments)

"""Arguments as Gemma writes them: nested as JSON is, with bare keys and strings between fences."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.json_calls import dumps
from stoker.text.parsers.literals import CONSTANTS
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.syntax import Arguments

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark
    from stoker.text.structured.schema.forms import Text
    from stoker.text.structured.schema.writer import Key


class Fenced(Arguments):
    """`{key:<|"|>text<|"|>,list:[1,true]}`."""

    opener = "{"

    def __init__(self, fence: str) -> None:
        self._fence = fence
        self.literals = (fence,)

    def translate(self, parser: ReplyParser) -> Steps[bool]:
        cursor, write, fence = parser.cursor, parser.arguments, self._fence
        containers, found = ["{"], "{"
        while found:
            if found in ("{", ",") and containers[-1] == "{":
                yield from cursor.space()
                key, found = yield from parser.key(":", "}")
                if found == ":":
                    write(f"{dumps(key.strip())}: ")
                    continue
            else:
                found = yield from cursor.until(fence, *CONSTANTS, *"{}[],", into=write)
            if found == fence:
                found = yield from parser.bare_string(fence)
                continue
            if found in ("{", "["):
                containers.append(found)
            elif found in ("}", "]"):
                containers.pop()
                if not containers:
                    return True
            write(CONSTANTS.get(found, found))
        return False

    def grammar(self, lark: Lark) -> str:
        return lark.arguments(_Values(lark, self._fence))

    def written(self, arguments: object) -> str:
        match arguments:
            case dict():
                members = (f"{key}:{self.written(each)}" for key, each in arguments.items())
                return "{" + ",".join(members) + "}"
            case list():
                return f"[{','.join(map(self.written, arguments))}]"
            case str():
                return self._fence + arguments + self._fence
        return dumps(arguments)


class _Values:
    """The `Spelling` of such values in a grammar."""

    def __init__(self, lark: Lark, fence: str) -> None:
        self._lark, self._fence = lark, fence

    def key(self, key: Key) -> str:
        return self._lark.bare_key(key, r"/[^\s:,{}\[\]<>]([^\n:,{}\[\]<>]*[^\s:,{}\[\]<>])?/")

    def string(self, text: Text) -> str:
        lark, fence = self._lark, self._fence
        return f"{lark.markup(fence)} {lark.ended(lark.bare_text(text, fence), fence)}"

    def constants(self, value: bool | None) -> list[str]:
        return [dumps(value), repr(value)]

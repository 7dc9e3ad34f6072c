"""The parts of which the syntax of a format of calls is made. Each reads, writes and binds itself.

A syntax is given as the model writes it: a string, a `Part`, or a tuple of those in a row. In a
string, `$name` is the tool's name and new lines are a `Gap`, and one that is only a mark of JSON's
is `Punctuation`. A reader never goes back, so it chooses a way by the next text alone.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from stoker.text.parsers.cursor import Steps
from stoker.text.parsers.parser import Call, Part, ReplyParser

if TYPE_CHECKING:
    from stoker.text.parsers.lark import Lark

Syntax: TypeAlias = "str | Part | tuple[Syntax, ...]"

_NAME = "$name"


class Text(Part):
    """Fixed text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.literals = (text,)

    def firsts(self, names: Collection[str]) -> list[str]:
        return [self._text]

    def read(self, parser: ReplyParser) -> Steps[bool]:
        return bool((yield from parser.cursor.take(self._text)))

    def grammar(self, lark: Lark) -> str:
        return lark.markup(self._text)

    def write(self, calls: Sequence[Call]) -> str:
        return self._text


class Punctuation(Text):
    """A bracket, comma or colon, with the white space that JSON allows around it."""

    def __init__(self, written: str) -> None:
        super().__init__(written.strip())
        self._written = written

    def read(self, parser: ReplyParser) -> Steps[bool]:
        found = yield from parser.cursor.expect(self._text)
        if found and self._text not in "}]":
            yield from parser.cursor.space()
        return found

    def grammar(self, lark: Lark) -> str:
        return lark.punctuation(self._text)

    def write(self, calls: Sequence[Call]) -> str:
        return self._written


class Gap(Text):
    """White space, which a model may leave out or write otherwise."""

    def firsts(self, names: Collection[str]) -> list[str]:
        return [""]

    def read(self, parser: ReplyParser) -> Steps[bool]:
        yield from parser.cursor.space()
        return True

    def grammar(self, lark: Lark) -> str:
        return "GAP?"


class Id(Text):
    """An id that the model gives its call. It is not used."""

    _LETTER = "[0-9A-Za-z_:-]"
    _RUN = re.compile(f"{_LETTER}*")

    def read(self, parser: ReplyParser) -> Steps[bool]:
        return bool((yield from parser.cursor.run(self._RUN)))

    def grammar(self, lark: Lark) -> str:
        return f"/{self._LETTER}{{1,40}}/"


SPACE, ID = Gap(""), Id("0")


class Name(Part):
    """A tool's name, within fixed text."""

    def __init__(self, text: str) -> None:
        self._before, self._after = self.literals = tuple(text.split(_NAME))

    def firsts(self, names: Collection[str]) -> list[str]:
        return [self._before] if self._before else [*names]

    def read(self, parser: ReplyParser) -> Steps[bool]:
        cursor = parser.cursor
        if (yield from cursor.take(self._before)) != self._before:
            return False
        parser.tool = yield from cursor.take(*parser.config.tools.schemas)
        if not parser.tool or (yield from cursor.take(self._after)) != self._after:
            return False
        if self._after:
            parser.bind()
        return True

    def grammar(self, lark: Lark) -> str:
        return lark.markup(self._before + lark.tool + self._after)

    def write(self, calls: Sequence[Call]) -> str:
        return self._before + calls[0][0] + self._after


class Arguments(Part):
    """A call's arguments in some notation, which its reader translates to JSON as they come."""

    opener = ""

    def firsts(self, names: Collection[str]) -> list[str]:
        return [self.opener]

    def read(self, parser: ReplyParser) -> Steps[bool]:
        if (yield from parser.cursor.take(self.opener)) != self.opener:
            return False
        parser.bind()
        parser.call()
        if is_complete := (yield from self.translate(parser)):
            parser.end_call()
        return is_complete

    def write(self, calls: Sequence[Call]) -> str:
        return self.written(calls[0][1])

    @abstractmethod
    def translate(self, parser: ReplyParser) -> Steps[bool]:
        """Reads on from the opener, and writes what stands within JSON's braces."""

    @abstractmethod
    def written(self, arguments: dict[str, Any]) -> str: ...


class Series(Part):
    """Parts in a row."""

    def __init__(self, *syntax: Syntax) -> None:
        self._parts = [*_parts_of(syntax)]
        self.literals = tuple(x for part in self._parts for x in part.literals)

    def firsts(self, names: Collection[str]) -> list[str]:
        found: list[str] = []
        for part in self._parts:
            found += filter(None, own := part.firsts(names))
            if all(own):
                return found
        return [*found, ""]

    def read(self, parser: ReplyParser) -> Steps[bool]:
        for part in self._parts:
            if not (yield from part.read(parser)):
                return False
        return True

    def grammar(self, lark: Lark) -> str:
        """Each tool has its own rule for all from its name to its arguments."""

        def joined(parts: list[Part]) -> str:
            return " ".join(part.grammar(lark) for part in parts)

        parts = self._parts
        if not (own := [at for at, x in enumerate(parts) if isinstance(x, Name | Arguments)]):
            return joined(parts)
        start, end = own[0], own[-1] + 1
        tools = lark.each_tool(lambda: joined(parts[start:end]))
        return f"{joined(parts[:start])} {tools} {joined(parts[end:])}"

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(part.write(calls) for part in self._parts)


class Either(Part):
    """One of some options, of which the first is written. "" makes them optional."""

    def __init__(self, *options: Syntax) -> None:
        self._options = [*map(Series, options)]
        self.literals = tuple(x for each in self._options for x in each.literals)

    def firsts(self, names: Collection[str]) -> list[str]:
        return [x for each in self._options for x in each.firsts(names)]

    def read(self, parser: ReplyParser) -> Steps[bool]:
        names = parser.config.tools.schemas
        ways = {x: each for each in self._options for x in each.firsts(names)}
        way = ways.get((yield from _next_of(parser, ways)))
        return way is not None and (yield from way.read(parser))

    def grammar(self, lark: Lark) -> str:
        options = [each.grammar(lark) for each in self._options]
        return f"({' | '.join(filter(None, options))}){'' if all(options) else '?'}"

    def write(self, calls: Sequence[Call]) -> str:
        return self._options[0].write(calls)


class Each(Part):
    """One or more calls."""

    def __init__(self, *call: Syntax, between: Syntax = "") -> None:
        self._call, self._between = Series(*call), Series(between)
        self._again = Series(self._between, self._call)
        self.literals = self._again.literals

    def firsts(self, names: Collection[str]) -> list[str]:
        return self._call.firsts(names)

    def read(self, parser: ReplyParser) -> Steps[bool]:
        signs = self._again.firsts(parser.config.tools.schemas)
        is_read = yield from self._call.read(parser)
        while is_read and (yield from _next_of(parser, signs)):
            is_read = yield from self._again.read(parser)
        return is_read

    def grammar(self, lark: Lark) -> str:
        call = lark.rule(self._call.grammar(lark))
        return f"{call} ({self._between.grammar(lark)} {call})*" if lark.tools.parallel else call

    def write(self, calls: Sequence[Call]) -> str:
        return self._between.write(calls).join(self._call.write([each]) for each in calls)


def _parts_of(syntax: Syntax) -> Iterator[Part]:
    if isinstance(syntax, Part):
        yield syntax
    elif isinstance(syntax, tuple):
        for each in syntax:
            yield from _parts_of(each)
    elif syntax.strip() in [*"{}[],:"]:
        yield Punctuation(syntax)
    else:
        for text in filter(None, re.split("(\n+)", syntax)):
            yield (Gap if "\n" in text else Name if _NAME in text else Text)(text)


def _next_of(parser: ReplyParser, texts: Collection[str]) -> Steps[str]:
    """Which of the texts comes next, at once or after white space."""
    if found := (yield from parser.cursor.peek(*texts)):
        return found
    yield from parser.cursor.space()
    return (yield from parser.cursor.peek(*texts))

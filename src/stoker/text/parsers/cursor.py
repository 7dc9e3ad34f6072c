"""Reading marked text that arrives in pieces, as if it were all there.

In marked text, a marker's token differs from the same characters spelt out.

A parser is a generator that yields when it needs more text. Every step waits until its result is
certain, so where the text was cut changes nothing, and looks back no further than one marker.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

from stoker.text.tokenizer import Tokenizer

Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")

_FIRST = 0xD800  # lone surrogates, which no decoded text holds
_MARK = re.compile("([\ud800-\udbff])")


class MarkerTokens:
    """Stands one character in for each marker that is a token. Other markers stay as spelt."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        ids = {text: token_id for token_id, text in tokenizer.added_tokens.items()}
        tokens = sorted(ids.keys() & set(markers))
        self.of = {marker: chr(_FIRST + index) for index, marker in enumerate(tokens)}
        self.by_token = {ids[marker]: mark for marker, mark in self.of.items()}
        self.special = frozenset(each for each in tokens if ids[each] in tokenizer.special_ids)
        self._token_ids = {mark: token_id for token_id, mark in self.by_token.items()}
        self._spelt = {ord(mark): marker for marker, mark in self.of.items()}
        self._shown = self._spelt | {ord(self.of[marker]): "" for marker in self.special}

    def mark(self, text: str) -> str:
        for marker, mark in self.of.items():
            text = text.replace(marker, mark)
        return text

    def spell(self, text: str, skip_special: bool = False) -> str:
        if text.isascii():
            return text
        return text.translate(self._shown if skip_special else self._spelt)

    def split(self, text: str) -> list[str | int]:
        """Stretches of plain text, and the token ids between them."""
        return [self._token_ids.get(part, part) for part in _MARK.split(text) if part]


class Cursor:
    """A position in streamed text. Its generator methods yield until enough has come."""

    def __init__(self, marks: MarkerTokens) -> None:
        self.ended = False
        self.record: list[str] | None = None  # while it is a list, what is read is added to it
        self._marks = marks.of
        self._text = ""
        self._at = 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def until(self, *markers: str, into: Callable[[str], object]) -> Steps[str]:
        """Hand over the text before the first marker, and pass that. Returns it; "" at the end."""
        marked = tuple(self._marks.get(each, each) for each in markers)
        whole, or_begun = _patterns(marked)
        while True:
            found = (whole if self.ended else or_begun).search(self._text, self._at)
            if text := self._read_to(found.start() if found else len(self._text)):
                into(text)
            if found and found[0] in marked:
                return markers[marked.index(self._read_to(found.end()))]
            if self.ended:
                return ""
            yield

    def gather(self, *markers: str) -> Steps[tuple[str, str]]:
        """The text before the first marker, and the marker."""
        parts: list[str] = []
        marker = yield from self.until(*markers, into=parts.append)
        return "".join(parts), marker

    def take(self, *options: str) -> Steps[str]:
        """Pass the longest of the options that comes next, and return it. "" if none does."""
        marked = {self._marks.get(each, each): each for each in options}
        longest = max(map(len, marked), default=0)
        while True:
            ahead = self._text[self._at : self._at + longest]
            if self.ended or not any(each.startswith(ahead) and each != ahead for each in marked):
                found = max(filter(ahead.startswith, marked), key=len, default="")
                return marked.get(self._read_to(self._at + len(found)), "")
            yield

    def space(self) -> Steps[str]:
        """Pass white space, and return it."""
        parts = []
        while True:
            found = _SPACE.match(self._text, self._at)
            parts.append(self._read_to(found.end() if found else self._at))
            if self.ended or self._at < len(self._text):
                return "".join(parts)
            yield

    def expect(self, *parts: str | tuple[str, ...]) -> Steps[bool]:
        """Pass each part, or one of a tuple, and the white space before it, as far as they come."""
        for part in parts:
            yield from self.space()
            if not (yield from self.take(*((part,) if isinstance(part, str) else part))):
                return False
        return True

    def _read_to(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.record is not None:
            self.record.append(text)
        return text


@lru_cache(maxsize=256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a marker. The other also finds the beginning of one at the end of the text."""
    whole = [re.escape(each) for each in markers] or ["(?!)"]
    begun = [re.escape(each[:size]) + r"\Z" for each in markers for size in range(1, len(each))]
    return re.compile("|".join(whole)), re.compile("|".join(whole + begun))

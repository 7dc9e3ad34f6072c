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
_MARKER = re.compile(r"[^\w\s].+[^\w\s]")


def is_marker(text: str) -> bool:
    """Whether it is a word in punctuation, as a token that gives a reply its structure is."""
    return bool(_MARKER.fullmatch(text))


class MarkerTokens:
    """Stands one character in for each token in a format's markup. The rest stays as spelt."""

    def __init__(self, tokenizer: Tokenizer, markup: Iterable[str]) -> None:
        special_ids = tokenizer.special_ids
        whole, added = "\n".join(markup), tokenizer.added_tokens.items()
        # A special token, such as MiniCPM's `<param`, would be lost as text.
        ids = {
            text: key
            for key, text in added
            if text in whole and (is_marker(text) or (key in special_ids and text[0] == "<"))
        }
        tokens = sorted(ids, key=len, reverse=True)
        self.of = {marker: chr(_FIRST + index) for index, marker in enumerate(tokens)}
        self.by_token = {ids[marker]: mark for marker, mark in self.of.items()}
        self._token_ids = {mark: token_id for token_id, mark in self.by_token.items()}
        self._spelt = {ord(mark): marker for marker, mark in self.of.items()}
        special = (x for key, x in self.by_token.items() if key in special_ids)
        self._shown = self._spelt | dict.fromkeys(map(ord, special), "")

    def mark(self, text: str) -> str:
        if len(text) > 2:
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
        self._mark = marks.mark
        self._text = ""
        self._at = 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def until(self, *markers: str, into: Callable[[str], object]) -> Steps[str]:
        """Hand over the text before the first marker, and pass that. Returns it; "" at the end."""
        marked = tuple(map(self._mark, markers))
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

    def peek(self, *options: str) -> Steps[str]:
        """The longest of the options that comes next. "" if none does."""
        marked = {self._mark(each): each for each in options}
        longest = max(map(len, marked), default=0)
        while True:
            ahead = self._text[self._at : self._at + longest]
            if self.ended or not any(each.startswith(ahead) and each != ahead for each in marked):
                return marked.get(max(filter(ahead.startswith, marked), key=len, default=""), "")
            yield

    def take(self, *options: str) -> Steps[str]:
        """The same, and pass it."""
        found = yield from self.peek(*options)
        self._read_to(self._at + len(self._mark(found)))
        return found

    def back(self, marker: str) -> None:
        """Return to before the marker that was passed last."""
        marked = self._mark(marker)
        if self._at < len(marked):  # it is of an earlier piece
            self._text, self._at = marked + self.rest, 0
        else:
            self._at -= len(marked)

    def run(self, letters: re.Pattern[str]) -> Steps[str]:
        """Pass all that a pattern such as `[a-z]*` matches, and return it."""
        parts = []
        while True:
            found = letters.match(self._text, self._at)
            parts.append(self._read_to(found.end() if found else self._at))
            if self.ended or self._at < len(self._text):
                return "".join(parts)
            yield

    def space(self) -> Steps[str]:
        return self.run(_SPACE)

    def expect(self, text: str) -> Steps[bool]:
        """Pass white space, and then the text if it comes."""
        yield from self.space()
        return bool((yield from self.take(text)))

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

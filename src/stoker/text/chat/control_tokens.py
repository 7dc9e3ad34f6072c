"""The tokens that give a chat its structure, and text that knows where they are meant.

Whoever may write one, such as a template, *marks* it: its first character is swapped for a lone
surrogate, which no valid text holds. A request's text is never touched. So however a template cuts,
joins or quotes that text, it cannot become a mark, and only marks become control tokens.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

VIDEO = "<|video|>"  # Gemma 4's template writes this even where its tokenizer lacks it

_STAND_INS = range(0xD800, 0xDBFF)
_STAND_IN = re.compile(r"[\ud800-\udbfe]")

# Added tokens that are not special are of two kinds. Markers, such as <tool_call>, are words in
# punctuation. The others are vocabulary: words, runs of spaces, and Gemma's tags of HTML.
_MARKER = re.compile(r"[^\w\s▁](?=.*[^\W\d_]).*[^\w\s▁]")
_HTML = re.compile(
    r"</?([abipqsu]|[ou]l|li|em|strong|su[bp]|code|pre|h[1-6r]|br|blockquote|div|span|img|bbox"
    r"|table|caption|t[dhr]|thead|tbody|tfoot|html|head|body|footer|iframe)>"
)


def is_control_token(spelling: str, *, is_special: bool) -> bool:
    """Of an added token."""
    if is_special:
        return bool(spelling.strip())
    return bool(_MARKER.fullmatch(spelling)) and not _HTML.fullmatch(spelling)


class ControlTokens:
    """Their spellings. With none, marking changes nothing, and all text is trusted."""

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        self.spellings = frozenset(spellings)
        self._lengths = sorted({*map(len, self.spellings)}, reverse=True)
        firsts = sorted({each[0] for each in self.spellings})
        self._stand_ins = dict(zip(firsts, map(chr, _STAND_INS), strict=False))
        self._first = re.compile("|".join(map(re.escape, self._stand_ins)) or "(?!)")

    def mark(self, text: str) -> str:
        """With every control token marked. It is slow on long texts: see `Phrases`."""
        end = 0  # of the last token

        def swapped(first: re.Match[str]) -> str:
            nonlocal end
            if first.start() < end or not (token := self._token_at(text, first.start())):
                return first[0]
            end = first.start() + len(token)
            return self._stand_ins[first[0]]

        return self._first.sub(swapped, text)

    def spell(self, marked: str) -> str:
        for first, stand_in in self._stand_ins.items():
            marked = marked.replace(stand_in, first)
        return marked

    def find(self, marked: str) -> Iterator[tuple[int, str]]:
        """The place and the spelling of each marked token. One that was cut apart is text."""
        text = self.spell(marked)
        for stand_in in _STAND_IN.finditer(marked):
            if token := self._token_at(text, stand_in.start()):
                yield stand_in.start(), token

    def _token_at(self, text: str, start: int) -> str | None:
        candidates = (text[start : start + length] for length in self._lengths)
        return next(filter(self.spellings.__contains__, candidates), None)


NONE = ControlTokens()


class Phrases:
    """A few texts whose control tokens are marked wherever they stand, and no others."""

    def __init__(self, controls: ControlTokens, phrases: Collection[str]) -> None:
        self._controls = controls
        self._marked = {each: controls.mark(each) for each in phrases}
        longest_first = sorted(phrases, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mark(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._marked[found[0]], text)

    def swap(self, marked: str) -> str:
        """The phrases that were marked become text, and the others are marked."""
        pieces = re.split(f"({_STAND_IN.pattern})", marked)
        pieces[::2] = map(self.mark, pieces[::2])
        pieces[1::2] = map(self._controls.spell, pieces[1::2])
        return "".join(pieces)


class ChatText(str):
    """A prompt as it reads. `Tokenizer.encode` makes control tokens only of those in `marked`."""

    marked: str  # as long as the text
    controls: ControlTokens

    def __new__(cls, marked: str, controls: ControlTokens) -> ChatText:
        text = super().__new__(cls, controls.spell(marked))
        text.marked, text.controls = marked, controls
        return text

    @property
    def num_marks(self) -> int:
        return len(_STAND_IN.findall(self.marked))

    def __getitem__(self, key: SupportsIndex | slice) -> ChatText:
        return ChatText(self.marked[key], self.controls)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy of JSON-like data with each string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_texts(change, key): map_texts(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, each) for each in value]
    return value

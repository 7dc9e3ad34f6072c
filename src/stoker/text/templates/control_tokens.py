"""The tokens that give a chat its structure, and text that knows where they are meant.

Whoever may write one, such as a template, *marks* it: its first character is swapped for a lone
surrogate, which no valid text holds. A request's text is never touched. So however a template cuts,
joins or quotes that text, it cannot become a mark, and only marks become control tokens.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import tokenizers
from tokenizers import AddedToken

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
    """Whether an added token gives a chat its structure, or is ordinary vocabulary."""
    if is_special:
        return bool(spelling.strip())
    return bool(_MARKER.fullmatch(spelling)) and not _HTML.fullmatch(spelling)


class ControlTokens:
    """The set of a tokenizer's control tokens. With none, all text is trusted."""

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        self.spellings = frozenset(spellings)
        self._lengths = sorted({*map(len, self.spellings)}, reverse=True)
        firsts = sorted({each[0] for each in self.spellings})
        self._stand_ins = dict(zip(firsts, map(chr, _STAND_INS), strict=False))
        self._first = re.compile("|".join(map(re.escape, self._stand_ins)) or "(?!)")

    def mark(self, text: str) -> str:
        """The text with every control token marked. It is slow on long texts: see `Phrases`."""
        end = 0  # of the last token

        def swapped(first: re.Match[str]) -> str:
            nonlocal end
            if first.start() < end or not (token := self._token_at(text, first.start())):
                return first[0]
            end = first.start() + len(token)
            return self._stand_ins[first[0]]

        return self._first.sub(swapped, text)

    def spell(self, marked: str) -> str:
        """Marked text as it reads."""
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
        """Unmarks the phrases that are marked, and marks the others."""
        pieces = re.split(f"({_STAND_IN.pattern})", marked)
        pieces[::2] = map(self.mark, pieces[::2])
        pieces[1::2] = map(self._controls.spell, pieces[1::2])
        return "".join(pieces)


class ChatText(str):
    """A rendered prompt that knows which control tokens in it are meant as tokens.

    `Tokenizer.encode` makes control tokens only of those in `marked`.
    """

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


_UNKNOWN = "\U0010fffd"  # no vocabulary has it


class ChatEncoder:
    """Tokenizes a chat in which a request has spelt a control token, which must stay text.

    It is a copy of the tokenizer in which control tokens have names that no request can guess. It
    shares the model and every stage, so the text around a token is read as ever, and the spelling
    of a token as if there were no such token.
    """

    def __init__(self, backend: tokenizers.Tokenizer, controls: ControlTokens) -> None:
        self._twin = twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        secret = os.urandom(16).hex()
        self._names = {
            token.content: f"<{secret}{key}>"
            for key, token in added.items()
            if token.content in controls.spellings
        }
        renamed = {key: self._renamed(token) for key, token in added.items()}
        twin.add_tokens(list(renamed.values()))
        self._ids = {twin.token_to_id(token.content): key for key, token in renamed.items()}
        # A vocabulary may hold a control token as a piece too, which the model then finds in text.
        self._pieces = {twin.model.token_to_id(each): each for each in self._names}

    def encode(self, text: ChatText) -> list[int]:
        """The text's token ids, without those that the tokenizer lays around a text."""
        found = self._twin.encode_batch_fast(["".join(self._with_names(text))])[0].ids
        ids: list[int] = []
        for each in found:
            ids += self._spelt(each) if each in self._pieces else [self._ids.get(each, each)]
        return ids

    def _spelt(self, token_id: int) -> list[int]:
        """A token spelt a letter at a time, unless it stands for an unknown character."""
        tokenize = self._twin.model.tokenize
        if [each.id for each in tokenize(_UNKNOWN)] == [token_id]:
            return [token_id]
        return [each.id for letter in self._pieces[token_id] for each in tokenize(letter)]

    def _with_names(self, text: ChatText) -> Iterator[str]:
        plain, end = str(text), 0
        for start, spelling in text.controls.find(text.marked):
            if start >= end and spelling in self._names:
                yield from (plain[end:start], self._names[spelling])
                end = start + len(spelling)
        yield plain[end:]

    def _renamed(self, token: AddedToken) -> AddedToken:
        if token.content not in self._names:
            return token
        name = self._names[token.content]
        return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

"""Marked text: output in which a marker's token differs from the same characters spelt out."""

from __future__ import annotations

import re
from collections.abc import Iterable

from stoker.text.tokenizer import Tokenizer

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

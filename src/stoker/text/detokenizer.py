"""Turning tokens into text one at a time, at a cost that does not grow with the text."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence

from stoker.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_OPEN_BYTES = 3  # of an unfinished character, and so the most tokens that it can span


class Detokenizer:
    """Decodes the continuation of a prompt: a leading space stays, and characters come whole."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        marks: Mapping[int, str] | None = None,  # what to write for some tokens instead
    ) -> None:
        self._marks: Mapping[int, str] = {}
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._joins_added = not (skip_special_tokens or spaces_between_special_tokens)
        self._after_added = False
        self._utf8 = _Utf8Decoder("replace")
        self._at_start = all(each in self._skipped for each in prompt_token_ids)
        for token_id in prompt_token_ids[-_MAX_OPEN_BYTES:]:
            self.push(token_id)
        # A character that the prompt leaves open is the output's only if the output goes on.
        self._has_output = False
        self._marks = marks or {}

    def push(self, token_id: int) -> str:
        """The text that this token completes."""
        if token_id in self._marks:
            self._has_output = True
            return self.flush() + self._marks[token_id]
        if token_id in self._skipped:
            return ""
        piece = self._tokenizer.token_bytes(token_id)
        if self._at_start and piece:
            self._at_start = False
            if piece.startswith(b" "):  # sentencepiece drops the space that opens a text
                alone = self._tokenizer.decode([token_id])
                piece = piece if "\ufffd" in alone else alone.encode()
        if self._joins_added:
            added = self._tokenizer.added_tokens.get(token_id)
            if added is not None and self._after_added:
                piece = added.encode()
            self._after_added = added is not None
        self._has_output = True
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """A replacement mark, if the tokens end in the middle of a character."""
        return self._utf8.decode(b"", final=True) if self._has_output else ""

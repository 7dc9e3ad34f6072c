"""Incremental detokenization and stop strings, at a cost that does not grow with the text."""

from __future__ import annotations

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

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


class StopStrings:
    """Matches stop strings in streamed text, and withholds only what may grow into one.

    The match that ends first wins, and of those the longest. A character costs a few binary
    searches, however many stop strings there are. A copy shares the sorted tables.
    """

    def __init__(self, stops: Iterable[str], *, keep_match: bool) -> None:
        self._keep_match = keep_match
        self._stops = sorted(stops)
        # Reversed, and none begins with another: so only one can fit, the last that sorts below.
        self._endings: list[str] = []
        for ending in sorted(stop[::-1] for stop in self._stops):
            if not (self._endings and ending.startswith(self._endings[-1])):
                self._endings.append(ending)
        self._last_characters = {ending[0] for ending in self._endings}
        self._tail = ""  # where a match may have begun; already released if matches are kept

    def push(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """Returns the text to release, and the stop string that ends in `text`, if `armed`."""
        if not self._stops:
            return text, None
        seen = len(self._tail)
        window = self._tail + text
        start = 0  # no match begins before it
        for end, character in enumerate(text, seen + 1):
            if armed and character in self._last_characters and self._ends(window[start:end]):
                stop = max(filter(window[start:end].endswith, self._stops), key=len)
                self._tail = ""
                return window[seen:end] if self._keep_match else window[: end - len(stop)], stop
            while start < end and not self._begins(window[start:end]):
                start += 1
        self._tail = window[start:]
        return text if self._keep_match else window[:start], None

    def flush(self) -> str:
        """The text that was withheld, now that no more will come."""
        return "" if self._keep_match else self._tail

    def _begins(self, text: str) -> bool:
        """Whether a longer stop string begins with the text."""
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)

    def _ends(self, text: str) -> bool:
        """Whether the text ends with a stop string."""
        backwards = text[::-1]
        after = bisect_right(self._endings, backwards)
        return after > 0 and backwards.startswith(self._endings[after - 1])

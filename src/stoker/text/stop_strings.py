"""Finding stop strings in text that arrives in pieces."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable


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

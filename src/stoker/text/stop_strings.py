"""Finding stop strings in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class StopStrings:
    """Releases only text that no later match can cut. The match that ends first wins."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._overlap = max(map(len, stops), default=1) - 1
        self._tail = ""  # where a match may have begun; already released if matches are kept

    def push(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """Returns the text to release, and the stop string that ends in `text`, if `armed`."""
        if not self._stops:
            return text, None
        seen = len(self._tail)
        window = self._tail + text
        if armed and (found := self._first_match(window, seen)):
            end, start, stop = found
            self._tail = ""
            return window[seen:end] if self._keep_match else window[:start], stop
        safe = max(0, len(window) - self._overlap)
        self._tail = window[safe:]
        return text if self._keep_match else window[:safe], None

    def flush(self) -> str:
        """The text that was withheld, now that no more will come."""
        return "" if self._keep_match else self._tail

    def _first_match(self, window: str, seen: int) -> tuple[int, int, str] | None:
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := window.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        return min(matches) if matches else None

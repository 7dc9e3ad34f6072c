"""Choosing and ordering the logprobs of one position for a reply."""

from __future__ import annotations

from stoker.outputs import Logprob, PositionLogprobs

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def floored(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)


def best(position: PositionLogprobs, count: int) -> PositionLogprobs:
    """The token at the position, and the `count` best (-1 for all) or the named ones."""
    if count == -1:
        return position
    chosen = next(iter(position))
    entries = position.items()
    return {key: each for key, each in entries if key == chosen or (each.rank or 0) <= count}


def ranked(position: PositionLogprobs) -> list[tuple[int, Logprob]]:
    """The entries with the likeliest first. A position itself begins with its own token."""
    return sorted(position.items(), key=lambda each: (-each[1].logprob, each[1].rank or 0))

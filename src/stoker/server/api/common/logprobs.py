"""Choosing and ordering the logprobs of one position for a reply."""

from __future__ import annotations

from stoker.outputs import Logprob, PositionLogprobs
from stoker.server.api.common import Json
from stoker.text.tokenizer import Tokenizer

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


def token_logprobs(
    position: PositionLogprobs, tokenizer: Tokenizer, count: int | None, *, as_ids: bool = False
) -> Json:
    """A position as chat APIs write it: its token, with the `count` best (None for all)."""

    def written(token_id: int, entry: Logprob) -> Json:
        text = f"token_id:{token_id}" if as_ids else tokenizer.token_text(token_id)
        spelling = list(tokenizer.token_bytes(token_id))
        return {"token": text, "logprob": floored(entry), "bytes": spelling}

    top = [written(*each) for each in ranked(position)[:count]]
    return written(*next(iter(position.items()))) | {"top_logprobs": top}

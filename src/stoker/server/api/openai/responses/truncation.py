"""`truncation: "auto"`: a conversation that is too long loses its oldest turns."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

from stoker.server.api.common import Json


def truncated(messages: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """The longest end of a conversation that fits, or else the shortest.

    The system message and the user's last one stay. Whole turns go first, and then the rounds of
    the last turn, so that no call is parted from its result.
    """
    roles = [each["role"] for each in messages]
    if "user" not in roles or fits(messages):
        return messages
    turns = [index for index, role in enumerate(roles) if role == "user"]
    rounds = [index for index in range(turns[-1] + 2, len(roles)) if roles[index] == "assistant"]
    system = messages[:1] if roles[0] == "system" else []

    def kept_from(start: int) -> list[Json]:
        question = [messages[turns[-1]]] if start > turns[-1] else []
        return [*system, *question, *messages[start:]]

    starts = turns + rounds
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(kept_from(at)))
    return kept_from(starts[first])

"""Where in a prompt later prompts are likely to part from it, and so where snapshots belong.

It goes by the tokens alone, so a prompt that a client has rendered does as well as a chat.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import compress, count

from stoker.contracts.cache import PAGE_TOKENS
from stoker.engine.messages import Markers

SHORTEST_INTERVAL = 16  # in pages, between snapshots that mark nothing in particular


class Worth(IntEnum):
    """What a snapshot is kept for. All but the spare ones are pinned."""

    SPARE = 0  # an edit might need it
    TURN = 1  # a conversation's next request needs it, and says whether the one after that does
    SHARED = 2  # several conversations part there


# Places for snapshots, each as the number of whole pages of tokens before it.
Marks = dict[int, Worth]


def add_mark(marks: Marks, page: int, worth: Worth) -> None:
    """A mark one page earlier serves for both, as a page costs less to compute than a slot."""
    if page - 1 in marks:
        page -= 1
    marks[page] = max(worth, marks.get(page, worth))


def prompt_marks(prompt: array[int], markers: Markers, num_hit: int, num_messages: int) -> Marks:
    """The marks of a prompt that resumes after `num_hit` pages.

    Of the messages that it computes, so many at either end get a spare one. An agent that trims
    its history comes back to the first, and a user who edits goes back to the last.
    """
    # The generation prompt is shorter than a page, and seldom comes back as it is.
    last = len(prompt) // PAGE_TOKENS - 1
    is_end = map(markers.turn_ends.__contains__, prompt) if markers.turn_ends else ()
    ends = list(compress(count(1), is_end))
    found = [(last, Worth.TURN)]
    if ends:  # the first is that of the system message, which holds the tools
        found.append((ends[0] // PAGE_TOKENS, Worth.SHARED))
        if opened := _first_reasoning(prompt, markers, ends[0]):
            found.append((opened // PAGE_TOKENS, Worth.TURN))
    new = [page for end in ends if num_hit + 1 < (page := end // PAGE_TOKENS) < last]
    spare = [*new[:num_messages], *new[-num_messages:], *_thinning(last)]
    marks: Marks = {}
    for page, worth in sorted([*found, *((page, Worth.SPARE) for page in spare)]):
        if page > num_hit + 1:
            add_mark(marks, page, worth)
        elif page > 0:  # it stands for whichever snapshot is there, so it must not move
            marks[page] = worth
    return marks


def _first_reasoning(prompt: array[int], markers: Markers, start: int) -> int | None:
    """Where the oldest reasoning begins that a template has kept, and will strip some day.

    Qwen's keeps it through a loop of tool calls, and strips it all once the user speaks again.
    Nemotron's leaves the two markers in its place.
    """
    if markers.reasoning is not None:
        opener, closer = markers.reasoning
        with suppress(ValueError):
            while True:
                start = prompt.index(opener, start) + 1
                if closer not in prompt[start : start + 1]:
                    return start - 1
    return None


def _thinning(last: int) -> Iterator[int]:
    """Ever further apart, so that an edit costs at most about twice the tokens that follow it."""
    distance = SHORTEST_INTERVAL
    while distance < last:
        yield last - distance
        distance *= 2

"""Where a span may end, in a prompt that is a block or has media."""

from __future__ import annotations

from stoker.engine.sequence import SequenceState


def cut(
    sequence: SequenceState, end: int, *, share: int, furthest: int, may_overspend: bool
) -> tuple[int, int]:
    """The end of a span that was offered `end`, and the cost of the media that it must encode.

    The end moves back for media that its `share` of the budget cannot pay for, and on to the end
    of a block, up to `furthest`. It is the span's start if the sequence must sit this step out.
    With `may_overspend`, one medium is encoded at any cost, or a dear one would never be.
    """
    start, encoding = sequence.num_computed, 0
    if sequence.request.is_block:
        return sequence.goal if sequence.goal <= furthest else start, 0
    for medium in sequence.media_within(start, end):
        entry, cost = max(medium.start, start), medium.cost
        if entry >= end:
            break
        least = medium.end if medium.is_block else entry + 1
        is_too_dear = cost and least - start + encoding + cost > share
        if least > furthest or (is_too_dear and (encoding or not may_overspend)):
            return entry, encoding
        encoding += cost
        end = max(least, min(end, max(medium.end, start + share - encoding)))
    return end, encoding

"""Drafts by lookup: where the last few tokens have occurred before, what followed them then."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from operator import eq

from stoker.contracts.runner import Tag
from stoker.engine.sequence import SequenceState

_TOKEN_BYTES = array("i").itemsize
# The chance that a match of this many tokens goes on, until a sequence has shown otherwise.
_FIRST_CHANCES = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.85, 0.85, 0.85, 0.9)
_LONG = len(_FIRST_CHANCES) - 1
_LEARNING_RATE = 0.1


class LookupDrafter:
    """The n-gram `Drafter`. It looks only at a sequence's own prompt and output."""

    step_cost = 0.0

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._matches: dict[SequenceState, _Match] = {}

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        match = self._matches.get(sequence) or self._matches.setdefault(sequence, _Match())
        match.follow(sequence.tokens, sequence.num_tokens)
        match.improve(sequence.tokens, self._shortest, self._longest)
        chances, chance, lead = [], 1.0, match.lead(sequence.tokens)
        for length in range(match.length, match.length + lead + limit):
            chance *= match.chances[min(length, _LONG)]
            if chance <= floor:
                break
            chances.append(chance)
        return chances[lead:]

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        drafts = {}
        for sequence, count in counts.items():
            match = self._matches[sequence]
            lead = match.lead(sequence.tokens)
            drafts[sequence] = match.continuation(sequence.tokens, lead + count)[lead:]
        return drafts

    def forget(self, sequence: SequenceState) -> None:
        self._matches.pop(sequence, None)

    def sleep(self, tags: Collection[Tag]) -> None:
        """It has no memory to speak of."""

    wake = sleep

    def close(self) -> None:
        self._matches.clear()


class _Match:
    """The `length` tokens before `end` are the same as the sequence's last known ones.

    There is no index to build or to keep: searching the tokens' bytes takes a few nanoseconds for
    each, and attention over them takes a thousand times that.
    """

    def __init__(self) -> None:
        self.end = self.length = self._num_known = 0
        self.chances = list(_FIRST_CHANCES)
        self._bytes = bytearray()

    def continuation(self, tokens: array[int], count: int) -> array[int]:
        found = tokens[self.end : min(self.end + count, self._num_known)]
        # A match that runs into the end of the tokens is a loop.
        return found if len(found) == count else (found * count)[:count]

    def lead(self, tokens: array[int]) -> int:
        """How many tokens a step in flight will add, if the match goes on."""
        if len(tokens) == self._num_known:
            return 0
        drafts = tokens[self._num_known : -1]
        return 1 + sum(takewhile(bool, map(eq, drafts, self.continuation(tokens, len(drafts)))))

    def follow(self, tokens: array[int], num_known: int) -> None:
        """Take in the new tokens. They show whether the match went on, drafted or not."""
        new, self._num_known = tokens[self._num_known : num_known], num_known
        self._bytes += new
        for token_id in new:
            if not self.length:
                break
            went_on, index = token_id == tokens[self.end], min(self.length, _LONG)
            self.chances[index] += _LEARNING_RATE * (went_on - self.chances[index])
            self.end += 1
            self.length = self.length + 1 if went_on else 0

    def improve(self, tokens: array[int], shortest: int, longest: int) -> None:
        """Find the latest of the longest matches, in one pass from the end to the start."""
        data = self._bytes
        bound = len(data) - _TOKEN_BYTES
        while (length := max(self.length + 1, shortest)) <= longest:
            size = length * _TOKEN_BYTES
            found = data.rfind(data[-size:], 0, bound)
            if found < 0:
                return
            bound = found + size - 1
            if found % _TOKEN_BYTES == 0:
                end = found // _TOKEN_BYTES + length
                most, last = min(end, longest), self._num_known - 1
                while length < most and tokens[end - length - 1] == tokens[last - length]:
                    length += 1
                self.end, self.length = end, length

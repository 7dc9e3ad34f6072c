"""How one sequence's drafts have fared, and so how likely the next ones are to be accepted."""

from __future__ import annotations

import math
from collections.abc import Sequence

# The rate is the decayed counts of hits and tries, plus this prior.
_PRIOR_HITS, _PRIOR_TRIES = 1.7, 2.0
# The counts also decay while a sequence does not draft, so that it tries again.
_KEPT_PER_TOKEN, _KEPT_PER_TRY = 0.98, 0.97
_IDLE_TOKENS_PER_HIT = 4


class Acceptance:
    """The acceptance rate of a drafter that offers tokens whether or not it knows them."""

    def __init__(self, idle_tokens: float = math.inf) -> None:
        """The counts decay for so many tokens without a draft, and a few more for each hit."""
        self.drafts: list[int] = []  # the latest, until `follow` has judged them
        self._hits = self._tries = 0.0
        self._idle_tokens_left = idle_tokens

    def chances(self, limit: int, floor: float) -> list[float]:
        """As `Drafter.chances`."""
        rate = (self._hits + _PRIOR_HITS) / (self._tries + _PRIOR_TRIES)
        return [chance for count in range(limit) if (chance := rate ** (count + 1)) > floor]

    def follow(self, new: Sequence[int]) -> None:
        """Take in the tokens that the sequence has gained."""
        if not new:
            return
        idle = 0 if self.drafts else min(len(new), self._idle_tokens_left)
        self._idle_tokens_left -= idle
        kept = _KEPT_PER_TOKEN**idle
        self._hits, self._tries = kept * self._hits, kept * self._tries
        for draft, token_id in zip(self.drafts, new, strict=False):
            self._hits = _KEPT_PER_TRY * self._hits + (draft == token_id)
            self._tries = _KEPT_PER_TRY * self._tries + 1
            if draft != token_id:
                break
            self._idle_tokens_left += _IDLE_TOKENS_PER_HIT
        self.drafts = []

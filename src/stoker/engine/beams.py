"""Beam search, by transformers' rules, as rounds of requests for one token each.

The prefix cache stands in for forking a sequence: a beam computes again what lies beyond its last
whole page, and no runner knows of beams. `cache/trunks.py` spares the rounds the prompt's pages.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import merge, nlargest
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from stoker.contracts.batch import TokenLogprobs
from stoker.contracts.cache import PAGE_TOKENS
from stoker.engine.messages import Beams, Request, Update


class _Beam(NamedTuple):
    """An output so far."""

    logprob: float  # the sum over its tokens
    token_ids: list[int]
    scores: list[TokenLogprobs]


class BeamSearch:
    """The search for one prompt's best outputs: one for each of its requests, the best first.

    A round has a probe for each beam, under the id of one of those requests. They themselves get a
    single update, at the end.
    """

    def __init__(self, requests: Sequence[Request], settings: Beams) -> None:
        self.opening: Update | None = None  # of the first probe, which has computed the prompt
        self.prompt_digests: list[bytes] = []  # of its pages, as that probe works them out
        self._requests, self._settings = requests, settings
        self._prompt = array("i", requests[0].prompt_token_ids)  # which is quick to copy
        self.num_prompt_pages = len(self._prompt) // PAGE_TOKENS
        self._beams = [_Beam(0.0, [], [])]  # the best first, as are those that have finished
        self._finished: list[_Beam] = []
        self._probed: dict[int, Update] = {}

    def probes(self) -> Iterator[Request]:
        """The requests of the next round. Each only reports the candidates for a beam's token."""
        for request, beam in zip(self._requests, self._beams, strict=False):
            tokens = self._prompt + array("i", beam.token_ids)
            yield replace(request, prompt_token_ids=tokens, max_tokens=1, min_tokens=0)

    def take(self, update: Update) -> list[Update] | None:
        """None while the round goes on. Then the requests' updates, or none if another follows."""
        self.opening = self.opening or update
        self._probed[update.id] = update
        if len(self._probed) < len(self._beams):
            return None
        probed = [self._probed.pop(each.id) for each in self._requests[: len(self._beams)]]
        if cut_short := next((each for each in probed if not each.logprobs), None):
            return [replace(cut_short, id=each.id) for each in self._requests]
        self._advance([each.logprobs[0] for each in probed if each.logprobs])
        if not self._is_over():
            return []
        pairs = zip(self._requests, self._finished, strict=True)
        return [self._update(self.opening, *each) for each in pairs]

    def _advance(self, positions: list[TokenLogprobs]) -> None:
        """Of the best candidates overall, those that end are kept. The best others go on."""
        request, width = self._requests[0], len(self._requests)
        is_last = len(self._beams[0].token_ids) + 1 == request.max_tokens
        offers = map(self._candidates, self._beams, positions)
        candidates = merge(*offers, key=attrgetter("logprob"), reverse=True)
        self._beams = []
        for place, beam in enumerate(islice(candidates, width if is_last else None)):
            if not (is_last or beam.token_ids[-1] in request.stop_token_ids):
                self._beams.append(beam)
                if len(self._beams) == width:
                    break
            elif place < width:
                self._finished.append(beam)
        self._finished = nlargest(width, self._finished, key=self._score)

    def _candidates(self, beam: _Beam, position: TokenLogprobs) -> Iterator[_Beam]:
        """The beam with one more token, the best first."""
        request, shown = self._requests[0], self._settings.logprobs
        is_early = len(beam.token_ids) < request.min_tokens
        reported = zip(position.top_token_ids, position.top_logprobs, strict=True)
        offers = sorted(reported, key=itemgetter(1), reverse=True)
        best_ids, best_logprobs = (list(each[:shown]) for each in zip(*offers, strict=True))
        for rank, (token_id, logprob) in enumerate(offers, 1):
            if not (is_early and token_id in request.early_banned_token_ids):
                scores = TokenLogprobs(logprob, rank, best_ids, best_logprobs)
                own = [] if shown is None else [*beam.scores, scores]
                yield _Beam(beam.logprob + logprob, [*beam.token_ids, token_id], own)

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** self._settings.length_penalty)

    def _is_over(self) -> bool:
        """Whether enough have finished, and none is worse than the best beam as it stands."""
        if len(self._finished) < len(self._requests):
            return False
        return not self._beams or self._score(self._beams[0]) <= self._score(self._finished[-1])

    @staticmethod
    def _update(opening: Update, request: Request, beam: _Beam) -> Update:
        stops = beam.token_ids[-1] in request.stop_token_ids
        return replace(
            opening,
            id=request.id,
            token_ids=beam.token_ids,
            logprobs=beam.scores or None,
            finish_reason="stop" if stops else "length",
        )

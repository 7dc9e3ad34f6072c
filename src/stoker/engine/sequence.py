"""One request inside the engine: its tokens, how far it has come, and when it ends."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from stoker.engine.messages import FinishReason, Request, Update
from stoker.graph.runner import NO_TOKEN, Sample, Span, TokenLogprobs

_NO_DRAW = (
    "No token could be drawn: the sampling settings rule out every token, "
    "or the model's logits are not finite."
)
_NO_SCORE = "The prompt could not be scored: the model's logits are not finite."


class SequenceState:
    """Three positions say all about a sequence's progress: `num_computed <= next_output < goal`.

    num_computed  the tokens before it have their KV in the pages; preemption sets it back to 0
    next_output   the first position whose sample is still wanted; it never goes back, so each
                  token is scored or drawn once, and the cache may supply all that lies before it
    goal          how far there is something to compute
    """

    def __init__(self, request: Request, rank: tuple[int, int], num_groups: int) -> None:
        self.request = request
        self.rank = rank  # low is urgent; no two are equal
        self.tokens = array("i", request.prompt_token_ids)
        self.num_prompt_tokens = len(self.tokens)

        scores_prompt = request.sampling.prompt_logprobs is not None
        self.num_computed = 0
        self.next_output = 0 if scores_prompt else self.num_prompt_tokens - 1
        # The last token is computed only to draw the one after it.
        self.goal = self.num_prompt_tokens if request.max_tokens else self.num_prompt_tokens - 1

        self.page_tables = [array("i") for _ in range(num_groups)]  # all of one length
        self.page_digests: list[bytes] = []
        self.num_cached_tokens = 0
        self.scheduled_at: float | None = None

        self._prompt_logprobs: list[TokenLogprobs] | None = [] if scores_prompt else None
        self._always_banned = [word[0] for word in request.bad_words if len(word) == 1]
        self._bad_words_after: dict[int, list[array[int]]] = {}  # by their last token but one
        for word in request.bad_words:
            if len(word) > 1:
                self._bad_words_after.setdefault(word[-2], []).append(array("i", word))

    def span(self, end: int) -> Span:
        """The work of computing up to `end`."""
        return Span(
            self.tokens,
            self.num_prompt_tokens,
            self.num_computed,
            end,
            min(self.next_output, end),
            self.page_tables,
            self.request.sampling,
            self._banned_token_ids(),
        )

    def accept(self, samples: Sequence[Sample]) -> Update | None:
        """Take in a span's samples. There is no update until the whole prompt is done."""
        for token_id, logprobs in samples:
            self.next_output += 1
            drawn = self.next_output == len(self.tokens)
            if token_id == NO_TOKEN:
                return self.cut_short("error", _NO_DRAW if drawn else _NO_SCORE)
            if drawn:
                return self._append(token_id, logprobs)
            assert self._prompt_logprobs is not None and logprobs is not None
            self._prompt_logprobs.append(logprobs)
        return self._update([], None, "length") if self.next_output == self.goal else None

    def cut_short(self, reason: FinishReason, error: str | None = None) -> Update:
        self._prompt_logprobs = None  # they are reported whole or not at all
        return self._update([], None, reason, error)

    def _append(self, token_id: int, logprobs: TokenLogprobs | None) -> Update:
        self.tokens.append(token_id)
        self.goal += 1
        reason: FinishReason | None = None
        if token_id in self.request.stop_token_ids:
            reason = "stop"
        elif len(self.tokens) - self.num_prompt_tokens == self.request.max_tokens:
            reason = "length"
        return self._update([token_id], None if logprobs is None else [logprobs], reason)

    def _update(
        self,
        token_ids: list[int],
        logprobs: list[TokenLogprobs] | None,
        reason: FinishReason | None,
        error: str | None = None,
    ) -> Update:
        prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        return Update(
            self.request.id,
            token_ids,
            logprobs,
            prompt_logprobs,
            self.num_cached_tokens,
            self.scheduled_at or 0.0,
            reason,
            error,
        )

    def _banned_token_ids(self) -> Sequence[int]:
        num_generated = len(self.tokens) - self.num_prompt_tokens
        banned = self._always_banned
        if num_generated < self.request.min_tokens:
            banned = [*banned, *self.request.early_banned_token_ids]
        if words := self._bad_words_after.get(self.tokens[-1]):
            banned = banned + [
                word[-1]
                for word in words
                if len(word) - 1 <= num_generated and self.tokens[1 - len(word) :] == word[:-1]
            ]
        return banned

"""Drafts by a smaller model, which has its own runner and its own pages.

It draws with the request's own settings and noise, so it agrees with the model about as often when
sampling as when greedy. It computes a sequence's tokens only when it is asked for drafts, and so
costs nothing while drafting does not pay.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from stoker.engine.kv_cache import KVCache
from stoker.engine.sequence import SequenceState
from stoker.graph.runner import NO_TOKEN, CacheLayout, Runner, Span, StepLimits, Tag

# A sequence starts as if it had seen this, and comes back to it as its own record fades. So one
# that has stopped drafting tries again. Each try must first compute the tokens since the last, so
# the record fades only for so many tokens, and for a few more with each accepted draft.
_HOPED_HITS, _HOPED_TRIES = 1.7, 2.0
_KEPT_PER_TOKEN, _KEPT_PER_TRY = 0.98, 0.97
_FIRST_PATIENCE, _PATIENCE_PER_HIT = 48, 4
# A long prompt is not worth computing twice for a short answer. So the draft model waits until the
# tokens that it lacks, in the model's own time, are at most so many for each token of output.
_CATCH_UP_PER_TOKEN = 8


class ModelDrafter:
    def __init__(
        self,
        runner: Runner,
        cache: CacheLayout,
        limits: StepLimits,
        *,
        step_cost: float,
        prefix_caching: bool,
    ) -> None:
        self.step_cost = step_cost
        self._runner = runner
        self._cache = KVCache(cache, limits.max_tokens, prefix_caching=prefix_caching)
        self._limits = limits
        self._shadows: dict[SequenceState, _Shadow] = {}

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        limit = min(limit, self._limits.max_context - len(sequence.tokens))
        if limit <= 0:
            return []
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = _Shadow(sequence, self._cache.num_groups)
            self._cache.skip_cached(shadow)
        shadow.follow(sequence)
        lag, length = len(shadow.tokens) - shadow.num_computed, len(shadow.tokens)
        if lag * self.step_cost > _CATCH_UP_PER_TOKEN * (length - sequence.num_prompt_tokens + 1):
            return []
        rate = (shadow.hits + _HOPED_HITS) / (shadow.tries + _HOPED_TRIES)
        return [chance for count in range(limit) if (chance := rate ** (count + 1)) > floor]

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        cache, budget = self._cache, self._limits.max_tokens
        work: list[tuple[_Shadow, Span, int]] = []
        for sequence, count in counts.items():
            shadow = self._shadows[sequence]
            cache.skip_cached(shadow)
            end = min(shadow.goal, shadow.num_computed + budget)
            if budget and cache.extend(shadow, end):
                budget -= end - shadow.num_computed
                has_room = end == shadow.goal and cache.reserve(shadow, end + count - 1)
                work.append((shadow, shadow.span(end), count if has_room else 1))
        ends = [(shadow, span.end) for shadow, span, _ in work]
        try:
            while work:
                work = self._step(work)
        except Exception:
            cache.pool.forget_keys()  # some are of pages that were never written
            raise
        for shadow, end in ends:
            del shadow.tokens[shadow.goal :]
            cache.settle(shadow, end)  # accepted drafts are computed again, in one span
        return {sequence: self._shadows[sequence].drafts for sequence in counts}

    def forget(self, sequence: SequenceState) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow)

    def sleep(self, tags: Collection[Tag]) -> None:
        self._cache.pool.forget_keys()
        self._runner.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self._runner.wake(tags)

    def close(self) -> None:
        self._runner.close()

    def _step(self, work: list[tuple[_Shadow, Span, int]]) -> list[tuple[_Shadow, Span, int]]:
        """Draw one more draft for each that has caught up. Returns those that want another."""
        self._runner.submit([span for _, span, _ in work])
        drawing = [each for each in work if each[1].first_output < each[1].end]
        further = []
        for (shadow, span, count), (token, *_) in zip(drawing, self._runner.collect(), strict=True):
            if token == NO_TOKEN:
                continue
            shadow.drafts.append(token)
            shadow.tokens.append(token)
            if len(shadow.drafts) < count:
                span.start = span.first_output = span.end
                span.end += 1
                further.append((shadow, span, count))
        return further


class _Shadow(SequenceState):
    """A sequence as the draft model has it, and how its drafts have fared."""

    def __init__(self, sequence: SequenceState, num_groups: int) -> None:
        sampling = replace(sequence.request.sampling, logprobs=None, prompt_logprobs=None)
        request = replace(
            sequence.request, sampling=sampling, constrain=None, media=(), adapter=None
        )
        super().__init__(request, sequence.rank, num_groups)
        self.drafts: list[int] = []
        self.hits = self.tries = 0.0
        self._patience = _FIRST_PATIENCE

    def follow(self, sequence: SequenceState) -> None:
        new = sequence.tokens[len(self.tokens) :]
        self.tokens += new
        self.goal = len(self.tokens)
        self.next_output = self.goal - 1
        idle = 0 if self.drafts else min(len(new), self._patience)
        self._patience -= idle
        kept = _KEPT_PER_TOKEN**idle
        self.hits, self.tries = kept * self.hits, kept * self.tries
        for draft, token_id in zip(self.drafts, new, strict=False):
            self.hits = _KEPT_PER_TRY * self.hits + (draft == token_id)
            self.tries = _KEPT_PER_TRY * self.tries + 1
            if draft != token_id:
                break
            self._patience += _PATIENCE_PER_HIT
        self.drafts = []

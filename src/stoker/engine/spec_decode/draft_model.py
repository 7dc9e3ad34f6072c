"""Drafts by a smaller model, which has its own runner and its own pages.

It samples with the request's own settings and noise, so it agrees with the model about as often
when sampling as when greedy. It computes a sequence's tokens only when it is asked for drafts, and
so costs nothing while drafting does not pay.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from stoker.contracts.batch import NO_TOKEN, Span
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import Runner, StepLimits, Tag
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.sequence import SequenceState

# A sequence's acceptance rate is its decayed counts of hits and tries, plus this prior.
_PRIOR_HITS, _PRIOR_TRIES = 1.7, 2.0
# The counts also decay while it does not draft, so that it tries again. Each try must first compute
# the tokens since the last, so that decay lasts only so many tokens, and a few more for each hit.
_KEPT_PER_TOKEN, _KEPT_PER_TRY = 0.98, 0.97
_FIRST_IDLE_TOKENS, _IDLE_TOKENS_PER_HIT = 48, 4
# A long prompt is not worth computing twice for a short answer. So the draft model waits until the
# tokens that it lacks, in the model's own time, are at most so many for each token of output.
_CATCH_UP_PER_TOKEN = 8


class ModelDrafter:
    """The `Drafter` that runs a draft model, a step for each draft."""

    def __init__(
        self,
        runner: Runner,
        cache: CacheLayout,
        limits: StepLimits,
        *,
        step_cost: float,
        prefix_caching: bool,
    ) -> None:
        assert not cache.num_slots  # several spans follow one `allocate`, which only pages allow
        self.step_cost = step_cost
        self._runner = runner
        self._cache = CacheCoordinator(cache, limits.max_tokens, prefix_caching=prefix_caching)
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
        rate = (shadow.hits + _PRIOR_HITS) / (shadow.tries + _PRIOR_TRIES)
        return [chance for count in range(limit) if (chance := rate ** (count + 1)) > floor]

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        cache, budget = self._cache, self._limits.max_tokens
        work: list[tuple[_Shadow, Span, int]] = []
        for sequence, count in counts.items():
            shadow = self._shadows[sequence]
            cache.skip_cached(shadow)
            end = min(shadow.num_tokens, shadow.num_computed + budget)
            if budget and cache.allocate(shadow, end):
                cache.publish(shadow, end)
                budget -= end - shadow.num_computed
                has_room = end == shadow.num_tokens and cache.allocate(shadow, end + count - 1)
                work.append((shadow, shadow.span(end), count if has_room else 1))
        ends = [(shadow, span.end) for shadow, span, _ in work]
        try:
            while work:
                work = self._step(work)
        except Exception:
            cache.reset_prefix_cache()  # some are of pages that were never written
            raise
        for shadow, end in ends:
            del shadow.tokens[shadow.num_tokens :]
            cache.commit(shadow, end)  # accepted drafts are computed again, in one span
        return {sequence: self._shadows[sequence].drafts for sequence in counts}

    def forget(self, sequence: SequenceState) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.free(shadow)

    def sleep(self, tags: Collection[Tag]) -> None:
        self._cache.reset_prefix_cache()
        self._runner.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self._runner.wake(tags)

    def close(self) -> None:
        self._runner.close()

    def _step(self, work: list[tuple[_Shadow, Span, int]]) -> list[tuple[_Shadow, Span, int]]:
        """Sample one more draft for each that has caught up. Returns those that want another."""
        self._runner.submit([span for _, span, _ in work])
        sampling = [each for each in work if each[1].first_output < each[1].end]
        further = []
        for (shadow, span, count), (token, *_) in zip(
            sampling, self._runner.collect(), strict=True
        ):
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
        super().__init__(request, sequence.priority_key, num_groups)
        self.drafts: list[int] = []
        self.hits = self.tries = 0.0
        self._idle_tokens_left = _FIRST_IDLE_TOKENS

    def follow(self, sequence: SequenceState) -> None:
        new = sequence.tokens[len(self.tokens) :]
        self.tokens += new
        self.num_tokens = len(self.tokens)
        self.next_output = self.num_tokens - 1
        idle = 0 if self.drafts else min(len(new), self._idle_tokens_left)
        self._idle_tokens_left -= idle
        kept = _KEPT_PER_TOKEN**idle
        self.hits, self.tries = kept * self.hits, kept * self.tries
        for draft, token_id in zip(self.drafts, new, strict=False):
            self.hits = _KEPT_PER_TRY * self.hits + (draft == token_id)
            self.tries = _KEPT_PER_TRY * self.tries + 1
            if draft != token_id:
                break
            self._idle_tokens_left += _IDLE_TOKENS_PER_HIT
        self.drafts = []

"""Drafts by a smaller model, which has its own runner and its own pages.

It samples with the request's own settings and noise, so it agrees with the model about as often
when sampling as when greedy. It computes a sequence's tokens only when it is asked for drafts, and
so costs nothing while drafting does not pay.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stoker.contracts.batch import NO_TOKEN, Span
from stoker.contracts.cache import SLOTS_TO_RUN, CacheLayout
from stoker.contracts.runner import Guessing, Runner, StepLimits, Tag
from stoker.engine.cache.coordinator import CacheCoordinator
from stoker.engine.sequence import SequenceState
from stoker.engine.spec_decode.acceptance import Acceptance

# To try again, it must first compute the tokens since the last try. So it soon stops trying.
_IDLE_TOKENS = 48
# A long prompt is not worth computing twice for a short answer. So the draft model waits until the
# tokens that it lacks, in the model's own time, are at most so many for each token of output.
_CATCH_UP_PER_TOKEN = 8


class _DraftModel:
    """A draft model's cache, and a shadow there of each sequence."""

    def __init__(
        self, cache: CacheLayout, limits: StepLimits, *, step_cost: float, prefix_caching: bool
    ) -> None:
        self.step_cost = step_cost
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
        return shadow.acceptance.chances(limit, floor)

    def forget(self, sequence: SequenceState) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.free(shadow)

    def sleep(self, tags: Collection[Tag]) -> None:
        self._cache.reset_prefix_cache()

    def _catch_up(self, shadow: _Shadow, budget: int) -> int:
        """Readies its next span of known tokens, and gives the end. That may be where it starts."""
        cache = self._cache
        cache.skip_cached(shadow)
        end = min(shadow.num_tokens, shadow.num_computed + budget)
        if end <= shadow.num_computed or not cache.allocate(shadow, end):
            return shadow.num_computed
        cache.plan_snapshots(shadow, end)
        cache.publish(shadow, end)
        return end

    @contextmanager
    def _computing(self, ends: Mapping[_Shadow, int]) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._cache.reset_prefix_cache()  # some are of pages that were never written
            raise
        for shadow, end in ends.items():
            del shadow.tokens[shadow.num_tokens :]
            self._cache.commit(shadow, end)  # accepted drafts are computed again, in one span


class ModelGuesser(_DraftModel):
    """The `Guesser` of a runner that holds a draft model.

    A round first computes all up to the pending token, with the drafts that are still unsure.
    """

    def __init__(
        self,
        runner: Guessing,
        cache: CacheLayout,
        limits: StepLimits,
        *,
        step_cost: float,
        prefix_caching: bool,
    ) -> None:
        super().__init__(cache, limits, step_cost=step_cost, prefix_caching=prefix_caching)
        self._runner = runner
        self._awaited: list[SequenceState] = []

    def chances(self, sequence: SequenceState, limit: int, floor: float) -> list[float]:
        return super().chances(sequence, limit, floor) if sequence.pending else []

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        budget, ends = self._limits.max_tokens, {}
        for sequence in counts:
            shadow = self._shadows[sequence]
            if (end := self._catch_up(shadow, budget)) > shadow.num_computed:
                budget -= end - shadow.num_computed
                ends[sequence] = end
        self._cache.allocate_snapshots()
        known, pending = [], {}
        with self._computing({self._shadows[each]: end for each, end in ends.items()}):
            for sequence, end in ends.items():
                shadow = self._shadows[sequence]
                if end == shadow.num_tokens and (
                    span := self._reach(sequence, counts[sequence], budget)
                ):
                    pending[sequence], end = span, span.start
                    budget -= span.num_unsure
                known.append(shadow.span(end))
                known[-1].first_output = end
                known[-1].state_writes = [each for each in shadow.state_writes if each[0] <= end]
            if known:
                self._runner.guess([*known, *pending.values()], [counts[each] for each in pending])
        self._awaited = list(pending)
        return {sequence: [0] * counts[sequence] for sequence in pending}

    def collect(self) -> Mapping[SequenceState, Sequence[int]]:
        awaited, self._awaited = self._awaited, []
        drafts = dict(zip(awaited, self._runner.guesses(), strict=True)) if awaited else {}
        for sequence, own in drafts.items():
            if shadow := self._shadows.get(sequence):
                shadow.follow(sequence)
                shadow.acceptance.drafts = own
        return drafts

    def wake(self, tags: Collection[Tag]) -> None:
        """The model's runner sees to that, and closes it too."""

    def close(self) -> None:
        self._shadows.clear()

    def _reach(self, sequence: SequenceState, count: int, budget: int) -> Span | None:
        """The pending span of a shadow that has caught up, if there is room for its drafts."""
        cache, shadow, theirs = self._cache, self._shadows[sequence], sequence.pending
        assert theirs is not None
        if theirs.num_unsure > min(budget, cache.num_spare_slots - SLOTS_TO_RUN):
            return None
        if not cache.allocate_pages(shadow, theirs.start + count):
            return None
        shadow.tokens += sequence.tokens[shadow.num_tokens :]
        span = shadow.span_to_guess(theirs)
        if cache.snapshots:  # a slot after each unsure token, and two for the drafts
            cache.managers[-1].allocate(shadow, span.start + SLOTS_TO_RUN)
            slots = [
                slot for position, slot in shadow.state_writes if position >= shadow.num_tokens
            ]
            *span.unsure_slots, span.state_slot, written = slots
            span.state_writes = [(span.end, written)]
        return span


class ModelDrafter(_DraftModel):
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
        super().__init__(cache, limits, step_cost=step_cost, prefix_caching=prefix_caching)
        self._runner = runner

    def draft(self, counts: Mapping[SequenceState, int]) -> Mapping[SequenceState, Sequence[int]]:
        cache, budget = self._cache, self._limits.max_tokens
        work: list[_Work] = []
        for sequence, count in counts.items():
            shadow = self._shadows[sequence]
            if (end := self._catch_up(shadow, budget)) > shadow.num_computed:
                budget -= end - shadow.num_computed
                goes_on = end == shadow.num_tokens and cache.allocate_pages(shadow, end + count - 1)
                work.append(_Work(shadow, shadow.span(end), count if goes_on else 1))
        cache.allocate_snapshots()
        with self._computing({each.shadow: each.span.end for each in work}):
            self._run(work)
        return {sequence: self._shadows[sequence].acceptance.drafts for sequence in counts}

    def sleep(self, tags: Collection[Tag]) -> None:
        super().sleep(tags)
        self._runner.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        self._runner.wake(tags)

    def close(self) -> None:
        self._runner.close()

    def _run(self, work: list[_Work]) -> None:
        recurrent = [each for each in work if each.count > 1 and each.span.state_writes]
        with self._cache.scratch_slots(2 * len(recurrent)) as slots:
            for number, each in enumerate(recurrent):
                each.slots = slots[2 * number : 2 * number + 2]
                if len(each.slots) < 2:
                    each.count = 1
            while work:
                work = self._step(work)

    def _step(self, work: list[_Work]) -> list[_Work]:
        """Sample one more draft for each that has caught up. Returns those that want another."""
        self._runner.submit([each.span for each in work])
        sampling = [each for each in work if each.span.first_output < each.span.end]
        further = []
        for each, (token, *_) in zip(sampling, self._runner.collect(), strict=True):
            if token == NO_TOKEN:
                continue
            drafts = each.shadow.acceptance.drafts
            drafts.append(token)
            each.shadow.tokens.append(token)
            if len(drafts) < each.count:
                each.advance()
                further.append(each)
        return further


class _Shadow(SequenceState):
    """A sequence as the draft model has it, and how its drafts have fared."""

    def __init__(self, sequence: SequenceState, num_groups: int) -> None:
        sampling = replace(sequence.request.sampling, logprobs=None, prompt_logprobs=None)
        request = replace(
            sequence.request, sampling=sampling, constrain=None, media=(), adapter=None
        )
        super().__init__(request, sequence.priority_key, num_groups)
        self.acceptance = Acceptance(_IDLE_TOKENS)

    def follow(self, sequence: SequenceState) -> None:
        new = sequence.tokens[len(self.tokens) : sequence.num_tokens]
        self.tokens += new
        self.num_tokens = len(self.tokens)
        self.next_output = self.num_tokens - 1
        self.acceptance.follow(new)


@dataclass(slots=True)
class _Work:
    """A shadow's next span, in a round that is to give it `count` drafts."""

    shadow: _Shadow
    span: Span
    count: int
    slots: Sequence[int] = ()  # two, which take the recurrent state after each draft in turn

    def advance(self) -> None:
        span = self.span
        span.start = span.first_output = span.end
        span.end += 1
        if self.slots:
            span.state_slot = span.state_writes[-1][1]
            span.state_writes = [(span.end, self.slots[span.end % 2])]

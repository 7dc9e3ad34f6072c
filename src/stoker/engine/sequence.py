"""One request inside the engine: its tokens, how far it has come, and when it ends."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isnan
from operator import attrgetter
from typing import Any

from stoker.contracts.batch import (
    NO_TOKEN,
    POOLED,
    ROUTED_EXPERTS,
    MultimodalItem,
    Sample,
    Span,
    TokenLogprobs,
)
from stoker.contracts.cache import NO_SLOT
from stoker.engine.messages import FinishReason, Request, Update, request_error
from stoker.errors import EngineError, RequestError

_ALL_RULED_OUT = (
    "No token could be sampled, as together these rule out all: allowed_token_ids, bad_words, "
    "min_tokens, thinking_token_budget and the structure of the output. Loosen one."
)
_NO_SAMPLE = "No token could be sampled: the model's logits are not finite."
_NO_SCORE = "The prompt could not be scored: the model's logits are not finite."

PriorityKey = tuple[int, int]  # priority and arrival: low is urgent, and no two are equal
ScheduledBatch = list[tuple["SequenceState", Span]]


class SequenceState:
    """A request's state in the scheduler.

    Three positions say all about its progress, with `num_computed <= next_output < num_tokens`:

    num_computed  later steps find the KV of the tokens before it; preemption sets it back to 0
    next_output   the first position whose sample is still wanted; it never goes back, so each
                  token is scored or sampled once, and the cache may supply all that lies before it
    num_tokens    how far there is something to compute

    That holds with nothing in flight. Otherwise `num_awaited` samples from `next_output` on have
    been asked for already, and `tokens` may end in drafts, in the place of a token still being
    sampled, and in more drafts, which none of the three counts.
    """

    def __init__(self, request: Request, priority_key: PriorityKey, num_groups: int) -> None:
        self.request = request
        self.priority_key = priority_key
        self.is_live = True  # until it leaves the queues
        self.tokens = array("i", request.prompt_token_ids)
        self.num_prompt_tokens = len(self.tokens)
        self.max_length = self.num_prompt_tokens + request.max_tokens
        self.rope_shift = request.media[-1].rope_shift if request.media else 0  # of its output

        scores_prompt = request.sampling.prompt_logprobs is not None
        self.num_computed = 0
        self.next_output = 0 if request.pools_all else self.num_prompt_tokens - 1
        if scores_prompt:
            self.next_output = request.sampling.prompt_logprob_start
        self._routes: list[Any] | None = None  # not yet reported
        if request.routes_from is not None:  # they come with samples, so each position needs one
            self._routes, self.next_output = [], min(self.next_output, request.routes_from)
        # The last token is computed only to sample the one after it, or to pool.
        self.num_tokens = self.num_prompt_tokens - (0 if request.max_tokens or request.pools else 1)
        self.num_awaited = 0
        self.reach = 0  # the end of a span that is yet to be settled, whose pages must stay

        self.page_tables = [array("i") for _ in range(num_groups)]  # all of one length
        # As in `Span`, which shares the list: writes may be added until its step is submitted.
        self.state_slot = NO_SLOT
        self.state_writes: list[tuple[int, int]] = []
        self.page_digests: list[bytes] = []
        self.num_trunk_pages = 0  # of a beam: the whole pages of its search's prompt
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.scheduled_at: float | None = None
        self.is_poisoned = False  # whether its pages and states may hold NaN
        self.may_draft = True
        self.last_outputs: Mapping[str, Any] | None = None  # of the sample that gave its last token

        self.constraint = request.constrain() if request.constrain else None
        self._grammar_fault: BaseException | None = None
        self._prompt_logprobs: list[TokenLogprobs] | None = [] if scores_prompt else None
        self._candidate_scores = array("f") if request.sampling.candidates else None
        self._always_banned = [word[0] for word in request.bad_words if len(word) == 1]
        self._bad_words_after: dict[int, list[array[int]]] = {}  # by their last token but one
        for word in request.bad_words:
            if len(word) > 1:
                self._bad_words_after.setdefault(word[-2], []).append(array("i", word))
        # What it may sample depends on its last token, in a way that no runner follows.
        self.needs_each_token = bool(self.constraint or self._bad_words_after)
        self.guesses: Sequence[int] = ()  # the drafts of a span that is yet to be settled
        self._pending_spans: list[Span] = []  # two, the newer last, which are used in turn

    def span(self, end: int) -> Span:
        """The work of computing up to `end`."""
        span = Span(
            self.tokens,
            self.num_prompt_tokens,
            self.num_computed,
            end,
            min(self.next_output + self.num_awaited, end),
            self.page_tables,
            self.request.sampling,
            self._banned_token_ids(),
            self.constraint.mask if self.constraint and end == len(self.tokens) else None,
            state_slot=self.state_slot,
            state_writes=self.state_writes,
            adapter=self.request.adapter,
        )
        if self.request.is_bidirectional:
            span.bidirectional_ranges, span.inputs = [(0, end)], self.request.inputs
            span.media, span.rope_shift = self.request.media, self.rope_shift
        elif inputs := self.request.inputs:
            if span.start < self.request.media[-1].end:
                span.inputs = {name: _cut(runs, span.start, end) for name, runs in inputs.items()}
        elif media := self.request.media:
            span.media = self.media_within(span.start, end)
            if num_begun := bisect_left(media, end, key=attrgetter("start")):
                span.rope_shift = media[num_begun - 1].rope_shift
            span.bidirectional_ranges = [
                (each.start, each.end) for each in span.media if each.is_bidirectional
            ]
        return span

    def media_within(self, start: int, end: int) -> Sequence[MultimodalItem]:
        media = self.request.media
        first = bisect_right(media, start, key=attrgetter("end"))
        return media[first : bisect_left(media, end, key=attrgetter("start"))]

    def pending_span(self, sample: int) -> Span:
        """The work of computing the token that this sample of the last step will give.

        It follows any drafts of that step, as if all will be accepted.
        """
        tokens, spans = self.tokens, self._pending_spans
        start = len(tokens)
        tokens.append(0)
        if not spans:  # making one for each step would take a tenth of the host's time
            spans += self._output_span(), self._output_span()
        spans.reverse()
        span = spans[1]
        span.start = span.first_output = start
        span.end, span.pending, span.num_unsure = start + 1, sample, start - self.num_tokens
        span.num_drafts, span.mask = 0, None
        span.state_slot, span.state_writes = self.state_slot, self.state_writes
        if self.request.min_tokens:
            span.banned_token_ids = self._banned_token_ids()
        return span

    @property
    def pending(self) -> Span | None:
        """Its span in the step that is being scheduled, if that is a pending one."""
        return self._pending_spans[1] if len(self.tokens) > self.num_tokens else None

    def span_to_guess(self, pending: Span) -> Span:
        """A pending span as `Guessing.guess` takes it, over this one's tokens and pages."""
        span = self._output_span()
        span.start, span.end, span.first_output = pending.start, pending.end, pending.start
        span.pending, span.num_unsure = pending.pending, pending.num_unsure
        span.banned_token_ids, span.adapter = pending.banned_token_ids, None
        return span

    def _output_span(self) -> Span:
        """With what all spans after the prompt have in common, and no positions yet."""
        sampling, banned = self.request.sampling, self._always_banned
        span = Span(
            self.tokens, self.num_prompt_tokens, 0, 0, 0, self.page_tables, sampling, banned
        )
        span.adapter, span.rope_shift = self.request.adapter, self.rope_shift
        return span

    def guess(self, span: Span, drafts: Sequence[int]) -> None:
        """Lengthen a pending span by drafts, which nothing can be asked about until `settle`."""
        self.tokens.extend(drafts)
        self.guesses, span.num_drafts, span.end = drafts, len(drafts), len(self.tokens)

    def part_slots(self, span: Span) -> None:
        """Of its written slots, a span after unsure drafts reads those of the step before."""
        num_earlier = span.num_unsure + 1
        span.unsure_slots = [slot for _, slot in self.state_writes[:num_earlier]]
        span.state_writes = self.state_writes[num_earlier:][: span.end - span.start]

    def settle(self, span: Span) -> None:
        """Make a pending span true, now that the step before it has been accepted."""
        guesses, self.guesses = self.guesses, ()
        span.start = span.first_output = self.num_tokens - 1
        span.end, span.num_drafts, span.num_unsure = self.num_tokens, 0, 0
        span.banned_token_ids = self._banned_token_ids()
        span.mask = self.constraint.mask if self.constraint else None
        if guesses:
            self.add_drafts(span, guesses)
        self.num_awaited, self.reach = span.end - span.start, 0
        span.state_slot, span.unsure_slots = self.state_slot, ()
        span.state_writes = self.state_writes[: self.num_awaited]

    @property
    def is_blocked(self) -> bool:
        """Whether all that it knows has been submitted."""
        return self.next_output + self.num_awaited >= self.num_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether it has begun its output, and lacks at most its last token."""
        return self.num_prompt_tokens <= self.num_computed >= self.num_tokens - 1

    @property
    def room_after_sample(self) -> int:
        """How many tokens the request may still have after the one that follows `tokens`."""
        return self.max_length - len(self.tokens) - 1

    def add_drafts(self, span: Span, drafts: Sequence[int]) -> None:
        """Lengthen a span that samples a token, by those of the drafts that could be accepted."""
        tokens, num_known = self.tokens, len(self.tokens)
        try:
            masks = self.constraint.look_ahead(drafts) if self.constraint else None
        except BaseException as fault:  # the span must still be run, so the request ends after it
            self._grammar_fault = fault
            return
        for token_id in drafts if masks is None else drafts[: len(masks)]:
            tokens.append(token_id)
            if self._banned_token_ids() != span.banned_token_ids:  # a span has one such list
                tokens.pop()
                break
        span.num_drafts = len(tokens) - num_known
        span.end = len(tokens)
        if masks and span.mask:
            span.mask = sum(masks[: span.num_drafts], span.mask)

    def take_back(self, span: Span) -> None:
        """Its newest span will not be run after all."""
        self.num_awaited -= span.end - span.first_output
        del self.tokens[len(self.tokens) - span.num_drafts :]

    def accept_plain(self, sample: Sample) -> Update | None:
        """As `accept`, for a token like any other, in a third of the time. None for the rest."""
        token_id, num_tokens, request = sample[0], self.num_tokens, self.request
        if token_id == NO_TOKEN or token_id in request.stop_token_ids or self.constraint:
            return None
        if (
            not self.num_prompt_tokens < num_tokens < self.max_length - 1
            or self._routes is not None
        ):
            return None
        if len(tokens := self.tokens) == num_tokens + 1:
            tokens[num_tokens] = token_id
        else:
            del tokens[num_tokens:]
            tokens.append(token_id)
        self.next_output, self.num_tokens, self.last_outputs = num_tokens, num_tokens + 1, sample[2]
        self.num_awaited -= 1
        scores, began = [sample[1]] if sample[1] else None, self.scheduled_at or 0.0
        cached, preemptions = self.num_cached_tokens, self.num_preemptions
        return Update(request.id, [token_id], scores, None, cached, began, preemptions)

    def accept(self, samples: Sequence[Sample]) -> Update | None:
        """Take in a span's samples. There is no update until the whole prompt is done."""
        self.num_awaited -= len(samples)
        if self.request.pools and samples:
            rows = [each.outputs[POOLED] for each in samples if each.outputs]
            self.is_poisoned = any(isnan(row[0]) for row in rows)  # a norm spreads it to all
            vector = rows if self.request.pools_all else next(iter(rows), None)
            return replace(self._update([], None, "stop"), vector=vector)
        for index, (token_id, logprobs, outputs) in enumerate(samples):
            if self.next_output + 1 == self.num_tokens and self.request.max_tokens:
                return self._append(samples[index:])
            if self.next_output == self.num_tokens:  # a bidirectional range ended the prompt
                break
            if token_id == NO_TOKEN:
                self.is_poisoned = True
                return self.cut_short("error", _NO_SCORE)
            if (first := self.request.routes_from) is not None and first <= self.next_output:
                self._note_route(outputs)
            self.next_output += 1
            if self.next_output > self.request.sampling.prompt_logprob_start:
                self._note_scores(logprobs)
        return self._update([], None, "length") if self.next_output == self.num_tokens else None

    def cut_short(self, reason: FinishReason, error: str | None = None) -> Update:
        self._prompt_logprobs = None  # they are reported whole or not at all
        return self._update([], None, reason, error)

    def _append(self, samples: Sequence[Sample]) -> Update:
        """Each sample counts if all the drafts before it were what was sampled in their place."""
        tokens, request = self.tokens, self.request
        drafts = tokens[self.num_tokens : self.num_tokens + len(samples) - 1]
        del tokens[self.num_tokens :]
        token_ids, all_logprobs = [], []
        reason: FinishReason | None = None
        for index, (token_id, logprobs, outputs) in enumerate(samples):
            if token_id == NO_TOKEN:
                self.is_poisoned = True
                break
            self.last_outputs = outputs
            self._note_route(outputs)
            tokens.append(token_id)
            token_ids.append(token_id)
            if logprobs is not None:
                all_logprobs.append(logprobs)
            if token_id in request.stop_token_ids:
                reason = "stop"
            elif len(tokens) == self.max_length:
                reason = "length"
            if reason or index == len(drafts) or token_id != drafts[index]:
                break
        self.num_tokens = len(tokens)
        self.next_output = self.num_tokens - 1
        if reason or (fault := self._go_on(token_ids)) is None:
            return self._update(token_ids, all_logprobs or None, reason)
        if not token_ids:
            self._prompt_logprobs = None
        error = request_error("its grammar", fault)
        update = self._update(token_ids, all_logprobs or None, "error", error)
        update.is_invalid = isinstance(fault, RequestError)
        return update

    def _note_scores(self, scores: TokenLogprobs | None) -> None:
        if self._prompt_logprobs is None:
            return
        assert scores is not None
        if self._candidate_scores is not None:  # there may be millions, so they leave the lists
            num_best = self.request.sampling.prompt_logprobs
            self._candidate_scores.extend(scores.top_logprobs[num_best:])
            del scores.top_token_ids[num_best:], scores.top_logprobs[num_best:]
        self._prompt_logprobs.append(scores)

    def _note_route(self, outputs: Mapping[str, Any] | None) -> None:
        if self._routes is not None:
            assert outputs is not None
            self._routes.append(outputs[ROUTED_EXPERTS])

    def _go_on(self, sampled: list[int]) -> BaseException | None:
        """Move the grammar past these tokens. Returns what keeps the output from going on."""
        if self._grammar_fault:
            return self._grammar_fault
        try:
            if self.constraint and sampled:
                self.constraint.advance(sampled)
        except BaseException as fault:
            return fault
        if not self.is_poisoned:
            return None
        return RequestError(_ALL_RULED_OUT) if self._rules_out_all() else EngineError(_NO_SAMPLE)

    def _rules_out_all(self) -> bool:
        """Whether the request's own settings leave no next token, whatever the logits are."""
        allowed = self.request.sampling.allowed_token_ids
        if self.constraint and (mask := self.constraint.mask):
            candidates = range(32 * len(mask)) if allowed is None else allowed
            allowed = [each for each in candidates if mask[each // 32] >> each % 32 & 1]
        return allowed is not None and set(self._banned_token_ids()).issuperset(allowed)

    def _update(
        self,
        token_ids: list[int],
        logprobs: list[TokenLogprobs] | None,
        reason: FinishReason | None,
        error: str | None = None,
    ) -> Update:
        prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        routes = None
        if self._routes and token_ids:
            routes, self._routes = self._routes, []
        return Update(
            self.request.id,
            token_ids,
            logprobs,
            prompt_logprobs,
            self.num_cached_tokens,
            self.scheduled_at or 0.0,
            self.num_preemptions,
            reason,
            error,
            routes=routes,
            candidate_scores=None if prompt_logprobs is None else self._candidate_scores,
        )

    def _banned_token_ids(self) -> Sequence[int]:
        num_generated = len(self.tokens) - self.num_prompt_tokens
        banned = self._always_banned
        if num_generated < self.request.min_tokens and not (
            self.constraint and self.constraint.must_end
        ):
            banned = [*banned, *self.request.early_banned_token_ids]
        if words := self._bad_words_after.get(self.tokens[-1]):
            banned = banned + [
                word[-1]
                for word in words
                if len(word) - 1 <= num_generated and self.tokens[1 - len(word) :] == word[:-1]
            ]
        return banned


def _cut(runs: Any, start: int, end: int) -> list[tuple[int, Any]]:
    """A span's part of the one run that a prompt's input is."""
    [(_, rows)] = runs
    return [(start, rows[start:end])]

"""Steps a scheduler by hand over the fake model, and audits the cache after every step."""

import random
from collections import Counter, defaultdict
from itertools import takewhile
from operator import eq

from stoker.contracts.batch import Sampling
from stoker.contracts.cache import NO_PAGE, NO_SLOT, PAGE_TOKENS
from stoker.contracts.runner import StepLimits
from stoker.engine.messages import Request
from stoker.engine.pacing import Pacer
from stoker.engine.scheduler import Scheduler
from stoker.engine.spec_decode.draft_model import ModelDrafter, ModelGuesser
from stoker.engine.spec_decode.speculator import Speculator
from tests.engine.fake_model import VOCAB_SIZE, FakeRunner, answer_alone, first_read, layout

SCORED = Sampling(prompt_logprobs=0)


def text(seed, length):
    """Tokens that share no page with those of another seed."""
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def num_common(ours, theirs):
    """The length of their common prefix."""
    return sum(takewhile(bool, map(eq, ours, theirs)))


def request(id, prompt, max_tokens=1, sampling=None, **fields):
    return Request(id, prompt, sampling or Sampling(seed=id), max_tokens, **fields)


def answer_of(updates):
    """A request's updates, joined as `answer_alone` gives them."""
    assert not any(update.finish_reason for update in updates[:-1])
    assert all(update.prompt_logprobs is None for update in updates[1:])
    return (
        [token for update in updates for token in update.token_ids],
        [logprob for update in updates for logprob in update.logprobs or ()],
        updates[0].prompt_logprobs,
        updates[-1].finish_reason,
    )


def slots_of(state):
    slots = [state.state_slot, *(slot for _, slot in state.state_writes)]
    return [slot for slot in slots if slot != NO_SLOT]


class Oracle:
    """A drafter that is sure of itself and knows the answers, but spoils some of their tokens."""

    step_cost = 0.0

    def __init__(self, windows, error_rate, is_recurrent=False):
        self.cache, self.error_rate = layout(0, windows, is_recurrent), error_rate
        self.rng = random.Random(0)
        self.answers = {}

    def chances(self, sequence, limit, floor):
        return [1.0] * limit

    def draft(self, counts):
        return {sequence: self._guess(sequence, count) for sequence, count in counts.items()}

    def forget(self, sequence):
        self.answers.pop(sequence, None)

    def _guess(self, sequence, count):
        if sequence not in self.answers:
            self.answers[sequence] = answer_alone(sequence.request, self.cache)[0]
        rest = self.answers[sequence][len(sequence.tokens) - sequence.num_prompt_tokens :]
        return [
            (token + (self.rng.random() < self.error_rate)) % VOCAB_SIZE
            for token in [*rest, *[1] * count][:count]
        ]


def draft_model(
    windows=(None,), num_pages=1000, max_tokens=64, context=2048, step_cost=0.1, num_slots=0
):
    """With the model's own windows it agrees with the model. With others, only by chance."""
    cache, limits = layout(num_pages, windows, num_slots), StepLimits(max_tokens, 16, 16, context)
    runner = FakeRunner(cache, limits)
    return ModelDrafter(runner, cache, limits, step_cost=step_cost, prefix_caching=True)


class Rig:
    def __init__(
        self,
        num_pages=1000,
        windows=(None,),
        num_slots=0,
        max_tokens=64,
        max_sequences=8,
        max_outputs=16,
        prefix_caching=True,
        by_priority=True,
        drafter=None,
        max_drafts=4,
        row_cost=0.05,
        stages=1,
        async_scheduling=False,
        token_gap=None,
        key_cost=0.0,
    ):
        self.cache = layout(num_pages, windows, num_slots)
        limits = StepLimits(
            max_tokens, max_sequences, max_outputs, 2048, stages, async_scheduling, 2
        )
        self.runner = FakeRunner(self.cache, limits)
        self.draft_runner = drafter._runner if isinstance(drafter, ModelDrafter) else None
        if (draft := self.draft_runner) and async_scheduling:
            self.runner.draft_model = draft
            costs = {"step_cost": drafter.step_cost, "prefix_caching": True}
            drafter = ModelGuesser(self.runner, draft.cache, draft.limits, **costs)
        self.drafter, self.row_cost = drafter, row_cost
        self.key_cost, self.num_products, self.delay = key_cost, 0, 0.0
        speculator = drafter and Speculator(drafter, max_drafts, self.clock)
        self.scheduler = Scheduler(
            self.cache,
            limits,
            prefix_caching=prefix_caching,
            by_priority=by_priority,
            speculator=speculator,
            pacer=token_gap and Pacer(token_gap, {None: 0.001}, stages=stages, clock=self.clock),
        )
        self.requests = {}
        self.updates = defaultdict(list)
        self.finished = []  # ids, in order
        self.stats = None

    def clock(self):
        """The time so far, in steps of one row."""
        runners = [(self.runner, 1)]
        if self.draft_runner:
            runners.append((self.draft_runner, self.drafter.step_cost))
        return (
            self.delay
            + self.key_cost * self.num_products
            + sum(
                cost * (each.num_steps + self.row_cost * (each.num_computed - each.num_steps))
                for each, cost in runners
            )
        )

    def add(self, *requests):
        self.requests |= {request.id: request for request in requests}
        self.runner.media |= {id(request.sampling): request.media for request in requests}
        self.scheduler.add(requests)
        self._take_report()

    def abort(self, *ids):
        self.scheduler.abort(ids)
        self._take_report()

    def step(self):
        """Take a turn as the engine does, and return what it submitted: {id: (start, end)}."""
        if self.scheduler.chunker.turn:
            self.runner.encode(*self.scheduler.chunker.take_turn()[1:])
        batch = self.scheduler.schedule()
        self._audit()
        owners = {id(state.tokens): key for key, state in self.scheduler._queues.live.items()}
        in_halves = self.scheduler.is_unsettled
        if batch:
            (self.runner.begin if in_halves else self.runner.submit)(batch)
            self.num_products += sum(sum(range(span.start, span.end)) for span in batch)
        is_waiting = self.scheduler.chunker.turn and not self.scheduler.num_in_flight
        if not (is_waiting or (batch and self.scheduler.has_room)):
            self.scheduler.complete(self.runner.collect())
        if in_halves:
            self.runner.finish(batch)
        self._take_report()
        return {owners[id(span.tokens)]: (span.start, span.end) for span in batch}

    def run(self, *requests):
        """Add requests, finish all work and check every answer. Returns the steps."""
        self.add(*requests)
        steps = []
        while self.scheduler.has_work:
            steps.append(self.step())
            assert len(steps) < 20_000, "no progress"
        assert self.stats.kv_cache_usage == self.stats.num_running == self.stats.num_waiting == 0
        if self.draft_runner:
            self.drafter._cache.pages.check([])
            if snapshots := self.drafter._cache.snapshots:
                snapshots.pool.check([])
        for key, asked in self.requests.items():
            answer, alone = answer_of(self.updates[key]), answer_alone(asked, self.cache)
            if answer[-1] == "abort":
                assert answer[0] == alone[0][: len(answer[0])]
            else:
                assert answer == alone
        return steps

    def tokens(self, id):
        return answer_of(self.updates[id])[0]

    def cached(self, id):
        return self.updates[id][0].num_cached_tokens

    def _take_report(self):
        report = self.scheduler.report()
        self.stats = report.stats
        for update in report.updates:
            self.updates[update.id].append(update)
            if update.finish_reason:
                self.finished.append(update.id)
        self._audit()
        if self.scheduler.num_in_flight:
            return
        for state in self.scheduler._queues.running:  # between steps, nothing of a draft is left
            assert not state.num_awaited
            assert len(state.tokens) <= state.num_tokens + (state.request.max_tokens == 0)
            assert {*map(len, state.page_tables)} <= {-(-state.num_computed // PAGE_TOKENS)}
            assert not state.state_writes

    def _audit(self):
        scheduler = self.scheduler
        queues = scheduler._queues
        waiting = sorted(queues.waiting.members.values(), key=lambda state: state.priority_key)
        assert queues.waiting.first is (waiting[0] if waiting else None)
        assert queues.running == sorted(queues.running, key=lambda state: state.priority_key)
        assert Counter(queues.running + waiting) == Counter(queues.live.values())
        assert not any(table for state in waiting for table in state.page_tables)

        held = []
        for state in queues.running:
            for spec, table in zip(self.cache.groups, state.page_tables, strict=True):
                first = first_read(spec, state.num_computed) // PAGE_TOKENS
                assert table[:first].count(NO_PAGE) == first
                assert NO_PAGE not in table[first:]
                held += table[first:]
        scheduler._cache.pages.check(held)
        assert not any(map(slots_of, waiting))
        if snapshots := scheduler._cache.snapshots:
            snapshots.pool.check(slot for state in queues.running for slot in slots_of(state))
            assert not snapshots.promised and snapshots._trails.keys() <= set(queues.running)

"""Agents on a hybrid model: a request computes what has changed, and at most 64 tokens more."""

import random
from dataclasses import dataclass
from functools import reduce
from itertools import count, islice

import pytest

from stoker.contracts.batch import Sample, Sampling
from stoker.contracts.cache import FULL
from stoker.contracts.runner import StepLimits
from stoker.engine.messages import Markers, Request
from stoker.engine.scheduler import Scheduler
from stoker.engine.stepper import Stepper
from stoker.graph.cache_layout import PageLayout
from stoker.loader.memory import CacheConfig, Demand, plan_cache
from stoker.machine import Memory
from tests.engine.fake_model import check_slots
from tests.engine.rig import num_common, slots_of
from tests.support.tiers import full, slow

START, END, THINK, UNTHINK, SYSTEM, USER, TOOL, ASSISTANT, NEWLINE = range(9)
MARKERS = Markers(frozenset([END]), (THINK, UNTHINK))
SLACK = 64
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def words(rng, least, most):
    return rng.choices(range(10, 1000), k=rng.randint(least, most))


@dataclass
class Message:
    role: int
    content: list
    reasoning: list = ()


def render(messages, style):
    """Qwen keeps the reasoning since the user last spoke, and Nemotron its markers before that.

    LFM keeps only that of the last reply.
    """
    keeper = ASSISTANT if style == "lfm" else USER
    kept = max((n for n, each in enumerate(messages) if each.role == keeper), default=0)
    tokens = []
    for number, message in enumerate(messages):
        tokens += [START, message.role, NEWLINE]
        if message.role == ASSISTANT and number >= kept:
            tokens += [THINK, NEWLINE, *message.reasoning, UNTHINK]
        elif message.role == ASSISTANT and style == "nemotron":
            tokens += [THINK, UNTHINK]
        tokens += [*message.content, END, NEWLINE]
    return [*tokens, START, ASSISTANT, NEWLINE, THINK, NEWLINE]


def agent(rng, system, style="qwen", after_reply=lambda messages: None):
    """Yields each request's prompt and reply. A turn is a question and up to three tool calls."""
    messages = [Message(SYSTEM, system)]
    for _ in range(20):
        for role in [USER, *[TOOL] * rng.randint(0, 3)]:
            messages.append(Message(role, words(rng, 10, 200)))
            reply = Message(ASSISTANT, words(rng, 5, 40), words(rng, 20, 90))
            yield render(messages, style), [*reply.reasoning, UNTHINK, *reply.content, END]
            messages.append(reply)
            after_reply(messages)


def fold(state, tokens):
    return reduce(lambda state, token: hash((state, token)), tokens, state)


class Reciter:
    """A runner that says the replies that it is given, and checks the state that each ends in."""

    def __init__(self, cache):
        self.cache, self.scripts, self.states, self.num_computed = cache, {}, {}, {}

    def submit(self, batch):
        check_slots(batch, self.cache.num_slots)
        self.samples = []
        for span in batch:
            id, start = span.sampling.seed, span.start
            state = self.states[span.state_slot] if start else 0
            for end, slot in span.state_writes:
                state = self.states[slot] = fold(state, span.tokens[start:end])
                start = end
            assert span.page_tables[0][-1] < self.cache.num_pages
            self.num_computed[id] += max(0, min(span.end, span.num_prompt_tokens) - span.start)
            if span.first_output < span.end:
                self.samples.append(Sample(self.scripts[id][span.end], None))
                if self.scripts[id][span.end] == END:
                    assert state == fold(0, span.tokens)

    def collect(self):
        return self.samples


def serve(agents, available=24 * GIB, **flags):
    """The tokens that each request computed beyond what its conversation had not seen before.

    The memory is planned as for Qwen3.5-35B-A3B, with no flag and so much beside the weights.
    """
    pages = PageLayout(320 * KIB, (FULL,), {}, slot_bytes=63 * MIB)
    limits, memory = StepLimits(512, 256, 256, 262_144), Memory(available, available)
    plan = plan_cache([Demand(0, 0, pages)], limits, memory, CacheConfig(**flags))
    [cache] = plan.caches
    assert cache.num_pages * pages.page_bytes + cache.num_slots * pages.slot_bytes < available
    assert plan.sequences >= len(agents)
    scheduler = Scheduler(cache, limits, prefix_caching=True, by_priority=False)
    runner, rng, ids = Reciter(cache), random.Random(0), count()
    stepper, live, seen, excess = Stepper(runner, scheduler), {}, {}, []
    due = dict.fromkeys(agents, 0)  # the step at which its tool or its user answers

    def ask(asker, prompt, reply):
        id = next(ids)
        known = num_common(prompt, seen.get(asker, seen.get("first", [])))
        seen[asker] = runner.scripts[id] = prompt + reply
        seen.setdefault("first", prompt)
        runner.num_computed[id], live[id] = known - len(prompt), asker
        stop = frozenset([END])
        scheduler.add([Request(id, prompt, Sampling(seed=id), 999, 0, stop, markers=MARKERS)])

    for step in count():
        for asker in [each for each, time in due.items() if time <= step or not live]:
            del due[asker]
            if asked := next(asker, None):
                ask(asker, *asked)
        if not live:
            break
        stepper.advance()
        for update in scheduler.report().updates:
            if update.finish_reason:
                excess.append(runner.num_computed[update.id])
                due[live.pop(update.id)] = step + rng.randint(1, 100)
                held = [slot for each in scheduler._queues.running for slot in slots_of(each)]
                scheduler._cache.snapshots.pool.check(held)
    return excess


@pytest.mark.parametrize("style", ["qwen", "nemotron", "lfm"])
def test_twenty_turns_that_strip_old_reasoning_in_a_few_slots(style):
    rng = random.Random(1)
    excess = serve([agent(rng, words(rng, 700, 700), style)], available=GIB)
    assert len(excess) > 40 and max(excess) <= SLACK


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=full) for seed in (1, 2, 3))])
@slow
def test_sixteen_conversations_at_once(seed):
    rng = random.Random(seed)
    system = words(rng, 700, 700)
    excess = serve([agent(random.Random(rng.random()), system) for _ in range(16)])
    assert len(excess) > 16 * 40 and max(excess) <= SLACK


def test_six_slots_each_keep_conversations_that_share_nothing():
    rng = random.Random(0)
    agents = [agent(random.Random(number), words(rng, 300, 300)) for number in range(16)]
    assert max(serve([islice(each, 8) for each in agents], max_mamba_cache_size=96)) <= SLACK


def test_a_last_message_that_is_not_kept_leaves_no_pins_behind():
    def reminded(rng):
        messages = [Message(SYSTEM, words(rng, 300, 300))]
        for _ in range(20):
            messages.append(Message(USER, words(rng, 100, 200)))
            reply = Message(ASSISTANT, words(rng, 20, 40), words(rng, 20, 40))
            prompt = render([*messages, Message(USER, words(rng, 100, 100))], "qwen")
            yield prompt, [*reply.reasoning, UNTHINK, *reply.content, END]
            messages.append(reply)

    assert max(serve([reminded(random.Random(0))], max_mamba_cache_size=20)) <= SLACK


def test_a_new_conversation_resumes_after_the_system_message():
    def strangers(rng):
        system = Message(SYSTEM, words(rng, 700, 700))
        for _ in range(30):
            yield render([system, Message(USER, words(rng, 100, 900))], "qwen"), [END]

    assert max(serve([strangers(random.Random(0))], available=GIB)) <= SLACK


def test_an_agent_that_blanks_its_old_tool_results():
    def blank(messages):
        for old in [each for each in messages if each.role == TOOL][:-3]:
            old.content = [NEWLINE]

    rng = random.Random(0)
    assert max(serve([agent(rng, words(rng, 700, 700), after_reply=blank)])) <= SLACK


def test_a_client_that_writes_tool_calls_anew_keeps_the_reasoning_before_them():
    def long_calls(rng):
        messages = [Message(SYSTEM, words(rng, 50, 50)), Message(USER, words(rng, 50, 50))]
        for _ in range(5):
            reply = Message(ASSISTANT, words(rng, 100, 100), words(rng, 100, 200))
            yield render(messages, "qwen"), [*reply.reasoning, UNTHINK, *reply.content, END]
            reply.content = words(rng, 100, 100)
            messages += [reply, Message(TOOL, words(rng, 50, 50))]

    assert max(serve([long_calls(random.Random(0))])) <= SLACK

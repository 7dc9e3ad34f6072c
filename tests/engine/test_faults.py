"""An exception in one request's work ends that request, and changes no other's answer."""

import random

import pytest

from stoker.engine.stepper import Stepper
from tests.engine.fake_model import FakeGrammar, answer_alone
from tests.engine.rig import Oracle, Rig, answer_of, request, text
from tests.engine.test_random_workloads import random_request, random_rig
from tests.support.tiers import seeds


class Panic(BaseException):
    """As a Rust library raises."""


class Minefield:
    """Steps a rig as the engine does, over a runner that raises on some requests' positions."""

    def __init__(self, rig):
        self.rig, self.mines, self.failed = rig, {}, {}
        rig.step = self.step
        self._stepper = Stepper(self, rig.scheduler)

    def add(self, asked, mine):
        self.mines[id(asked.sampling)] = mine
        self.rig.add(asked)
        self.failed[asked.id] = self.rig.requests.pop(asked.id)

    def submit(self, batch):
        self._tread(batch)
        self.rig.runner.submit(batch)

    def begin(self, batch):
        if self.rig.runner.num_steps % 2:  # so either half may be the one that fails
            self._tread(batch)
        self.rig.runner.begin(batch)

    def finish(self, batch):
        self._tread(batch)
        self.rig.runner.finish(batch)

    def _tread(self, batch):
        for span in batch:
            if span.start <= self.mines.get(id(span.sampling), -1) < span.end:
                for each in batch:  # the step has got half way
                    self.rig.runner.states |= {slot: None for _, slot in each.state_writes}
                raise ValueError("a mine")

    def encode(self, item, tokens):
        self.rig.runner.encode(item, tokens)

    def collect(self):
        return self.rig.runner.collect()

    def step(self):
        self._stepper.advance()
        self.rig._take_report()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("seed", seeds(60, quick_every=10))
def test_a_step_that_raises(seed, drafts, overlap):
    rng = random.Random(seed)
    rig = random_rig(rng, 81, drafts, overlap, is_recurrent=seed >= 40)
    field, stems = Minefield(rig), [text(0, 81), text(1, 81)]
    longest_range = min(rig.runner.limits.max_tokens, rig.runner.limits.max_outputs)
    for number in range(12):
        asked = random_request(rng, number, 81, stems, longest_range)
        if rng.random() < 0.3:
            field.add(asked, rng.randrange(len(asked.prompt_token_ids) + 5))
        else:
            rig.add(asked)
        for _ in range(rng.choice([0, 0, 0, 2, 9])):
            if rig.scheduler.has_work:
                rig.step()
    rig.run()

    for number, asked in field.failed.items():
        answer, alone = answer_of(rig.updates[number]), answer_alone(asked, rig.cache)
        if "a mine" in (rig.updates[number][-1].error or ""):
            assert answer[0] == alone[0][: len(answer[0])]
        else:  # it found that position in the cache, or ended before it
            assert answer == alone


def test_those_who_share_a_page_with_the_culprit_compute_it_themselves(caplog):
    rig = Rig()
    Minefield(rig).add(request(0, text(0, 20)), mine=18)
    rig.run(request(1, text(0, 17), 3))
    assert [each.error for each in rig.updates[0]] == [
        "The request has failed in the model's step: ValueError('a mine')"
    ]
    assert "Traceback" in caplog.text


def test_a_runner_that_fails_on_everything_is_not_a_requests_fault():
    rig = Rig()
    Minefield(rig)
    rig.runner.submit = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.run(request(0, text(0, 20)))


@pytest.mark.parametrize("method", ["__init__", "advance", "look_ahead"])
@pytest.mark.parametrize("fault", [KeyError, Panic])
def test_a_grammar_that_raises(method, fault):
    def fail(*_):
        raise fault("broken")

    broken = type("Broken", (FakeGrammar,), {method: fail})
    rig = Rig(drafter=Oracle((None,), error_rate=0))
    rig.drafter._guess = lambda sequence, count: [1] * count
    rig.add(request(0, text(0, 20), 9, constrain=lambda: broken(1)))
    del rig.requests[0]
    rig.run(request(1, text(0, 20), 9))
    assert "broken" in rig.updates[0][-1].error


def test_a_drafter_that_raises_costs_only_speed(caplog):
    rig = Rig(drafter=Oracle((None,), error_rate=0))
    rig.drafter.draft = lambda counts: 1 / 0
    rig.run(request(0, text(0, 20), 9))
    assert caplog.text.count("Drafting has failed") == 1

"""Several steps in flight: ahead of a draw, a grammar or drafts, and in a pipeline's stages."""

from functools import partial

import pytest

from stoker.contracts.batch import Sampling
from stoker.engine.spec_decode.lookup import LookupDrafter
from tests.engine.fake_model import FakeGrammar
from tests.engine.rig import Oracle, Rig, draft_model, request, text


def test_a_step_is_submitted_before_the_last_one_is_read():
    rig = Rig(async_scheduling=True)
    rig.add(request(0, text(0, 5), 3))
    assert rig.step() == {0: (0, 5)}
    assert not rig.updates
    assert rig.step() == {0: (5, 6)}
    assert len(rig.tokens(0)) == 1
    assert rig.run() == [{0: (6, 7)}, {}]  # and none beyond the limit


def test_the_draw_after_a_stop_is_dropped():
    rig = Rig(async_scheduling=True)
    only = Sampling(allowed_token_ids=[3])
    steps = rig.run(request(0, text(0, 5), 9, only, stop_token_ids=frozenset([3])))
    assert steps == [{0: (0, 5)}, {0: (5, 6)}, {}]
    assert rig.tokens(0) == [3]


def test_a_page_that_a_pending_token_fills_is_cached_under_the_real_one():
    rig = Rig(async_scheduling=True)
    rig.run(request(0, text(0, 5), 40, Sampling(allowed_token_ids=[1, 2])))
    rig.run(request(1, text(0, 5) + rig.tokens(0)))
    assert rig.cached(1) == 32


def test_a_grammar_is_in_every_step_and_none_waits_for_it():
    rig = Rig(async_scheduling=True)
    held = request(1, text(1, 5), 6, constrain=partial(FakeGrammar, 1))
    steps = rig.run(request(0, text(0, 5), 6), held)
    assert [sorted(step) for step in steps] == [*[[0, 1]] * 6, []]


@pytest.mark.parametrize("constrain", [None, partial(FakeGrammar, 3)])
@pytest.mark.parametrize("error_rate", [0, 0.3, 1])
@pytest.mark.parametrize("num_slots", [0, 16])
def test_drafts_follow_drafts_that_are_still_being_checked(error_rate, constrain, num_slots):
    drafter = Oracle((None,), error_rate, bool(num_slots))
    rig = Rig(num_slots=num_slots, async_scheduling=True, drafter=drafter)
    steps = rig.run(request(0, text(0, 5), 41, constrain=constrain))
    assert all(steps[:-4])  # near its end, it may have no room for a further step
    assert rig.stats.num_draft_tokens
    if (error_rate, constrain) == (0, None):
        assert steps == [{0: (0, 5)}, *({0: (at, at + 5)} for at in range(5, 45, 5)), {}]


def test_lookup_keeps_its_pace_through_a_loop():
    only, found = Sampling(allowed_token_ids=[3]), {}
    for overlaps in (False, True):
        rig = Rig(async_scheduling=overlaps, drafter=LookupDrafter(1, 12))
        found[overlaps] = rig.run(request(0, [3] * 20, 101, only))
    assert found[True] == [*found[False], {}] and len(found[False]) == 21


@pytest.mark.parametrize("num_slots", [0, 40])
def test_a_draft_model_drafts_behind_the_step_in_flight(num_slots):
    rig = Rig(num_slots=num_slots, async_scheduling=True, drafter=draft_model(num_slots=num_slots))
    assert all(rig.run(request(0, text(0, 5), 41))[:-2])
    assert rig.stats.num_accepted_tokens == rig.stats.num_draft_tokens > 28


def test_a_step_waits_for_drafts_that_hold_the_slots_of_newcomers():
    rig = Rig(num_slots=8, max_sequences=4, async_scheduling=True, drafter=Oracle((None,), 0, True))
    rig.add(request(0, text(0, 5), 30))
    assert [rig.step(), rig.step()] == [{0: (0, 5)}, {0: (5, 9)}]
    steps = rig.run(*(request(id, text(id, 5), 9) for id in range(1, 4)))
    assert [len(step) for step in steps[:3]] == [0, 4, 4]


def test_stages_share_the_streams():
    rig = Rig(stages=2)
    steps = rig.run(*(request(id, text(id, 4), 5) for id in range(4)))
    assert [sorted(step) for step in steps if step] == [[0, 1, 2, 3], *[[0, 1], [2, 3]] * 4]


def test_the_chunks_of_a_prompt_follow_each_other_through_the_stages():
    rig = Rig(stages=3, max_tokens=16)
    rig.add(request(0, text(0, 48)))
    assert [rig.step(), rig.step()] == [{0: (0, 16)}, {0: (16, 32)}]
    assert rig.scheduler.num_in_flight == 2
    rig.run()

"""Several steps in flight: looking ahead over a draw, and the stages of a pipeline."""

from functools import partial

from stoker.contracts.batch import Sampling
from tests.engine.fake_model import FakeGrammar
from tests.engine.rig import Rig, request, text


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


def test_a_grammar_is_in_every_step():
    rig = Rig(async_scheduling=True)
    held = request(1, text(1, 5), 6, constrain=partial(FakeGrammar, 1))
    steps = rig.run(request(0, text(0, 5), 6), held)
    assert [sorted(step) for step in steps if step] == [[0, 1]] * 6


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

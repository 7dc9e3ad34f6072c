"""A hybrid model's state slots. The random workloads have them too."""

import pytest

from tests.engine.rig import Oracle, Rig, request, text


@pytest.mark.parametrize("windows", [(None,), (24,), (None, 24), ()])
def test_a_hit_needs_a_snapshot_as_well_as_pages(windows):
    rig = Rig(windows=windows, num_slots=32, max_tokens=48)
    rig.run(request(0, text(0, 130)))  # in chunks that end at 48 and 96
    for id, length in enumerate([130, 96, 48], 1):
        rig.run(request(id, text(0, length)))
    assert [rig.cached(id) for id in (1, 2, 3)] == [96, 48, 0]


def test_the_next_turn_resumes_from_the_reply():
    rig = Rig(num_slots=32)
    rig.run(request(0, text(0, 10), 40))
    rig.run(request(1, text(0, 10) + rig.tokens(0) + text(1, 5)))
    assert rig.cached(1) == 48


def test_a_snapshot_is_not_shared_in_the_step_that_writes_it():
    steps = Rig(num_slots=32).run(request(0, text(0, 16), 2), request(1, text(0, 20)))
    assert steps[0] == {0: (0, 16), 1: (0, 20)}


def test_a_preempted_sequence_resumes_from_its_last_snapshot():
    rig = Rig(num_slots=8, max_sequences=1)
    rig.add(request(0, text(0, 30), 20, priority=1))
    for _ in range(9):
        rig.step()
    assert rig.run(request(1, [1]))[1] == {0: (32, 39)}


def test_two_slots_serve_a_sequence_however_many_drafts_it_has():
    oracle = Oracle((None,), error_rate=0.3, is_recurrent=True)
    rig = Rig(num_slots=2, max_sequences=1, drafter=oracle, max_drafts=8)
    rig.run(request(0, text(0, 20), 100))
    assert 0 < rig.stats.num_accepted_tokens < rig.stats.num_draft_tokens


def test_a_reset_forgets_the_snapshots():
    rig = Rig(windows=(), num_slots=32, max_tokens=16)
    rig.run(request(0, text(0, 40)))
    rig.scheduler.reset_prefix_cache()
    rig.run(request(1, text(0, 40)))
    assert rig.cached(1) == 0

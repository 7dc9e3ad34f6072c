"""A hybrid model's state slots and snapshots. The random workloads have them too."""

import pytest

from stoker.contracts.batch import Sampling
from tests.engine.fake_model import POISON
from tests.engine.rig import Oracle, Rig, request, text
from tests.engine.test_faults import Minefield


def rig_with(num_slots=32, **settings):
    return Rig(num_slots=num_slots, **settings)


def cached_of(rig, *prompts):
    """The hit of each prompt, run one after another."""
    ids = range(len(rig.requests), len(rig.requests) + len(prompts))
    for id, prompt in zip(ids, prompts, strict=True):
        rig.run(request(id, prompt))
    return [rig.cached(id) for id in ids]


@pytest.mark.parametrize("windows", [(None,), (24,), (None, 24), ()])
def test_a_prompt_leaves_snapshots_at_its_last_two_pages_and_no_step_is_cut(windows):
    rig = rig_with(windows=windows, max_tokens=100)
    assert rig.run(request(0, text(0, 130))) == [{0: (0, 100)}, {0: (100, 130)}]
    assert cached_of(rig, text(0, 130), text(0, 120) + text(1, 20), text(0, 70)) == [128, 112, 0]


def test_the_next_turn_resumes_from_the_reply_even_if_its_end_is_cut():
    rig = rig_with()
    rig.run(request(0, text(0, 10), 90))
    whole = text(0, 10) + rig.tokens(0)
    assert cached_of(rig, whole + text(1, 5), whole[:-9] + text(1, 20)) == [96, 80]


def test_a_long_reply_keeps_a_few_snapshots():
    rig = rig_with(num_slots=64, windows=())
    rig.run(request(0, text(0, 10), 600))
    assert rig.stats.num_snapshots == 4
    assert cached_of(rig, text(0, 10) + rig.tokens(0)[:540] + text(1, 9)) == [512]


def test_pages_without_a_state_get_a_snapshot_for_the_next_to_come():
    rig = rig_with(max_tokens=256)
    assert cached_of(rig, *(text(0, 100) + text(n, 100) for n in (1, 2, 3))) == [0, 0, 96]
    assert rig.stats.snapshot_misses == 96


def test_a_request_that_skips_the_cache_misses_no_snapshot():
    rig = rig_with(max_tokens=256)
    rig.run(request(0, text(0, 100)))
    rig.run(request(1, text(0, 100), reads_cache=False))
    assert rig.cached(1) == rig.stats.snapshot_misses == 0


@pytest.mark.parametrize("tail", [100, 300, 500, 900])
def test_an_edit_costs_at_most_twice_what_follows_it(tail):
    rig = rig_with(max_tokens=2048)
    _, hit = cached_of(rig, text(0, 2000), text(0, 2000 - tail) + text(1, tail))
    assert 2000 - hit <= max(2 * tail, 256) + 32


@pytest.mark.parametrize("max_tokens", [64, 1024])
@pytest.mark.parametrize("windows", [(None,), ()])
def test_requests_that_arrive_together_compute_their_common_prefix_once(windows, max_tokens):
    rig = rig_with(windows=windows, max_tokens=max_tokens)
    rig.run(*(request(n, text(9, 200) + text(n, 100)) for n in range(4)))
    assert [rig.cached(n) for n in range(4)] == [0, 192, 192, 192]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_wait_one_step_for_their_prompt_and_others_go_by(prefix_caching):
    rig = rig_with(num_slots=16, max_tokens=256, prefix_caching=prefix_caching)
    steps = rig.run(*(request(n, text(n // 3, 70), parent_id=n // 3) for n in range(6)))
    assert steps == [{0: (0, 70), 3: (0, 70)}, dict.fromkeys([1, 2, 4, 5], (64, 70))]


def test_nobody_waits_for_a_single_page():
    steps = rig_with().run(request(0, text(0, 16), 2), request(1, text(0, 20)))
    assert steps[0] == {0: (0, 16), 1: (0, 20)}


def test_a_preempted_sequence_resumes_from_its_last_snapshot():
    rig = rig_with(num_slots=4, max_sequences=1)
    rig.add(request(0, text(0, 30), 20, priority=1))
    for _ in range(9):
        rig.step()
    assert rig.run(request(1, [1]))[1] == {0: (32, 39)}


def test_no_more_sequences_run_than_have_two_slots():
    steps = rig_with(num_slots=5).run(*(request(n, text(n, 20), 5) for n in range(6)))
    assert max(map(len, steps)) == 2


def test_one_busy_conversation_does_not_push_out_a_quiet_one():
    rig = rig_with(num_slots=10, max_tokens=256)
    cached_of(rig, text(0, 100), *(text(1, length) for length in range(100, 1500, 50)))
    assert cached_of(rig, text(0, 90) + text(2, 40)) == [80]


@pytest.mark.parametrize("stages", [1, 2])
def test_drafts_take_only_spare_slots(stages):
    oracle = Oracle((None,), error_rate=0.1, is_recurrent=True)
    rig = rig_with(num_slots=12, max_sequences=2, drafter=oracle, max_drafts=40, stages=stages)
    cached_of(rig, text(0, 100))
    rig.run(request(1, text(1, 20), 200))
    assert 50 < rig.stats.num_accepted_tokens < rig.stats.num_draft_tokens
    assert cached_of(rig, text(0, 100), text(0, 90) + text(2, 20)) == [96, 80]


def test_drafts_get_slots_in_a_pool_that_old_snapshots_have_filled():
    oracle = Oracle((None,), error_rate=0, is_recurrent=True)
    rig = rig_with(num_slots=18, drafter=oracle, max_drafts=40)
    cached_of(rig, *(text(n, 50) for n in range(20)))
    rig.run(request(20, text(20, 20), 100))
    assert rig.stats.num_accepted_tokens >= 75


def test_a_step_past_a_stop_leaves_the_snapshots_as_they_were():
    stop = Sampling(allowed_token_ids=[3])
    for length in (46, 47, 48):
        rig = rig_with(num_slots=6, async_scheduling=True)
        rig.run(request(0, text(0, length), 9, stop, stop_token_ids=frozenset([3])))
        assert rig.runner.num_computed == length + 1
        assert cached_of(rig, [*text(0, length), 3, 3, 3, 3]) == [length // 16 * 16]


def test_a_failed_span_leaves_no_snapshot_and_who_waited_for_it_goes_on():
    rig = rig_with(max_tokens=256)
    Minefield(rig).add(request(0, text(0, 100)), mine=90)
    rig.run(request(1, text(0, 80), 3))
    assert rig.cached(1) == 0


def test_a_nan_takes_its_snapshots_with_it():
    rig = rig_with()
    rig.run(request(0, [*text(0, 40), POISON, *text(1, 40)]))
    assert rig.stats.num_snapshots == 0


@pytest.mark.parametrize("how", ["reset_prefix_cache", "drop_cache"])
def test_a_reset_forgets_the_snapshots(how):
    rig = rig_with(windows=())
    cached_of(rig, text(0, 40))
    getattr(rig.scheduler, how)()
    assert cached_of(rig, text(0, 40)) == [0]


def test_after_a_sleep_a_running_sequence_reads_no_old_slot():
    rig = rig_with()
    rig.add(request(0, text(0, 40), 30))
    for _ in range(12):
        rig.step()
    rig.scheduler.drop_cache()
    rig.runner.states.clear()
    assert rig.run()[0] == {0: (0, 52)}

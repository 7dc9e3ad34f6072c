import sys

import pytest

from stoker.contracts.batch import Sample
from stoker.contracts.runner import StepLimits
from stoker.engine.scheduler import Scheduler
from tests.engine.fake_model import layout
from tests.engine.rig import SCORED, Rig, request, text


def test_a_long_prompt_is_chunked_and_holds_up_no_stream():
    rig = Rig(max_tokens=32)
    rig.add(request(0, text(0, 4), 50), request(1, text(1, 4), 50))
    rig.step()
    steps = rig.run(request(2, text(2, 70), priority=-1))
    assert steps[:3] == [
        {2: (0, 30), 0: (4, 5), 1: (4, 5)},
        {2: (30, 60), 0: (5, 6), 1: (5, 6)},
        {2: (60, 70), 0: (6, 7), 1: (6, 7)},
    ]


def test_a_freed_slot_is_filled_in_the_next_step():
    rig = Rig(max_sequences=2)
    steps = rig.run(request(0, [1], 1), request(1, [2], 3), request(2, [3], 2))
    assert [list(step) for step in steps] == [[0, 1], [1, 2], [1, 2]]


def test_more_slots_than_tokens_starve_no_stream():
    rig = Rig(max_tokens=3, max_sequences=16)
    steps = rig.run(*(request(id, [id], 4) for id in range(6)))
    assert [list(step) for step in steps] == [[0, 1, 2]] * 4 + [[3, 4, 5]] * 4


@pytest.mark.parametrize(("by_priority", "order"), [(True, [2, 1, 3, 0]), (False, [0, 1, 2, 3])])
def test_order_of_service(by_priority, order):
    rig = Rig(max_sequences=1, by_priority=by_priority)
    rig.run(*(request(id, [1], 2, priority=p) for id, p in enumerate([5, 0, -3, 0])))
    assert rig.finished == order


@pytest.mark.parametrize("scarce", [{"max_sequences": 2}, {"max_tokens": 2}, {"num_pages": 6}])
def test_an_urgent_arrival_starts_at_once_and_evicts_the_least_urgent(scarce):
    rig = Rig(**scarce)
    rig.add(request(0, text(0, 18), 40, priority=2), request(1, text(1, 18), 40, priority=1))
    while not (rig.updates[0] and rig.updates[1]):
        rig.step()
    steps = rig.run(request(2, text(2, 40)))
    assert list(steps[0]) == [2, 1]


@pytest.mark.parametrize("scarce", [{"max_sequences": 1}, {"num_pages": 4}])
def test_an_equally_urgent_arrival_waits(scarce):
    rig = Rig(**scarce)
    rig.add(request(0, text(0, 40), 10))
    rig.step()
    rig.run(request(1, text(1, 40)))
    assert rig.finished == [0, 1]
    assert rig.stats.num_preemptions == 0


def test_nobody_is_preempted_in_vain():
    rig = Rig(num_pages=10, max_tokens=256)
    rig.add(request(0, text(0, 100), 10, priority=0), request(1, text(1, 5), 10, priority=2))
    rig.step()
    rig.run(request(2, text(2, 100), priority=1))
    assert rig.finished == [0, 1, 2]
    assert rig.stats.num_preemptions == 0


def test_nobody_is_preempted_for_a_request_whose_turn_has_not_come():
    rig = Rig(max_sequences=2, max_tokens=33)
    rig.add(request(0, [1], 20, priority=1))
    rig.step()
    steps = rig.run(request(1, text(1, 80)), request(2, text(2, 5)))
    assert [list(step) for step in steps[:3]] == [[1, 0], [1, 0], [1, 2]]


def test_a_refused_request_is_reconsidered_when_a_more_urgent_one_ends():
    rig = Rig(num_pages=10, max_tokens=256)
    rig.add(request(0, text(0, 2), 40), *(request(id, [id], 60, priority=2) for id in (1, 2)))
    rig.step()
    steps = rig.run(request(3, text(3, 140), priority=1))
    assert 0 in steps[38]
    assert 3 in steps[39]


def test_a_refused_request_is_reconsidered_when_a_window_gives_pages_back():
    rig = Rig(num_pages=12, windows=(16,), max_tokens=256)
    steps = rig.run(request(0, text(0, 160), 9), request(1, text(1, 64)))
    assert [list(step) for step in steps[:2]] == [[0], [0, 1]]


def test_a_request_does_not_start_on_pages_that_a_stream_is_about_to_need():
    rig = Rig(num_pages=3)
    rig.run(request(0, text(0, 15), 8), request(1, text(1, 20), 8))
    assert rig.stats.num_preemptions == 0


def test_the_last_in_line_keeps_its_pages_while_it_waits_for_one():
    rig = Rig(num_pages=4)
    steps = rig.run(request(0, text(0, 15), 12), request(1, text(1, 30), 10))
    assert [list(step) for step in steps] == [[0, 1]] * 3 + [[0]] * 9 + [[1]] * 7
    assert rig.stats.num_preemptions == 0


@pytest.mark.parametrize("windows", [(None,), (None, 20), (40,)])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_crowded_cache_does_not_thrash(windows, prefix_caching):
    rig = Rig(num_pages=24, windows=windows, max_tokens=32, prefix_caching=prefix_caching)
    rig.run(*(request(id, text(id, 20), 100) for id in range(12)))
    assert 0 < rig.stats.num_preemptions <= 24
    assert rig.runner.num_computed < 2 * 12 * 120


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_preempted_prompt_is_scored_once(prefix_caching):
    rig = Rig(max_sequences=1, max_outputs=20, prefix_caching=prefix_caching)
    rig.add(request(0, text(0, 70), 2, SCORED, priority=1))
    assert [rig.step(), rig.step()] == [{0: (0, 20)}, {0: (20, 40)}]
    steps = rig.run(request(1, [1]))
    assert steps[1] == {0: (32 if prefix_caching else 0, 60)}
    assert len(rig.updates[0][0].prompt_logprobs) == 69
    assert (rig.cached(0), rig.stats.num_preemptions) == (0, 1)
    assert rig.updates[0][-1].num_preemptions == 1


def test_abort_ends_running_and_waiting_requests_once():
    rig = Rig(max_sequences=1)
    rig.add(*(request(id, text(id, 20), 9) for id in range(3)))
    rig.step()
    assert (rig.stats.num_running, rig.stats.num_waiting) == (1, 2)
    assert rig.stats.kv_cache_usage == pytest.approx(2 / 1000)
    rig.abort(0, 2, 0, 77)
    assert (rig.stats.num_running, rig.stats.num_waiting, rig.stats.kv_cache_usage) == (0, 1, 0)
    rig.run()
    assert [rig.updates[id][-1].finish_reason for id in range(3)] == ["abort", "length", "abort"]
    assert rig.finished == [0, 2, 1]


def lines_run_in_32_decode_steps(context, num_waiting):
    cache = layout(context // 4 + 40, (None, 32))
    limits = StepLimits(context, 8, 8, max_context=10**6)
    scheduler = Scheduler(cache, limits, prefix_caching=True, by_priority=True)
    scheduler.add([request(0, text(0, context), 100, bad_words=[[1, 1, 2]])])
    too_long_for_now = text(0, 5 * context + 700)
    scheduler.add(request(1 + id, too_long_for_now) for id in range(num_waiting))

    def step():
        (_,) = scheduler.schedule()
        scheduler.complete([Sample(1, None)])
        scheduler.report()

    for _ in range(17):
        step()
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        for _ in range(32):
            step()
    finally:
        sys.settrace(previous)
    return lines


def test_a_decode_step_costs_the_same_whatever_the_context_and_the_queue():
    assert lines_run_in_32_decode_steps(64, 1) == lines_run_in_32_decode_steps(4096, 100)

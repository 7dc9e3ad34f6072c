import pytest

from tests.engine.rig import SCORED, Rig, request, text

LAYOUTS = [(None,), (24,), (None, 24)]


@pytest.mark.parametrize("windows", LAYOUTS)
@pytest.mark.parametrize(("length", "hit"), [(15, 0), (16, 0), (17, 16), (96, 80), (100, 96)])
def test_a_repeat_hits_all_whole_pages_before_its_last_token(windows, length, hit):
    rig = Rig(windows=windows)
    rig.run(request(0, text(0, length)))
    assert rig.run(request(1, text(0, length))) == [{1: (hit, length)}]
    assert (rig.cached(0), rig.cached(1)) == (0, hit)
    assert (rig.stats.prefix_cache_queries, rig.stats.prefix_cache_hits) == (2 * length, hit)


def test_generated_tokens_are_cached():
    rig = Rig()
    rig.run(request(0, text(0, 10), 40))
    rig.run(request(1, text(0, 10) + rig.tokens(0) + text(1, 5)))
    assert rig.cached(1) == 48


@pytest.mark.parametrize("windows", [(None,), (8,)])
def test_equal_pages_after_different_beginnings_do_not_match(windows):
    rig = Rig(windows=windows)
    rig.run(request(0, text(0, 16) + text(2, 40)))
    rig.run(request(1, text(1, 16) + text(2, 40)))
    assert rig.cached(1) == 0


def test_only_equal_salts_share():
    rig = Rig()
    salts = [None, "", "a", "\ud800"]
    for id, salt in enumerate(salts * 2):
        rig.run(request(id, text(0, 40), cache_salt=salt))
    assert [rig.cached(id) for id in range(8)] == [0] * 4 + [32] * 4


def test_caching_can_be_turned_off():
    rig = Rig(prefix_caching=False)
    for id in range(3):
        rig.run(request(id, text(0, 40)))
    assert rig.runner.num_computed == 120
    assert rig.stats.prefix_cache_queries == 0
    assert {page for page, _ in rig.runner.slots} == {0, 1, 2}


def test_a_reset_forgets_prefixes_and_spares_running_requests():
    rig = Rig()
    rig.run(request(0, text(0, 40)))
    rig.add(request(1, text(1, 40), 30))
    rig.step()
    rig.scheduler.reset_prefix_cache()
    rig.run(request(2, text(0, 40)), request(3, text(1, 40)))
    assert rig.cached(2) == rig.cached(3) == 0


@pytest.mark.parametrize("num_groups", [1, 2])
def test_eviction_takes_the_tail_of_the_least_recently_used(num_groups):
    rig = Rig(num_pages=9 * num_groups, windows=(None,) * num_groups)
    first, second = text(0, 65), text(1, 65)
    for id, prompt in enumerate([first, second, first, text(2, 33), first, second]):
        rig.run(request(id, prompt))
    assert (rig.cached(4), rig.cached(5)) == (64, 32)


def test_a_prompt_to_score_reads_no_cache_but_fills_it():
    rig = Rig()
    for id, sampling in enumerate([SCORED, None, SCORED]):
        rig.run(request(id, text(0, 40), sampling=sampling))
    assert [rig.cached(id) for id in range(3)] == [0, 32, 0]


@pytest.mark.parametrize("windows", LAYOUTS)
@pytest.mark.parametrize("max_tokens", [7, 64, 1024])
@pytest.mark.parametrize("first_sampling", [None, SCORED])
def test_requests_that_arrive_together_compute_their_prefix_once(
    windows, max_tokens, first_sampling
):
    rig = Rig(windows=windows, max_tokens=max_tokens)
    prompts = [text(9, 160) + text(id, 5) for id in range(6)]
    rig.run(
        request(0, prompts[0], sampling=first_sampling),
        *(request(id, prompts[id]) for id in range(1, 6)),
    )
    assert rig.runner.num_computed == 160 + 6 * 5


@pytest.mark.parametrize("windows", LAYOUTS)
def test_requests_that_arrive_while_their_prefix_is_computed_wait_for_it(windows):
    rig = Rig(windows=windows)
    for id in range(6):
        rig.add(request(id, text(9, 256) + text(id, 5), 3))
        rig.step()
    rig.run()
    assert rig.runner.num_computed == 256 + 6 * (5 + 2)


def test_a_page_is_shared_in_the_step_that_fills_it():
    steps = Rig().run(*(request(id, text(0, 35)) for id in range(3)))
    assert steps == [{0: (0, 35), 1: (32, 35), 2: (32, 35)}]


def test_samples_of_one_prompt_fit_where_their_copies_would_not():
    rig = Rig(num_pages=20, max_tokens=256)
    steps = rig.run(*(request(id, text(0, 161), 10) for id in range(4)))
    assert all(len(step) == 4 for step in steps)


def test_an_aborted_request_leaves_the_rest_of_the_prefix_to_the_next():
    rig = Rig(max_tokens=40)
    rig.add(request(0, text(0, 100)), request(1, text(0, 100)))
    assert rig.step() == {0: (0, 40)}
    rig.abort(0)
    assert rig.run() == [{1: (32, 72)}, {1: (72, 100)}]


@pytest.mark.parametrize("windows", LAYOUTS)
def test_an_overtaken_prompt_uses_what_the_urgent_one_computes(windows):
    rig = Rig(windows=windows)
    rig.add(request(0, text(0, 401), priority=1))
    rig.step()
    rig.run(request(1, text(0, 401)))
    assert rig.runner.num_computed < 410


def test_a_window_needs_no_more_pages_however_long_the_sequence():
    rig = Rig(num_pages=5, windows=(32,), max_tokens=32)
    rig.run(request(0, text(0, 300), 100))
    assert len(rig.tokens(0)) == 100
    assert rig.stats.num_preemptions == 0


def test_a_hit_needs_only_the_last_window():
    rig = Rig(num_pages=6, windows=(32,), max_tokens=32)
    rig.run(request(0, text(0, 201)))
    rig.run(request(1, text(0, 201)))
    rig.run(request(2, text(0, 100)))
    assert (rig.cached(1), rig.cached(2)) == (192, 0)


def test_a_hit_in_a_window_starts_without_room_for_a_whole_chunk():
    rig = Rig(num_pages=11, windows=(16,), max_tokens=128)
    rig.run(request(0, text(0, 201)))
    steps = rig.run(request(1, [1], 5), request(2, text(0, 201)))
    assert steps[0] == {1: (0, 1), 2: (192, 201)}


def test_a_hit_falls_back_to_the_longest_that_every_group_has():
    rig = Rig(windows=(None, 17, 49))
    rig.run(request(0, text(0, 161)))
    pool = rig.scheduler._cache.pages
    keys = [[key for key in pool._page_of if key[0] == group] for group in range(3)]
    for group, index in [(0, 9), (1, 8), (2, 5), (1, 4), (1, 0), (2, 0)]:
        pool.forget(keys[group][index])
    rig.run(request(1, text(0, 161)))
    assert rig.cached(1) == 4 * 16


def test_with_no_prefix_cache_only_the_samples_of_one_prompt_share_it():
    rig = Rig(prefix_caching=False, max_tokens=256)
    parents = [7, 7, 8, None]
    [step] = rig.run(*(request(id, text(0, 40), parent_id=each) for id, each in enumerate(parents)))
    assert step == {0: (0, 40), 1: (32, 40), 2: (0, 40), 3: (0, 40)}

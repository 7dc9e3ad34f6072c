"""When drafts are made, and what they leave behind. Time is the rig's own count of rows."""

import random
from array import array
from types import SimpleNamespace

import pytest

from stoker.contracts.batch import Sampling
from stoker.engine.sequence import SequenceState
from stoker.engine.spec_decode.lookup import LookupDrafter
from stoker.engine.spec_decode.speculator import Speculator
from tests.engine.rig import Oracle, Rig, draft_model, request, text

FULL = (None,)


def test_accepted_drafts_save_steps_and_are_counted():
    rig = Rig(drafter=Oracle(FULL, error_rate=0))
    steps = rig.run(request(0, text(0, 10), 14))
    assert [step[0] for step in steps] == [(0, 10), (10, 15), (15, 20), (20, 23)]
    stats = rig.stats
    assert (stats.num_drafts, stats.num_draft_tokens, stats.num_accepted_tokens) == (3, 10, 10)


@pytest.mark.parametrize("error_rate", [0, 0.3, 1])
def test_the_prefix_cache_gets_the_output_and_no_rejected_draft(error_rate):
    plain, rig = Rig(), Rig(drafter=Oracle(FULL, error_rate), max_drafts=40, max_outputs=64)
    for each in (plain, rig):
        each.run(request(0, text(0, 10), 60))
    assert rig.stats.num_draft_tokens > 30
    assert (
        rig.scheduler._cache.pages._page_of.keys() == plain.scheduler._cache.pages._page_of.keys()
    )
    rig.run(request(1, text(0, 10) + rig.tokens(0)))
    assert rig.cached(1) == 64


def test_drafts_take_no_page_or_row_that_a_request_needs():
    rig = Rig(num_pages=4, max_tokens=8, drafter=Oracle(FULL, error_rate=1), max_drafts=40)
    plain = Rig(num_pages=4, max_tokens=8)
    for each in (plain, rig):
        each.run(request(0, text(0, 4), 25), request(1, text(1, 12), 20))
    assert rig.stats.num_draft_tokens > 0
    assert (rig.runner.num_steps, rig.stats.num_preemptions) == (plain.runner.num_steps, 0)


def test_a_full_batch_gets_no_drafts():
    rig = Rig(max_tokens=256, max_sequences=100, max_outputs=256, drafter=Oracle(FULL, 0))
    rig.run(*(request(id, [1], 6) for id in range(100)))
    assert rig.stats.num_drafts == 0


def speedup(drafter, row_cost, sampling=None):
    rig = Rig(drafter=drafter, row_cost=row_cost, max_drafts=8)
    rig.run(request(0, text(0, 1), 500, sampling))
    return 500 / rig.clock()


@pytest.mark.parametrize("row_cost", [0.03, 0.25])
def test_drafting_pays_or_backs_off(row_cost):
    repeating = Sampling(allowed_token_ids=[3])
    assert speedup(LookupDrafter(1, 12), row_cost, repeating) > 2
    assert speedup(LookupDrafter(1, 12), row_cost) > 0.97
    assert speedup(draft_model(FULL, step_cost=0.1), row_cost) > 2
    assert speedup(draft_model((5,), step_cost=0.4), row_cost) > 0.97


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer():
    for max_tokens, drafts in ((10, False), (100, True)):
        rig = Rig(drafter=draft_model(step_cost=0.4))
        rig.run(request(0, text(0, 600), max_tokens))
        assert bool(rig.drafter._runner.num_computed) == bool(rig.stats.num_drafts) == drafts


@pytest.mark.parametrize(("row_cost", "count"), [(0.02, 4), (0.25, 2), (0.95, 1)])
def test_the_cost_of_a_row_is_measured_through_noise(row_cost, count):
    rng, now = random.Random(0), 0.0
    drafter = SimpleNamespace(
        step_cost=0.0,
        overlap="ahead",
        chances=lambda *_: [0.95, 0.7, 0.3, 0.12, 0.02],
        draft=lambda counts: counts,
    )
    speculator = Speculator(drafter, 5, lambda: now)
    for step in range(40):
        rows = rng.randint(1, 8)
        speculator.propose([], 1, 0)
        hiccup = 5 if step % 9 == 0 else 1
        now += (1 + step / 40) * (1 + row_cost * (rows - 1)) * rng.uniform(0.99, 1.01) * hiccup
        speculator.step_done(1, rows)
    sequence = SequenceState(request(0, [1], 100), (0, 0), 1)
    assert speculator.propose([sequence], 1, 100) == {sequence: count}


def look_up(drafter, sequence, count):
    if not drafter.chances(sequence, count, 0):
        return None
    return list(drafter.draft({sequence: count})[sequence])


@pytest.mark.parametrize("seed", range(50))
def test_lookup_finds_the_latest_of_the_longest_matches(seed):
    rng = random.Random(seed)
    shortest, longest = sorted(rng.choices(range(1, 7), k=2))
    tokens = rng.choices([0, 1, 256, 65536], k=60)  # their bytes also match out of step
    matches = [
        (length, end)
        for length in range(shortest, longest + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = (tokens[max(matches)[1] :] * 5)[:5] if matches else None
    sequence = SequenceState(request(0, tokens), (0, 0), 1)
    assert look_up(LookupDrafter(shortest, longest), sequence, 5) == expected


def test_lookup_keeps_its_place_in_a_copy_and_finds_it_again_after_an_edit():
    passage = [*range(10, 20), 1, 2, *range(20, 30), 1, 2, *range(30, 40)]
    drafter, sequence = LookupDrafter(1, 2), SequenceState(request(0, passage), (0, 0), 1)
    for new, expected in (
        ([17, 18], [19, 1]),
        ([19, 1, 2], [20, 21]),
        ([20, 99], None),
        ([22], [23, 24]),
    ):
        sequence.tokens += array("i", new)
        sequence.num_tokens += len(new)
        assert look_up(drafter, sequence, 2) == expected

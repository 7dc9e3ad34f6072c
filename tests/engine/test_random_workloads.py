"""Whatever else goes on, each request gets the answer it would get alone, and no state is lost."""

import random
from functools import partial
from itertools import pairwise

import pytest

from stoker.contracts.batch import Sampling
from stoker.engine.messages import Markers
from stoker.engine.spec_decode.lookup import LookupDrafter
from tests.engine.fake_model import POISON, VOCAB_SIZE, FakeAdapter, FakeGrammar, FakeItem, layout
from tests.engine.rig import Oracle, Rig, draft_model, request, text
from tests.support.tiers import seeds

WINDOWS = [(None,), (None, None), (1,), (16,), (17,), (40,), (None, 20), (8, 33), (24, None, 24)]
SALTS = [None, None, None, "", "a"]
OVERLAPS = [{"async_scheduling": True}, {"async_scheduling": True}, {"stages": 2}, {"stages": 3}]


def random_drafter(rng, windows, is_recurrent):
    model = draft_model(
        rng.choice([windows, windows, rng.choice(WINDOWS)]) or (None,),
        num_pages=rng.choice([3, 12, 1000]),
        max_tokens=rng.choice([16, 256]),
        context=rng.choice([40, 2048]),
        num_slots=rng.choice([32, 35, 100]) if is_recurrent else 0,
    )
    oracle = Oracle(windows, rng.choice([0, 0.1, 0.5]), is_recurrent)
    return rng.choice([LookupDrafter(1, 4), model, oracle, oracle])


def random_slots(rng, max_sequences):
    """From too few for all the sequences to more than are of use."""
    return rng.choice([2, 5, *(2 * max_sequences + spare for spare in (0, 1, 3, 8, 100))])


def random_rig(rng, max_context, drafts, overlap, is_recurrent):
    windows = rng.choice([*WINDOWS, ()] if is_recurrent else WINDOWS)
    max_tokens = rng.choice([1, 3, 7, 16, 33, 64, 256])
    max_sequences = rng.choice([1, 2, 5, 16, 16])
    least = layout(0, windows).pages_needed(max_context, max_tokens)
    return Rig(
        num_pages=int(least * rng.choice([1, 1, 1.3, 2, 3, 10])),
        windows=windows,
        num_slots=random_slots(rng, max_sequences) if is_recurrent else 0,
        max_tokens=max_tokens,
        max_sequences=max_sequences,
        max_outputs=max_sequences + rng.choice([0, 5, 100]),
        prefix_caching=rng.random() < 0.85,
        by_priority=rng.random() < 0.6,
        drafter=random_drafter(rng, windows, is_recurrent) if drafts else None,
        max_drafts=rng.choice([1, 5, 40]),
        row_cost=rng.choice([0.05, 0.05, 0.5]),
        token_gap=rng.choice([None, 1, 8]),
        **(rng.choice(OVERLAPS) if overlap else {}),
    )


def random_media(rng, length, longest_range):
    ends = [*range(0, length, rng.choice([5, 12, 40])), length]
    return [
        FakeItem(
            *(start, end, rng.choice([b"a", b"a", b"b"]), is_bidirectional),
            *(rng.choice([0, 9, 99]), -end),
        )
        for start, end in pairwise(ends)
        for is_bidirectional in [end - start <= longest_range and rng.random() < 0.6]
        if rng.random() < 0.7
    ]


def random_request(rng, id, max_context, stems, longest_range):
    length = rng.choice([rng.randrange(1, max_context), rng.randrange(1, 35), 16, 32, 33])
    shared = rng.choice(stems)[: rng.choice([length, rng.randint(0, length)])]
    prompt = shared + text(rng.random(), length - len(shared))
    if rng.random() < 0.03:
        prompt[rng.randrange(length)] = POISON
    salt = rng.choice(SALTS)
    sampling = Sampling(
        seed=rng.randrange(2),
        top_k=SALTS.index(salt),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )
    room = max_context - length
    stops = frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 1])))
    return request(
        id,
        prompt,
        rng.choice([0, 1, room, rng.randint(1, room), rng.randint(1, room)]),
        sampling,
        min_tokens=rng.choice([0, 10]),
        stop_token_ids=stops,
        early_banned_token_ids=stops,
        bad_words=[text(rng.random(), rng.randint(1, 3)) for _ in range(rng.choice([0, 0, 6]))],
        constrain=rng.choice([None, None, partial(FakeGrammar, rng.getrandbits(40))]),
        priority=rng.randint(-1, 1),
        cache_salt=salt,
        reads_cache=id % 7 != 3,
        media=random_media(rng, length, longest_range) if rng.random() < 0.2 else (),
        adapter=FakeAdapter(rng.choice([b"x", b"y", b"z"])) if rng.random() < 0.2 else None,
        parent_id=rng.choice([None, None, 0, 1]),
        markers=Markers(frozenset({5}), (6, 7)),
    )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("seed", seeds(160, quick_every=10))
def test_random_workload(seed, drafts, overlap):
    rng = random.Random(seed)
    max_context = rng.choice([48, 81, 130])
    rig = random_rig(rng, max_context, drafts, overlap, is_recurrent=seed >= 100)
    longest_range = min(rig.runner.limits.max_tokens, rig.runner.limits.max_outputs)
    stems = [text(0, max_context), text(1, max_context)]
    for id in range(rng.randint(4, 16)):
        rig.add(random_request(rng, id, max_context, stems, longest_range))
        for _ in range(rng.choice([0, 0, 1, 2, 5, 30])):
            if rig.scheduler.has_work:
                rig.step()
        if rng.random() < 0.15:
            rig.abort(rng.randint(0, id))
        if rng.random() < 0.03:
            rig.scheduler.reset_prefix_cache()
        if rig.finished and rng.random() < 0.3:  # a conversation's next turn
            earlier = rig.requests[rng.choice(rig.finished)]
            stems.append([*earlier.prompt_token_ids, *rig.tokens(earlier.id)])
    rig.run()
    assert sorted(rig.finished) == sorted(rig.requests)

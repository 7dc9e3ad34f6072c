import pytest

from stoker.contracts.batch import Sampling
from tests.engine.fake_model import POISON
from tests.engine.rig import SCORED, Rig, answer_of, request, text

ONE_OR_TWO = Sampling(allowed_token_ids=[1, 2])


def outcome(*arguments, **fields):
    rig = Rig()
    rig.run(request(0, *arguments, **fields))
    return rig.tokens(0), rig.updates[0][-1].finish_reason


def test_a_stop_token_is_included_and_beats_the_length():
    only_two = Sampling(allowed_token_ids=[2])
    assert outcome([2], 3, only_two) == ([2, 2, 2], "length")
    assert outcome([2], 3, only_two, stop_token_ids={2}) == ([2], "stop")
    assert outcome([2], 1, only_two, stop_token_ids={2}) == ([2], "stop")


def test_min_tokens_masks_for_exactly_that_long():
    stop_at_two = {"stop_token_ids": {2}, "early_banned_token_ids": {2}}
    tokens = outcome([0], 9, ONE_OR_TWO, min_tokens=3, bad_words=[[1] * 4], **stop_at_two)
    assert tokens == ([1, 1, 1, 2], "stop")


def test_bad_words_are_never_completed():
    assert outcome([0], 5, ONE_OR_TWO, bad_words=[[1]]) == ([2] * 5, "length")
    tokens, _ = outcome([0], 6, ONE_OR_TWO, bad_words=[[1, 1], [2, 2]])
    assert tokens in ([1, 2] * 3, [2, 1] * 3)


def test_bad_words_do_not_begin_in_the_prompt():
    assert outcome([5, 6], 2, ONE_OR_TWO, bad_words=[[1], [6, 2], [6, 2, 2]]) == ([2, 2], "length")


@pytest.mark.parametrize("length", [1, 2, 16, 17, 100])
def test_zero_max_tokens_scores_the_prompt_and_draws_nothing(length):
    rig = Rig()
    rig.run(request(0, text(0, length), 0, SCORED))
    (update,) = rig.updates[0]
    assert (update.token_ids, update.finish_reason) == ([], "length")
    assert len(update.prompt_logprobs) == rig.runner.num_computed == length - 1


def test_a_request_for_nothing_ends_without_a_step():
    rig = Rig()
    assert rig.run(request(0, text(0, 17), 0)) == []
    assert answer_of(rig.updates[0]) == ([], [], None, "length")


@pytest.mark.parametrize(
    ("doomed", "cause"),
    [
        (request(1, [1], 5, ONE_OR_TWO, bad_words=[[1], [2, 2]]), "rule out all"),
        (request(1, [1, POISON, 1], 5), "not finite"),
        (request(1, [1, POISON, 1, 1], 5, SCORED), "scored"),
    ],
)
def test_an_impossible_token_fails_its_request_alone(doomed, cause):
    rig = Rig()
    rig.run(request(0, text(0, 5), 5), doomed, request(2, text(2, 5), 5, SCORED))
    assert [rig.updates[id][-1].finish_reason for id in range(3)] == ["length", "error", "length"]
    assert cause in rig.updates[1][-1].error
    assert rig.updates[1][-1].is_invalid == (cause == "rule out all")

import pickle

import numpy as np
import pytest

from stoker import RequestError, SamplingParams

NAN, INF = float("nan"), float("inf")
NOT_NUMBERS = [NAN, INF, -INF, True, "1", None, [1], 10**5000]
NOT_INTEGERS = [1.5, True, "1", NAN, 2**64]
NOT_IDS = [[-1], [2**31], [1.5], [True], ["1"], "1", 1, [[1]], {1: 1}]
NOT_TEXTS = [[""], [1], ["\ud800"], 1, [None]]
BAD = {
    "n": [0, 10**6, *NOT_INTEGERS],
    "temperature": [-0.1, 2.1, *NOT_NUMBERS],
    "top_p": [0, 1.1, *NOT_NUMBERS],
    "top_k": [-2, *NOT_INTEGERS],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "presence_penalty": [-2.1, 2.1, *NOT_NUMBERS],
    "frequency_penalty": [-2.1, 2.1, *NOT_NUMBERS],
    "repetition_penalty": [0, -1, 1e39, 1e-46, *NOT_NUMBERS],
    "seed": [-(2**63) - 1, *NOT_INTEGERS],
    "max_tokens": [0, -1, *NOT_INTEGERS],
    "min_tokens": [-1, 17, *NOT_INTEGERS],
    "stop": ["", *NOT_TEXTS],
    "bad_words": ["word", ["w"] * 2000, *NOT_TEXTS],
    "stop_token_ids": NOT_IDS,
    "allowed_token_ids": [[], *NOT_IDS],
    "logit_bias": [[1], {"a": 1}, {"-1": 1}, {True: 1}, *({1: each} for each in NOT_NUMBERS)],
    "logprobs": [-2, *NOT_INTEGERS],
    "prompt_logprobs": [-2, *NOT_INTEGERS],
    "truncate_prompt_tokens": [0, -2, *NOT_INTEGERS],
    "ignore_eos": [1, "false", None],
    "output_kind": [1, "DELTA"],
    "structured_outputs": [{"regex": "a"}],
    "thinking_token_budget": [-2, *NOT_INTEGERS],
    "logprob_token_ids": [[-1], [1] * 257, 1],
    "stream_interval": [0, *NOT_INTEGERS],
    "extra_args": [{"a": 1}],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_names_its_field(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=name) as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name
        assert len(str(caught.value)) < 200


def test_rules_between_fields():
    with pytest.raises(RequestError, match="n must be 1 at temperature 0"):
        SamplingParams(n=2, temperature=0)
    with pytest.raises(RequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_values_are_normalised():
    greedy = SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.1, seed=-1, stop="a")
    assert greedy == SamplingParams(temperature=0, stop=["a"], structured_outputs=None)
    assert SamplingParams(temperature=1e-300).temperature == 0.01
    assert SamplingParams(logit_bias={"5": 1e9, 6: -101}).logit_bias == {5: 100, 6: -100}


def test_numpy_values_become_plain():
    params = SamplingParams(top_k=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.arange(2))
    assert [type(each) for each in (params.top_k, params.top_p, *params.stop_token_ids)] == [
        int,
        float,
        int,
        int,
    ]


def test_copies_are_independent():
    params = SamplingParams(stop=["a"])
    for copy in (params.clone(), pickle.loads(pickle.dumps(params))):
        assert copy == params
        copy.stop.append("b")
    assert params.stop == ["a"]

"""What the engine is asked to do for a request."""

import json
from contextlib import nullcontext

import pytest

from stoker import EngineArgs, RequestError, SamplingParams, StartError
from stoker.contracts.batch import Sampling
from stoker.errors import warn_once
from stoker.llm.model import Model
from stoker.llm.request import GenerationRequest
from tests.llm.parrot import CONTEXT, END_OF_TURN, VOCAB_SIZE
from tests.text.vocabularies import EOS


def start(**keywords):
    return Model(EngineArgs("parrot", **keywords))


@pytest.fixture
def model(parrot):
    return start()


def request(model, prompt="a", **params):
    return model.prepare(GenerationRequest(prompt, SamplingParams(**params))).requests[0]


def test_every_field_reaches_the_runner(model):
    fields = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
        "presence_penalty": -0.4,
        "seed": 11,
        "logit_bias": {5: 2.0},
        "allowed_token_ids": [5, 6],
        "logprobs": 3,
        "prompt_logprobs": 0,
    }
    assert request(model, **fields).sampling == Sampling(**fields)


def test_extreme_values_fit_the_kernels(model):
    sampling = request(model, top_k=2**40, top_p=1e-300, seed=-2).sampling
    assert (sampling.top_k, sampling.top_p, sampling.seed) == (0, 1e-30, 2**64 - 2)
    assert request(start(max_logprobs=-1), logprobs=-1).sampling.logprobs == VOCAB_SIZE


def test_seeds(model):
    def seeds(model, **params):
        prepared = model.prepare(GenerationRequest("a", SamplingParams(n=3, **params)))
        return [each.sampling.seed for each in prepared.requests]

    assert seeds(model, seed=2**64 - 2) == [2**64 - 2, 2**64 - 1, 0]
    first = seeds(model)
    assert len({*first, *seeds(model), *seeds(start(seed=1))}) == 9
    assert seeds(start()) == first


def test_stop_ids(model):
    assert request(model, stop_token_ids=[9]).stop_token_ids == {9, EOS, END_OF_TURN}
    ignoring = request(model, stop_token_ids=[9], ignore_eos=True, min_tokens=2)
    assert ignoring.stop_token_ids == {9}
    assert ignoring.early_banned_token_ids == {9, EOS, END_OF_TURN}


def test_a_bad_word_is_banned_with_and_without_a_space(model):
    runs = request(model, bad_words=["the"]).bad_words
    assert sorted(model.tokenizer.decode(run) for run in runs) == [" the", "the"]


def test_lengths_are_clamped_to_the_context(model):
    nearly_full = [5] * (CONTEXT - 3)
    assert request(model, nearly_full, max_tokens=None).max_tokens == 3
    clamped = request(model, nearly_full, max_tokens=CONTEXT, min_tokens=9)
    assert (clamped.max_tokens, clamped.min_tokens) == (3, 3)
    assert (
        model.prepare(GenerationRequest([5] * CONTEXT, SamplingParams(), score_only=True))
        .requests[0]
        .max_tokens
        == 0
    )


def test_truncation_keeps_the_tail(model):
    prepared = model.prepare(
        GenerationRequest("x" * 100_000 + "yz", SamplingParams(truncate_prompt_tokens=3))
    )
    assert (prepared.prompt, model.tokenizer.decode(prepared.prompt_token_ids)) == ("yz", "<s>yz")
    fitted = request(model, [5] * 1000, truncate_prompt_tokens=-1, max_tokens=10)
    assert (len(fitted.prompt_token_ids), fitted.max_tokens) == (CONTEXT - 10, 10)


@pytest.mark.parametrize(
    ("prompt", "params", "param", "complaint"),
    [
        ([], {}, "prompt", "empty"),
        (None, {}, "prompt", "string or a list"),
        ({}, {}, "prompt", "needs the key"),
        ({"prompt": 3}, {}, "prompt", "a string"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "prompt", "multi_modal_data"),
        ({"prompt": "a", "cache_salt": ""}, {}, "cache_salt", "empty"),
        ("\ud800", {}, "prompt", "surrogate"),
        ([VOCAB_SIZE], {}, "prompt", "vocabulary"),
        ([1, -1], {}, "prompt", "vocabulary"),
        ([5] * CONTEXT, {}, "prompt", f"^This model's maximum context length is {CONTEXT} tokens"),
        ("x" * 3000, {}, "prompt", "3000 characters"),
        ("a", {"bad_words": ["x" * 257]}, "bad_words", "at most 256 characters"),
        ("a", {"stop": "x" * 4097}, "stop", "at most 4096 characters"),
        ("a", {"max_tokens": CONTEXT + 1}, "max_tokens", "maximum context length"),
        ("a", {"truncate_prompt_tokens": CONTEXT + 1}, "truncate_prompt_tokens", "at most"),
        ("a", {"logprobs": 21}, "logprobs", "max_logprobs"),
        ("a", {"prompt_logprobs": -1}, "prompt_logprobs", "max_logprobs"),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias", "vocabulary"),
        ("a", {"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids", "vocabulary"),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids", "vocabulary"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_requests(model, prompt, params, param, complaint):
    with pytest.raises(RequestError, match=complaint) as caught:
        request(model, prompt, **params)
    assert caught.value.param == param


@pytest.mark.parametrize("keep", [None, 3])
def test_a_huge_prompt_is_never_tokenised_whole(model, monkeypatch, keep):
    lengths, encode = [], model.tokenizer.encode

    def spy(text, add_special_tokens):
        lengths.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(model.tokenizer, "encode", spy)
    with nullcontext() if keep else pytest.raises(RequestError, match="1000000 characters"):
        request(model, "x" * 10**6, truncate_prompt_tokens=keep)
    assert 0 < sum(lengths) <= 16 * CONTEXT


def test_allowed_tokens_that_are_all_ruled_out_are_refused(model):
    [letter] = model.tokenizer.encode("a", add_special_tokens=False)
    for params in (
        {"allowed_token_ids": [EOS, 9], "stop_token_ids": [9], "min_tokens": 1},
        {"allowed_token_ids": [letter], "bad_words": ["a"]},
        {"allowed_token_ids": [letter, EOS], "bad_words": ["a"], "min_tokens": 1},
    ):
        with pytest.raises(RequestError, match="None of allowed_token_ids"):
            request(model, **params)
    assert request(model, allowed_token_ids=[EOS]).sampling.allowed_token_ids == [EOS]
    assert request(model, allowed_token_ids=[letter, EOS], min_tokens=1).min_tokens == 1


def test_params_are_checked_again_on_use(model):
    params = SamplingParams()
    params.temperature = float("nan")
    with pytest.raises(RequestError, match="temperature"):
        model.prepare(GenerationRequest("a", params))


def test_priority_needs_its_policy(model, caplog):
    warn_once.cache_clear()
    for _ in range(2):
        model.prepare(GenerationRequest("a", SamplingParams(), priority=1))
    assert caplog.text.count("has no effect unless --scheduling-policy") == 1
    prepared = start(scheduling_policy="priority").prepare(
        GenerationRequest("a", SamplingParams(), priority=-3)
    )
    assert prepared.requests[0].priority == -3


def test_where_defaults_come_from(parrot, tmp_path, caplog):
    parrot.generation_config |= {"temperature": 0.6, "top_k": 20, "top_p": None, "do_sample": False}
    assert start().info.default_sampling == {"temperature": 0.6, "top_k": 20}
    assert start(generation_config="vllm").info.default_sampling == {}
    overridden = start(override_generation_config={"top_k": 5, "top_z": 1})
    assert overridden.info.default_sampling == {"temperature": 0.6, "top_k": 5}
    assert "top_z" in caplog.text
    (tmp_path / "generation_config.json").write_text(json.dumps({"min_p": 0.1, "eos_token_id": 9}))
    from_folder = start(generation_config=str(tmp_path))
    assert from_folder.info.default_sampling == {"min_p": 0.1}
    assert 9 in request(from_folder).stop_token_ids


def test_max_new_tokens_is_a_cap_only_if_the_operator_set_it(parrot):
    parrot.generation_config["max_new_tokens"] = 4096
    assert start().info.default_sampling == {"max_tokens": CONTEXT}
    parrot.generation_config["max_new_tokens"] = 4
    assert request(start(), max_tokens=9).max_tokens == 9
    assert (
        request(start(override_generation_config={"max_new_tokens": 4}), max_tokens=9).max_tokens
        == 4
    )


@pytest.mark.parametrize(
    "keywords",
    [
        {"override_generation_config": {"temperature": 5}},
        {"generation_config": "no/such/folder"},
        {"chat_template": "{% broken"},
    ],
)
def test_bad_settings_fail_before_the_weights_load(parrot, keywords):
    with pytest.raises(StartError):
        start(**keywords)
    assert parrot.times_loaded == 0


def test_a_bad_tokenizer_leaves_no_weights_loaded(parrot, folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(StartError, match="damaged"):
        start()
    assert parrot.times_loaded == parrot.times_closed == 1

"""Sampling masks and the scores of a student's tokens, against transformers."""

import base64
import io

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stoker import LLM, EngineArgs, RequestError, SamplingParams, StartError
from tests.server.harness import COMPLETIONS, STOKER, launch
from tests.support.checkpoints import random_model, random_tokens, reference_logprobs, save
from tests.support.tiers import slow

MASKED = {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
SMALL = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 24, "threads": 1}
NGRAM = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}
PROMPT = random_tokens(60)
GENERATE = "/inference/v1/generate"


@pytest.fixture(scope="module")
def model():
    return random_model("llama", num_hidden_layers=2)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("teacher"))


@pytest.fixture(
    scope="module",
    params=[
        NGRAM,
        pytest.param({"backend": "torch"}, marks=slow),
        pytest.param({"tensor_parallel_size": 2, "engine_process": True}, marks=slow),
    ],
)
def llm(folder, request):
    return LLM(folder, **SMALL, **MASKED, **request.param)


def generate(llm, *options, prompt=PROMPT):
    usual = {"seed": 1, "max_tokens": 1, "top_k": 5, "ignore_eos": True}
    params = [SamplingParams(**usual | each) for each in options]
    return llm.generate([{"prompt_token_ids": prompt}] * len(params), params, use_tqdm=False)


def test_named_tokens_are_scored_at_each_position(llm, model):
    expected = reference_logprobs(model, PROMPT)[:-1]
    ids = torch.randint(expected.shape[1], (59, 7), generator=torch.Generator().manual_seed(0))
    ragged = [row[: number % 4] for number, row in enumerate(ids[35:].tolist())]
    whole, other = generate(llm, {"prompt_logprob_token_ids": ids, "n": 2}, {"prompt_logprobs": 1})
    np.testing.assert_allclose(whole.prompt_token_id_logprobs, expected.gather(1, ids), atol=2e-4)
    assert whole.prompt_logprobs is other.prompt_token_id_logprobs is None

    asked = {"prompt_logprob_token_ids": ragged, "prompt_logprob_start": 35, "prompt_logprobs": 2}
    [late] = generate(llm, asked)
    assert (late.num_cached_tokens, late.prompt_logprobs[:36]) == (32, [None] * 36)
    found = zip(late.prompt_token_id_logprobs, late.prompt_logprobs[36:], strict=True)
    for named, row, token, (scores, best) in zip(
        ragged, expected[35:], PROMPT[36:], found, strict=True
    ):
        padded = [*row[named], *[-np.inf] * (3 - len(named))]
        np.testing.assert_allclose(scores, padded, atol=2e-4)
        assert best.keys() == {token, *row.topk(2).indices.tolist()}
    [alone] = generate(llm, {"prompt_logprob_token_ids": []}, prompt=[5])
    assert alone.prompt_token_id_logprobs.shape == (0, 0)


def test_masks_are_what_the_filters_of_transformers_keep(llm, model):
    asked = [{"top_k": 3, "n": 2}, {"top_k": 40, "top_p": 0.7}, {"top_k": 1000, "min_p": 0.3}]
    asked = [each | {"temperature": 0.8, "max_tokens": 12} for each in asked]
    asked[1]["logprobs"] = 2
    for fields, result in zip(asked, generate(llm, *asked), strict=True):
        for sample in result.outputs:
            scores = reference_logprobs(model, PROMPT + sample.token_ids[:-1])[-12:] / 0.8
            scores = MinPLogitsWarper(fields.get("min_p", 0.0))(None, scores)
            scores = TopKLogitsWarper(fields["top_k"])(None, scores)
            scores = TopPLogitsWarper(fields.get("top_p", 1.0))(None, scores)
            kept = [row.isfinite().nonzero()[:, 0].tolist() for row in scores]
            assert [sorted(each) for each in sample.sampling_mask.token_ids] == kept
            if "logprobs" in fields:
                assert all(len(each) <= 3 for each in sample.logprobs)
            else:
                assert sample.logprobs is None
    assert generate(llm, {"temperature": 0})[0].outputs[0].sampling_mask is None


def test_a_mask_has_all_that_tie_or_its_request_fails(tmp_path, caplog):
    model = random_model("llama", num_hidden_layers=1, tie_word_embeddings=False)
    model.lm_head.weight.data.zero_()
    llm = LLM(save(model, tmp_path), **SMALL, **MASKED)
    few, many = generate(llm, {"top_k": 2, "allowed_token_ids": range(35)}, {"top_k": 2})
    assert few.outputs[0].sampling_mask.token_ids == [list(range(35))]
    assert (many.outputs[0].finish_reason, many.outputs[0].token_ids) == ("error", [])
    assert "too many for a sampling mask" in caplog.text


def test_what_cannot_be_had_is_refused(llm):
    name = "prompt_logprob_token_ids"
    for fields, complaint in [
        ({name: [[1]] * 58}, "has 58 rows, but the prompt has 59"),
        ({name: [[10**6]] * 59}, "in the vocabulary"),
        ({name: [[-2]] * 59}, "at least -1"),
        ({name: [[0.5]] * 59}, "an integer"),
        ({name: np.ones(59, np.int32)}, "rows of token ids"),
        ({name: [[1] * 257]}, "at most 256 ids in a row"),
        ({name: [[1] * 256] + [[]] * 2**15}, "8388608 in all"),
        ({"prompt_logprob_start": 3}, "needs prompt_logprobs"),
        ({"prompt_logprob_start": 59, "prompt_logprobs": 0}, "below the prompt's last"),
        ({"top_k": 0}, "top_k must be from 1 to 1024"),
        ({"logprob_token_ids": [1]}, "rules out logprob_token_ids"),
    ]:
        with pytest.raises(RequestError, match=complaint):
            generate(llm, fields)
    with pytest.raises(StartError, match="needs --logprobs-mode processed_logprobs"):
        EngineArgs("any", return_sampling_mask=True)


def test_both_travel_on_the_route_of_tokens_alone(folder, model):
    flags = "--return-sampling-mask --logprobs-mode processed_logprobs --dtype float32 --threads 1"
    with launch(STOKER, folder, *flags.split()) as server:
        server.wait_until_ready()
        sampling = {"top_k": 4, "max_tokens": 5, "seed": 0, "ignore_eos": True, "logprobs": 4}
        body = {"token_ids": PROMPT, "sampling_params": sampling}
        [choice] = server.json(GENERATE, body)["choices"]
        tops = [each["top_logprobs"] for each in choice["logprobs"]["content"]]
        masks = choice["sampling_mask"]
        assert [set(each) for each in masks] == [{x["token_id"] for x in each} for each in tops]
        chunks = server.stream(GENERATE, body)
        assert [each["choices"][0]["sampling_mask"] for each in chunks] == [[x] for x in masks]

        named = {"prompt_logprob_token_ids": [[3, 9]], "prompt_logprob_start": 58}
        body["sampling_params"] = sampling | named
        file = base64.b64decode(server.json(GENERATE, body)["prompt_token_id_logprobs"])
        expected = reference_logprobs(model, PROMPT)[58:59, [3, 9]]
        np.testing.assert_allclose(np.load(io.BytesIO(file)), expected, atol=2e-4)
        assert server.request(GENERATE, body | {"stream": True})[0] == 400
        assert server.request(COMPLETIONS, {"prompt": PROMPT, "max_tokens": 1})[0] == 200
        assert server.request(COMPLETIONS, {"prompt": PROMPT} | named)[0] == 400

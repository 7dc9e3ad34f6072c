"""Beams and named tokens, where steps overlap and logprobs come from the device."""

import pytest
import torch

from stoker import SamplingParams
from stoker.sampling_params import BeamSearchParams
from tests.support.checkpoints import random_model, random_tokens, reference_logprobs, save
from tests.support.running import generate, start
from tests.support.tiers import slow

PROMPT = random_tokens(27)


@slow
def test_beams_and_named_tokens_are_those_of_transformers(gpu, tmp_path):
    model = random_model("llama", num_hidden_layers=2)
    llm = start(save(model, tmp_path), **gpu, max_model_len=64)

    asked = [{"logprob_token_ids": [200, 3, 90]}, {"logprobs": 2}, {"logprob_token_ids": [5]}]
    params = [SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, **x) for x in asked]
    for fields, result in zip(asked, generate(llm, [PROMPT] * 3, params), strict=True):
        [output] = result.outputs
        expected = reference_logprobs(model, [*PROMPT, *output.token_ids[:-1]])[-3:]
        for row, token, position in zip(expected, output.token_ids, output.logprobs, strict=True):
            ids = fields.get("logprob_token_ids") or row.topk(2).indices.tolist()
            assert {key: each.logprob for key, each in position.items()} == pytest.approx(
                {key: row[key].item() for key in (token, *ids)}, abs=2e-4
            )

    [found] = llm.beam_search([{"prompt_token_ids": PROMPT}], BeamSearchParams(3, 8, True))
    settings = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 8}
    expected = model.generate(torch.tensor([PROMPT]), eos_token_id=None, **settings)
    assert [each.tokens for each in found.sequences] == expected.tolist()

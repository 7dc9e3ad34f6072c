"""A NaN in one request's rows fails that request, and changes no other's answer."""

import pytest
import torch

from stoker import SamplingParams
from tests.gpu.test_runner import REFERENCE
from tests.support.checkpoints import random_model, random_tokens, reference_logprobs, save
from tests.support.running import generate, start, table

POISON = 0  # which padding rows read too
PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
PAGE = random_tokens(16)
CLEAN, POISONED = [*PAGE, 7], [*PAGE, 8, POISON, 9]
THREE_PAGES = {"max_model_len": 48, "kv_cache_memory_bytes": 30_000}


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model's folder, and what transformers makes of the clean prompt."""
    model = random_model("mixtral", num_hidden_layers=2, num_local_experts=3)
    model.model.embed_tokens.weight.data[POISON] = torch.nan
    return save(model, tmp_path_factory.mktemp("poisoned")), reference_logprobs(model, CLEAN)[-1]


def assert_isolated(folder, expected, settings):
    llm = start(folder, **settings, **THREE_PAGES)
    [in_every_page] = generate(llm, [[POISON] * 47], PARAMS)
    # The first fills the page that they share, in the same step as its NaN.
    failed, beside = generate(llm, [POISONED, CLEAN], PARAMS)
    [later] = generate(llm, [CLEAN], PARAMS)

    assert in_every_page.outputs[0].finish_reason == failed.outputs[0].finish_reason == "error"
    assert beside.num_cached_tokens == 16
    for result in (beside, later):
        assert result.outputs[0].finish_reason == "length"
        assert (table(result.outputs[0].logprobs) - expected).abs().max() < 2e-4


def test_on_the_reference(poisoned):
    assert_isolated(*poisoned, REFERENCE)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(
    "gpu", ["plain", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
def test_on_a_gpu(gpu, poisoned):
    assert_isolated(*poisoned, gpu)

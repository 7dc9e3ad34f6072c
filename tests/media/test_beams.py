"""Beam search after a picture, whose rows each round finds in the cache or computes again."""

import pytest

from stoker.sampling_params import BeamSearchParams
from tests.media.test_families import PICTURES, TOLERANCE
from tests.support.running import start
from tests.support.tiers import full, slow


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"enable_prefix_caching": False, "mm_processor_cache_gb": 0}, marks=full)],
)
@pytest.mark.parametrize(
    "family", [pytest.param("qwen3_5", marks=slow), pytest.param("gemma4", marks=full)]
)
def test_beams_have_the_logprobs_of_transformers(family, settings, tiny):
    model = tiny(family)
    llm = start(model.folder, threads=1, **settings)
    text = f"Look: {model.mark}"
    prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in PICTURES]
    found = llm.beam_search(prompts, BeamSearchParams(2, 18, ignore_eos=True))
    for picture, result in zip(PICTURES, found, strict=True):
        inputs = model.inputs(text, [picture])
        for beam in result.sequences:
            tokens = beam.tokens[-18:]
            rows = model.logprobs(inputs, tokens[:-1])[-18:]
            expected = rows[range(18), tokens].sum().item()
            assert beam.cum_logprob == pytest.approx(expected, abs=18 * TOLERANCE)

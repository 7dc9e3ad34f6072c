"""Ranks as real processes, behind `LLM`."""

import json

import pytest
import torch

from stoker import SamplingParams
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.loader.load import load_runner
from stoker.loader.start import plan_model
from stoker.sampling_params import StructuredOutputsParams
from tests.models.variants import PROMPT, TOLERANCE
from tests.support.checkpoints import random_tokens
from tests.support.running import all_logprobs, generate, start, table

BOTH = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
SMALL = {"threads": 1, "max_num_batched_tokens": 32, "max_model_len": 256}


def test_a_layout_matches_one_rank_and_gives_the_same_bits_every_time(checkpoint):
    """In chunks, with drafts, beside other requests, and from a cached prefix."""
    folder = checkpoint("gpt-oss")
    tokens, expected = all_logprobs(start(folder, **SMALL), PROMPT, new=8)
    ours, alone = all_logprobs(start(folder, **BOTH, **SMALL), PROMPT, new=8)
    assert ours == tokens
    assert 0 < (alone - expected).abs().max() < TOLERANCE

    drafts = {"model": str(folder), "num_speculative_tokens": 3}
    llm = start(folder, **BOTH, **SMALL | {"max_num_batched_tokens": 50}, speculative_config=drafts)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    prompts = [random_tokens(9, 1), PROMPT, random_tokens(60, 2), PROMPT]
    for result in generate(llm, prompts, params)[1::2]:
        [output] = result.outputs
        scores = [e[token].logprob for e, token in zip(output.logprobs, tokens[-8:], strict=True)]
        assert scores == alone[range(-8, 0), tokens[-8:]].tolist()

    shape = StructuredOutputsParams(json={"enum": ["left", "right"]})
    [result] = generate(llm, [PROMPT], SamplingParams(max_tokens=30, structured_outputs=shape))
    assert json.loads(result.outputs[0].text) in ("left", "right")


@pytest.mark.slow
def test_preempted_requests_are_computed_again_on_every_stage(checkpoint):
    folder, prompts = checkpoint("gemma3"), [random_tokens(30, seed) for seed in range(8)]
    params = SamplingParams(seed=5, max_tokens=60, ignore_eos=True, frequency_penalty=0.5)

    def tokens(llm):
        return [result.outputs[0].token_ids for result in generate(llm, prompts, params)]

    tight = {"kv_cache_memory_bytes": 250_000, "max_model_len": 96}
    staged = start(folder, pipeline_parallel_size=3, **SMALL | tight)
    assert tokens(staged) == tokens(start(folder, **SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [BOTH, {"data_parallel_size": 2}], ids=str)
def test_a_hybrid_resumes_from_its_ranks_snapshots_with_the_same_bits(checkpoint, layout):
    folder = checkpoint("qwen3.5-moe")
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=-1)
    [expected] = generate(start(folder, **SMALL), [PROMPT], params)
    llm = start(folder, **layout, **SMALL)
    [first] = generate(llm, [PROMPT], params)
    again, _ = generate(llm, [PROMPT, random_tokens(40, 1)], params)
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 64)
    ours, cached, theirs = (table(each.outputs[0].logprobs) for each in (first, again, expected))
    assert torch.equal(ours, cached)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.mark.slow
def test_the_torch_backend_matches_one_rank(checkpoint):
    folder, layout = checkpoint("gpt-oss"), BOTH | {"enable_expert_parallel": True}
    _, expected = all_logprobs(start(folder, **SMALL), PROMPT, new=3)
    _, ours = all_logprobs(start(folder, backend="torch", **layout, **SMALL), PROMPT, new=3)
    torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.slow
def test_gloo_gives_the_bits_of_shared_memory(checkpoint, monkeypatch):
    """As between hosts, the native program stops at each exchange."""
    folder, layout = checkpoint("gpt-oss"), {"tensor_parallel_size": 3} | SMALL
    _, expected = all_logprobs(start(folder, **layout), PROMPT, new=4)
    monkeypatch.setattr("stoker.loader.ranks._has_cpu_kernels", lambda backend: False)
    _, ours = all_logprobs(start(folder, **layout), PROMPT, new=4)
    assert torch.equal(ours, expected)


def test_a_rank_that_cannot_load_stops_the_start_with_its_reason(checkpoint, tmp_path):
    for path in checkpoint("llama").iterdir():
        (tmp_path / path.name).symlink_to(path)
    planned = plan_model(EngineArgs(tmp_path, tensor_parallel_size=2, **SMALL))
    (tmp_path / "config.json").unlink()
    with pytest.raises(StartError, match=r"has no config\.json"):
        load_runner(planned)

"""Padded steps of uneven sequences, which replay one CUDA graph."""

import pytest

from stoker import SamplingParams
from stoker.backends.torch import ops
from tests.models.variants import TOLERANCE
from tests.support.checkpoints import random_tokens, reference_logprobs
from tests.support.running import generate, start, table


def test_no_padding_row_goes_to_an_expert(fake_gpu, checkpoint):
    model, folder = checkpoint("mixtral")
    routed, k = [], model.config.num_experts_per_tok

    def group(*arguments):
        groups = ops.group(*arguments)
        routed.append((int(groups.starts[-1]) // k, len(groups.pairs) // k))
        return groups

    fake_gpu.kernels["group"] = fake_gpu.launch(group)
    llm = start(folder, device="cuda", cudagraph_capture_sizes=[16])
    routed.clear()
    generate(llm, [random_tokens(11)], SamplingParams(max_tokens=2, ignore_eos=True))
    # Of 16 rows. The last layer's experts see only those that give an output.
    layers = model.config.num_hidden_layers
    assert routed[:layers] == [(11, 16)] * (layers - 1) + [(1, 16)]
    assert routed[-layers:] == [(1, 16)] * layers


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
@pytest.mark.parametrize("variant", ["llama", "deepseek-v3"])
def test_a_graph_of_short_contexts_splits_a_long_one(gpu, variant, checkpoint):
    model, folder = checkpoint(variant)
    llm = start(folder, **gpu, cudagraph_capture_sizes=[2])
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=-1)
    prompts = [random_tokens(3), random_tokens(135, 1)]
    for prompt, result in zip(prompts, generate(llm, prompts, params), strict=True):
        [output] = result.outputs
        expected = reference_logprobs(model, [*prompt, *output.token_ids[:-1]])[-3:]
        assert (table(output.logprobs) - expected).abs().max() < TOLERANCE

"""Running stoker on each set of kernels, and reading whole distributions from it."""

import os

import pytest
import torch

from stoker import LLM, SamplingParams, machine
from stoker.backends.cpu.library import INSTRUCTION_SETS, LIBRARY, supported_instruction_sets
from stoker.errors import StartError
from tests.support.tiers import full, slow

# The tests for a GPU also run from a checkout in which nothing has been built, or not lately.
try:
    SUPPORTED = supported_instruction_sets()
except StartError:
    if LIBRARY.exists() and not machine.has_gpu():
        raise
    SUPPORTED = []
CPU_KERNELS = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(name not in SUPPORTED, reason=f"this processor lacks {name}"),
    )
    for name in INSTRUCTION_SETS
]
ALL_KERNELS = [*CPU_KERNELS, "torch"]
# One for each vector width. The rest differ from these only in their products.
DISTINCT_KERNELS = [
    name for rank, name in enumerate(SUPPORTED) if rank == 0 or name in ("avx2", "portable")
]
BEST_KERNELS = SUPPORTED[:1]
# For a test with many cases. CI runs them all on the best kernels and on both references.
KERNELS = [
    *BEST_KERNELS,
    *(
        pytest.param(name, marks=slow if name in ("portable", "torch") else full)
        for name in (*DISTINCT_KERNELS[1:], "torch")
    ),
]


def start(folder, **settings):
    usual = {"dtype": "float32", "max_logprobs": -1, "kv_cache_memory_bytes": 64 << 20}
    if "PYTEST_XDIST_WORKER" in os.environ and "device" not in settings:
        usual["threads"] = 1  # the other cores belong to the other workers
    return LLM(str(folder), **usual | settings)


def generate(llm, prompts, params, **options):
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, params, use_tqdm=False, **options)


def table(positions):
    return torch.tensor([[entry[token].logprob for token in sorted(entry)] for entry in positions])


def all_logprobs(llm, prompt, new=1):
    """The prompt and `new` greedy tokens, and the distribution behind each but the first."""
    params = SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, logprobs=-1, prompt_logprobs=-1
    )
    [result] = generate(llm, [prompt], params)
    [output] = result.outputs
    return [*prompt, *output.token_ids], table([*result.prompt_logprobs[1:], *output.logprobs])

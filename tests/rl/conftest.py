import functools

import pytest
import torch
from safetensors.torch import load_file

from tests.models.variants import VARIANTS
from tests.support import running
from tests.support.checkpoints import random_model, random_tokens, save

PROMPT = random_tokens(35)
CPU = {"dtype": "bfloat16", "threads": 1, "kv_cache_memory_bytes": 4 << 20, "max_model_len": 128}


@functools.cache
def trained(variant):
    """The variant's model, with every weight moved."""
    family, settings = VARIANTS[variant]
    model = random_model(family, **settings)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1 + 0.2 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Gives the folders of a model from before and after its training."""

    @functools.cache
    def make(variant):
        family, settings = VARIANTS[variant]
        models = random_model(family, **settings), trained(variant)
        return [save(model, tmp_path_factory.mktemp(variant)) for model in models]

    return make


def start(folder, **settings):
    return running.start(folder, **CPU | settings)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def bits(llm):
    """Every logprob over a prompt and two more tokens."""
    return running.all_logprobs(llm, PROMPT, 2)[1].numpy().tobytes()

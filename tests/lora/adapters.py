"""Adapters that peft writes for tiny models, and what stoker and peft make of them."""

import copy
import json

import peft
import torch

from stoker import LoRARequest, SamplingParams
from tests.support import running
from tests.support.checkpoints import random_tokens, reference_logprobs
from tests.support.running import generate, table

PROMPT = random_tokens(23)
SCORING = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=-1)
SCORING.prompt_logprobs = -1
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERY = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]


class Adapter:
    def __init__(self, model, folder, number=1, **settings):
        """Both factors are random, so it changes every layer that it touches."""
        torch.manual_seed(number)
        usual = {"r": 5, "lora_alpha": 3, "target_modules": EVERY, "init_lora_weights": False}
        self.model = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**usual | settings))
        for name, weight in self.model.named_parameters():
            if "lora_magnitude_vector" in name:  # which start as the norms, and so do nothing
                weight.data *= 0.8 + 0.4 * torch.rand(weight.shape)
            elif "lora_embedding_" in name:
                weight.data *= 0.3
        self.model.eval().save_pretrained(folder, save_embedding_layers=False)
        self.folder = folder
        self.request = LoRARequest(folder.name, number, folder)


def start(folder, **settings):
    return running.start(folder, **{"threads": 1, "weight_cache_bytes": 0} | settings)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def score(llm, requests, prompts=None):
    """For each request, in one call: its tokens, and the distribution behind each but the first."""
    prompts = prompts or [PROMPT] * len(requests)
    return [
        (
            [*each.prompt_token_ids, *each.outputs[0].token_ids],
            table([*each.prompt_logprobs[1:], *each.outputs[0].logprobs]),
        )
        for each in generate(llm, prompts, SCORING, lora_request=requests)
    ]


def assert_matches(llm, model, adapters, tolerance=2e-4):
    """The adapters and the base model, all in one call."""
    *adapted, base = score(llm, [*(each.request for each in adapters), None])
    references = [*(each.model for each in adapters), model]
    for (tokens, found), reference in zip([*adapted, base], references, strict=True):
        assert (found - reference_logprobs(reference, tokens[:-1])).abs().max() < tolerance
    for _, found in adapted:  # or a lost adapter would pass
        assert (found - base[1])[: len(PROMPT) - 1].abs().max() > 3 * tolerance


def assert_same(found, expected):
    for (tokens, logprobs), (other_tokens, other_logprobs) in zip(found, expected, strict=True):
        assert tokens == other_tokens
        assert torch.equal(logprobs, other_logprobs)

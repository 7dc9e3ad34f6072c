"""Tiny random checkpoints that transformers writes, and its logprobs for them."""

import json
import random

import torch
import transformers

from tests.text.vocabularies import byte_level

VOCAB_SIZE = 301

# No size is a multiple of a vector or a tile, so every kernel meets its ragged edge.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def random_model(family, **settings):
    """Every weight is large enough to matter: norms are far from 1, and attention is sharp."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name and "bias" not in name:
                weight.uniform_(0.5, 1.5)
            elif weight.ndim == 1:
                weight.normal_(0, 0.5)
            else:
                weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5)
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return byte_level(folder)


def edit_config(folder, *, drop=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


@torch.no_grad()
def reference_logprobs(model, tokens):
    """Row `i` is the distribution of the token after `tokens[i]`."""
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

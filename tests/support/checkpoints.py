"""Tiny random checkpoints that transformers writes, and its logprobs for them."""

import copy
import json
import random
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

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


# What each family needs besides. Windows are shorter than the tests' prompts.
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 16, "sliding_window": 20, "layer_types": [SLIDING, SLIDING, FULL]}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 9}
GEMMA4 = GEMMA | {  # as the 31B: its full layers have wider heads, fewer of them, and no v_proj
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
FAMILY_SETTINGS = {
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44},
    "mixtral": {"num_local_experts": 5},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 16}
    | {"sliding_window": 20, "max_position_embeddings": 131_072},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "gemma4_unified": {key: value for key, value in GEMMA4.items() if "per_layer" not in key},
    "gpt2": {"max_position_embeddings": 128},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION_TOWERS = {
    "gemma3": VISION | {"image_size": 32, "patch_size": 2},
    "gemma4": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
}

# Options of Gemma 4, to pass as settings: the 26B's, and those of the E2B.
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 44,
}
GEMMA4_EDGE = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 10,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}


def random_model(family, **settings):
    """Every weight is large enough to matter: norms are far from 1, and attention is sharp.

    Those in `VISION_TOWERS` are multimodal, and the settings are their decoder's.
    """
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | FAMILY_SETTINGS.get(family, {}) | settings)
    if family in VISION_TOWERS:
        settings = {"text_config": settings, "vision_config": dict(VISION_TOWERS[family])}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name in ("alpha", "limit"):  # which transformers 5.17 does not read
        if f"swiglu_{name}" in settings:
            for layer in model.model.layers:
                setattr(layer.mlp.experts, name, settings[f"swiglu_{name}"])
    scalars = [item for item in model.named_buffers() if item[0].endswith("layer_scalar")]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *scalars]:
            _randomise(family, name, weight)
    return model.eval()


def _randomise(family, name, weight):
    if re.search(r"norm|\.ln_|scale$|scalar$", name) and "bias" not in name:
        weight.uniform_(0.5, 1.5)
        if family.startswith("gemma3"):
            weight -= 1  # which the model adds back
        if family.startswith("gemma4") and "q_norm" in name:
            weight *= 0.4  # since the model does not scale its scores
        if name.endswith("router.scale"):
            weight *= len(weight) ** 0.5  # which the model divides by
    elif name.endswith("sinks"):
        weight.normal_(3, 1)
    elif weight.ndim == 1 or name.endswith("bias"):
        weight.normal_(0, 0.5)
    elif family == "gpt_oss" and "experts" in name:
        gain = 4 if "gate_up" in name else 0.1  # so that some values reach the clamp at 7
        weight.normal_(0, gain * weight.shape[-2] ** -0.5)
    else:
        weight.normal_(0, 1.3 * weight.shape[0 if ".c_" in name else -1] ** -0.5)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return byte_level(folder)


def edit_config(folder, *, drop=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))


def rewrite_tensors(folder, change):
    """`change` takes a dict of all the tensors and returns the one to store."""
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path)
    return folder


def as_published(folder):
    """Respell a config as transformers 4 wrote it, or for Gemma 4, as its first files have it."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    family = config["model_type"].removesuffix("_text")
    if family == "gemma4":
        wider = next(iter(text.pop("per_layer_config").values()))
        text["global_head_dim"] = wider["head_dim"]
        text["num_global_key_value_heads"] = wider.get("num_key_value_heads")
    elif rope := text.pop("rope_parameters", None):
        if family == "gemma3":
            text["rope_local_base_freq"] = rope[SLIDING]["rope_theta"]
            text["sliding_window_pattern"] = text.pop("layer_types").index(FULL) + 1
            rope = rope[FULL]
        text["rope_theta"] = rope.pop("rope_theta")
        text["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        config["torch_dtype"] = config.pop("dtype")
    if family == "qwen3_moe":
        text["num_experts"] = text.pop("num_local_experts")
    path.write_text(json.dumps(config))
    return folder


def split_gpt_oss_experts(tensors, experts="experts"):
    """As llm-compressor stores them: three ordinary linear layers for each expert."""
    split = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - split.keys():
        mlp, _, stored = name.partition(".experts.")
        kind = "bias" if stored.endswith("bias") else "weight"
        for number, tensor in enumerate(tensors[name]):
            rows = tensor.t()
            parts = {"gate": rows[::2], "up": rows[1::2]} if "gate" in stored else {"down": rows}
            for part, values in parts.items():
                split[f"{mlp}.{experts}.{number}.{part}_proj.{kind}"] = values
    return split


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


@torch.no_grad()
def reference_logprobs(model, tokens):
    """Row `i` is the distribution of the token after `tokens[i]`."""
    torch.set_num_threads(1)  # on a busy machine, more are many times slower
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

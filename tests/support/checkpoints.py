"""Tiny random checkpoints that transformers writes, and its logprobs for them."""

import copy
import json
import math
import random
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.text.vocabularies import byte_level

VOCAB_SIZE = 301
LEARNED_BUFFERS = ("_scalar", "_bias", "tid2eid")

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
# The hybrids have attention in their second layer, and so a recurrent one before and after it.
LINEAR, CONV = "linear_attention", "conv"
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
QWEN3_5 = {
    "head_dim": 24,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 52}
NEMOTRON_H = {
    "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR],
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 20,
    "n_groups": 2,
    "ssm_state_size": 12,
    "n_routed_experts": 6,
    "moe_intermediate_size": 44,
    "moe_shared_expert_intermediate_size": 52,
    "routed_scaling_factor": 2.5,
}
GRANITE_FACTORS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE = GRANITE_FACTORS | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "num_local_experts": 5,
    "shared_intermediate_size": 52,
}
WINDOWS = {"sliding_window": 20, "layer_types": [SLIDING, FULL, SLIDING]}
LLAMA4 = {  # its chunks end within pages, and its queries grow three times in a prompt
    "head_dim": 16,
    "num_local_experts": 5,
    "intermediate_size_mlp": 84,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 24,
    "floor_scale": 20,
}
MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 256.0}
MINISTRAL3_ROPE |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
MINISTRAL3 = {
    "head_dim": 16,
    "rope_parameters": MINISTRAL3_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
M_ROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN3_VL = {"head_dim": 16, "rope_parameters": M_ROPE}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 18,
    "qk_rope_head_dim": 6,
    "v_head_dim": 20,
    "moe_intermediate_size": 44,
    "num_experts_per_tok": 3,
}
DEEPSEEK = LATENT | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"first_k_dense_replace": 1}
KIMI_LINEAR = LATENT | {"num_local_experts": 5, "layer_types": [LINEAR, FULL, LINEAR]}
KIMI_LINEAR |= {"q_lora_rank": None, "linear_num_heads": 3, "linear_head_dim": 20}
# Budgets are far shorter than the prompts. With fewer heads, many scores would tie at zero.
INDEXER = {"index_n_heads": 13, "index_head_dim": 14, "index_topk": 11}
MINIMAX_M3 = (
    {"head_dim": 16, "rotary_dim": 8, "partial_rotary_factor": 0.5}
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
    | {"dense_intermediate_size": 100, "shared_intermediate_size": 52}
    | {"index_n_heads": 2, "index_head_dim": 14, "index_block_size": 6, "index_topk_blocks": 3}
    | {"layer_types": [FULL, "indexed_attention", "indexed_attention"]}
    | {"mlp_layer_types": ["dense", "sparse", "sparse"]}
)
QWEN4 = {"hc_lowrank": 10, "indexer_n_heads": 11, "indexer_head_dim": 28, "indexer_budget": 12}
GLM5_NEXT = KIMI_LINEAR | {"q_lora_rank": 28, "qk_rope_head_dim": 0, "swiglu_limit": 1.5}
GLM5_NEXT |= INDEXER | {"index_kpool": 8, "index_topk": 16}
GLM5_NEXT |= {"mlp_layer_types": ["dense", "sparse", "sparse"]}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK_V4 = (
    {"num_key_value_heads": 1, "head_dim": 40, "qk_rope_head_dim": 10, "q_lora_rank": 28}
    | {"o_groups": 2, "o_lora_rank": 22, "sliding_window": 20, **INDEXER, "index_topk": 5}
    | {"layer_types": [SLIDING, HEAVY, SPARSE], "compress_rates": {SPARSE: 4, HEAVY: 32}}
    | {"n_routed_experts": 5, "num_experts_per_tok": 2, "num_hash_layers": 1}
    | {"intermediate_size": 44, "moe_intermediate_size": 44, "swiglu_limit": 1.5}
)
FAMILY_SETTINGS = {
    "deepseek_v32": DEEPSEEK | INDEXER,
    "glm_moe_dsa": DEEPSEEK | INDEXER | {"index_topk_freq": 4},  # whose third layer shares
    **dict.fromkeys(["minimax_m3_vl", "minimax_m3_vl_text"], MINIMAX_M3),
    **dict.fromkeys(["deepseek_v3", "kimi_k25"], DEEPSEEK),
    "glm4_moe_lite": LATENT | {"n_routed_experts": 5},
    "mistral4": LATENT
    | {
        "n_routed_experts": 5,
        "rope_parameters": MINISTRAL3["rope_parameters"] | {"mscale_all_dim": 0.3},
    },
    "kimi_linear": KIMI_LINEAR,
    "deepseek_v4": DEEPSEEK_V4,
    **dict.fromkeys(["glm5_next", "glm5_next_text"], GLM5_NEXT),
    **dict.fromkeys(["qwen4", "qwen4_text"], QWEN3_5 | QWEN4),
    **dict.fromkeys(["qwen4_moe", "qwen4_moe_text"], QWEN3_5_MOE | QWEN4),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], QWEN3_5),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"], QWEN3_5_MOE),
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": EXPERTS | {"layer_types": [CONV, FULL, CONV], "num_dense_layers": 1},
    "lfm3": {"num_hidden_layers": 4, "layer_types": [CONV, FULL, SLIDING, CONV]}
    | {"head_dim": 16, "sliding_window": 20},
    "nemotron_h": NEMOTRON_H,
    "granitemoehybrid": GRANITE,
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 5},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 16}
    | {"sliding_window": 20, "max_position_embeddings": 131_072},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "gemma4_unified": {key: value for key, value in GEMMA4.items() if "per_layer" not in key},
    "gpt2": {"max_position_embeddings": 128},
    **dict.fromkeys(["cohere2", "exaone4", "olmo3"], WINDOWS),
    "gemma2": {"head_dim": 16, "sliding_window": 20, "query_pre_attn_scalar": 9}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "glm4_moe": {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
    | {"head_dim": 16, "routed_scaling_factor": 2.5},
    "granite": GRANITE_FACTORS,
    **dict.fromkeys(["llama4", "llama4_text"], LLAMA4),
    "minimax_m2": {
        "head_dim": 16,
        "rotary_dim": 8,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    },
    "ministral3": MINISTRAL3,
    "muse_glimmer": {"head_dim": 16, "sliding_window": 20, "qk_scale_factor": 1.6}
    | {"output_multiplier": 0.8, "final_logit_softcapping": 3.0},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 52},
    "qwen2_5_vl": {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 2, 3]}},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | EXPERTS,
    "smollm3": {"no_rope_layer_interval": 2},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "out_hidden_size": 72}
VISION_TOWERS = {
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"], QWEN_VISION),
    "glm5_next": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
    | {"out_hidden_size": 72, "projection_intermediate_size": 16, "patch_size": 2},
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": {key: value for key, value in QWEN_VISION.items() if "position" not in key},
    "llama4": VISION
    | {"image_size": 28, "intermediate_size": 64}
    | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16),
    "kimi_k25": VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    "minimax_m3_vl": VISION | {"image_size": 28},
    "mistral3": VISION | {"image_size": 28},
    "muse_glimmer": VISION | {"pos_emb_height": 2, "pos_emb_width": 2, "patch_size": 2},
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


def auto_class(family):
    """The one that keeps the tower, so that a saved model has the published names."""
    if family == "mistral4" or (family in VISION_TOWERS and not family.startswith("gemma")):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(family, **settings):
    """Every weight is large enough to matter: norms are far from 1, and attention is sharp.

    Those in `VISION_TOWERS` are multimodal, and the settings are their decoder's.
    """
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | FAMILY_SETTINGS.get(family, {}) | settings)
    if family in VISION_TOWERS:
        settings = {"text_config": settings, "vision_config": dict(VISION_TOWERS[family])}
    if family == "muse_glimmer":
        settings |= {"out_hidden_size": 64, "projector_hidden_size": 16}
    if family == "minimax_m3_vl":
        settings |= {"projector_hidden_size": 16}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = auto_class(family).from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name in ("alpha", "limit"):  # which transformers 5.17 does not read
        if family == "gpt_oss" and f"swiglu_{name}" in settings:
            for layer in model.model.layers:
                setattr(layer.mlp.experts, name, settings[f"swiglu_{name}"])
    learned = [item for item in model.named_buffers() if item[0].endswith(LEARNED_BUFFERS)]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *learned]:
            _randomise(family, name, weight)
    return model.eval()


def adds_one(family, name):
    """Whether this is the weight of a norm that multiplies by 1 + weight."""
    qwen = family.startswith(("qwen3_5", "qwen3_next", "qwen4")) and "linear_attn" not in name
    muse = family == "muse_glimmer" and "layernorm" in name
    return "norm" in name and (
        qwen or muse or family.startswith(("gemma2", "gemma3", "minimax_m3"))
    )


def _randomise(family, name, weight):
    if re.search(r"norm|\.ln_|scale$|scalar$", name) and "bias" not in name:
        weight.uniform_(0.5, 1.5)
        if adds_one(family, name):
            weight -= 1
        if family.startswith("gemma4") and "q_norm" in name:
            weight *= 0.4  # since the model does not scale its scores
        if name.endswith("router.scale"):
            weight *= len(weight) ** 0.5  # which the model divides by
    elif name.endswith("A_log"):  # some heads remember for a few tokens, and some for a hundred
        count = weight.numel()
        weight.copy_(torch.linspace(-4.5, 0, count)[torch.randperm(count)].view_as(weight))
    elif name.endswith(("expert_bias", "correction_bias")):
        weight.normal_(0, 0.15)  # it sways the choice, and does not make it
    elif name.endswith("tid2eid"):  # a few tokens take one expert twice
        weight.random_(DEEPSEEK_V4["n_routed_experts"])
    elif name.endswith("sinks"):
        weight.normal_(3, 1)
    elif weight.ndim == 1 or name.endswith("bias"):
        weight.normal_(0, 0.5)
    elif family == "gpt_oss" and "experts" in name:
        gain = 4 if "gate_up" in name else 0.1  # so that some values reach the clamp at 7
        weight.normal_(0, gain * weight.shape[-2] ** -0.5)
    elif family.startswith("llama4") and ".experts." in name:
        weight.normal_(0, 1.3 * weight.shape[-2] ** -0.5)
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
        rope = rope.get(FULL, rope)
        text["rope_theta"] = rope.pop("rope_theta")
        text["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        config["torch_dtype"] = config.pop("dtype", None)
    if family == "qwen3_moe":
        text["num_experts"] = text.pop("num_local_experts")
    _respell_hybrid(family, text)
    path.write_text(json.dumps(config))
    return folder


def _respell_hybrid(family, text):
    if family.startswith(("qwen3_5", "qwen3_next")):
        text["full_attention_interval"] = text.pop("layer_types").index(FULL) + 1
    elif family == "lfm2":
        text["full_attn_idxs"] = [text.pop("layer_types").index(FULL)]
        text["block_ff_dim"] = text.pop("intermediate_size")
        text["tie_embedding"] = text.pop("tie_word_embeddings")
    elif family == "granitemoehybrid":
        older = {LINEAR: "mamba", FULL: "attention"}
        text["layer_types"] = [older[each] for each in text["layer_types"]]
        text["time_step_limit"] = [0.0, math.inf]
    elif family == "nemotron_h":
        letters = {LINEAR: "M", FULL: "*", "moe": "E", "mlp": "-"}
        text["hybrid_override_pattern"] = "".join(map(letters.get, text.pop("layers_block_type")))
        text["attention_head_dim"] = text.pop("head_dim")
        older = {"n_groups": "n_groups", "conv_kernel": "d_conv", "use_conv_bias": "conv_bias"}
        for key, name in (older | {"time_step_limit": "dt_limit"}).items():
            text[f"mamba_{name}"] = text.pop(key)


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

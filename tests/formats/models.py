"""The tiny models of these tests, and the ways in which they are looked at."""

import functools

import transformers

from stoker.checkpoint.config import Config
from stoker.checkpoint.hf import HfCheckpoint
from stoker.models import build_graph
from stoker.weights.binding import bind
from tests.support.checkpoints import (
    FULL,
    GEMMA4_EDGE,
    GEMMA4_MOE,
    LINEAR,
    random_model,
    random_tokens,
    reference_logprobs,
)
from tests.support.quantized import PACKABLE
from tests.support.running import all_logprobs, start

TWO_LAYERS = {"num_hidden_layers": 2}
DELTA_NET = {"linear_num_value_heads": 8, "linear_key_head_dim": 20, "linear_value_head_dim": 32}
DELTA_NET |= {"num_experts": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
SETTINGS = {
    # One dense layer and one of experts, so that one checkpoint has a format in both.
    "qwen3_moe": TWO_LAYERS
    | {"mlp_only_layers": [0], "moe_intermediate_size": 192, "num_experts": 3}
    | {"attention_bias": True},
    **dict.fromkeys(["qwen3_next", "qwen3_5_moe"], TWO_LAYERS | DELTA_NET),
    "nemotron_h": {"layers_block_type": [LINEAR, FULL, "moe"], "moe_latent_size": 64}
    | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_routed_experts": 3}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128},
    "granitemoehybrid": {"num_local_experts": 3, "shared_intermediate_size": 128},
    "deepseek_v3": TWO_LAYERS
    | {"num_key_value_heads": 4, "moe_intermediate_size": 64, "q_lora_rank": 64}
    | {"kv_lora_rank": 192, "qk_nope_head_dim": 40, "qk_rope_head_dim": 32, "v_head_dim": 32}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 2},
    "gpt_oss": TWO_LAYERS | {"intermediate_size": 128},
    "gemma4": GEMMA4_MOE | {"moe_intermediate_size": 64},
    "gemma4_text": GEMMA4_EDGE | {"hidden_size_per_layer_input": 32},
}
for family in "deepseek_v32", "glm_moe_dsa":
    SETTINGS[family] = SETTINGS["deepseek_v3"] | {"index_head_dim": 40}


@functools.cache
def tiny(family):
    settings = PACKABLE | SETTINGS.get(family, {})
    if family == "gpt2":
        del settings["head_dim"]
    return random_model(family, **settings)


@functools.cache
def reference(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def errors(folder, twin, **settings):
    """Over a prompt and then single tokens."""
    tokens, ours = all_logprobs(start(folder, **settings), random_tokens(37), new=3)
    return (ours - reference_logprobs(reference(twin), tokens[:-1])).abs()


def bound(folder, wanted=None, *, headers=True):
    checkpoint = HfCheckpoint(str(folder))
    config = Config(checkpoint.configs()[0])
    tensors = checkpoint.weights.tensors if headers else None
    return bind(build_graph(config), config, tensors, wanted)

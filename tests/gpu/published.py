"""The sizes of published models, and folders from which they start with dummy weights."""

import json
from pathlib import Path

from tests.text.vocabularies import byte_level
from tests.triton_kernels.ahead_of_time import CONFIGS, HYBRIDS, INDEXED

USUAL = {"dtype": "bfloat16", "max_position_embeddings": 40_960}
MODELS = {
    **{path.stem: json.loads(path.read_text()) for path in sorted(CONFIGS.glob("*.json"))},
    **{name: USUAL | sizes for name, sizes in (HYBRIDS | INDEXED).items()},
    "Llama-3.1-8B": USUAL
    | {"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128_256}
    | {"hidden_size": 4096, "intermediate_size": 14_336, "tie_word_embeddings": False}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "Qwen3-30B-A3B": USUAL
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "vocab_size": 151_936}
    | {"hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": False}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
}
# Other families' widths, with few layers and at most 64 experts, as several must fit on one GPU.
FEW = USUAL | {"num_hidden_layers": 2, "vocab_size": 32_000}
CUT_DOWN = {
    "DeepSeek-V3": FEW
    | {"model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18_432}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "first_k_dense_replace": 0}
    | {"n_routed_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    "Llama-4-Scout": FEW
    | {"model_type": "llama4_text", "hidden_size": 5120, "intermediate_size_mlp": 16_384}
    | {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    | {"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size": 8192}
    | {"interleave_moe_layer_step": 2, "no_rope_layers": [1, 0]},
    "Mixtral-8x7B": FEW
    | {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 3584}
    | {"num_attention_heads": 32, "num_key_value_heads": 8}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma-4-26B-A4B": MODELS["gemma-4-31B"]["text_config"]
    | {"hidden_size": 2816, "intermediate_size": 2112, "vocab_size": 32_000}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
    "Nemotron-3-Ultra": MODELS["Nemotron-3-Nano"]
    | {"hidden_size": 8192, "num_attention_heads": 64, "mamba_num_heads": 256}
    | {"n_routed_experts": 32, "num_experts_per_tok": 22, "vocab_size": 32_000}
    | {"moe_latent_size": 2048, "moe_intermediate_size": 5120},
    "LFM2-MoE": FEW
    | {"model_type": "lfm2_moe", "hidden_size": 2048, "intermediate_size": 7168}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "num_dense_layers": 1}
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
    | {"layer_types": ["conv", "full_attention"]},
    "Granite-4-H": FEW
    | {"model_type": "granitemoehybrid", "hidden_size": 1536, "intermediate_size": 512}
    | {"num_attention_heads": 12, "num_key_value_heads": 4, "mamba_n_heads": 48}
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
    | {"mamba_d_state": 128, "layer_types": ["linear_attention", "full_attention"]},
}
MODELS |= CUT_DOWN
TOY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 320, "head_dim": 16}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TOY |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
TOY |= {"moe_intermediate_size": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def shallow(config):
    """With two layers, one of each kind."""
    config = config.get("text_config", config)
    if "hybrid_override_pattern" in config:
        return config
    config = config | {"num_hidden_layers": 2}
    if kinds := config.get("layer_types"):
        config["layer_types"] = [kinds[0], kinds[-1]]
    return config


def toy(config):
    return {key: TOY.get(key, value) for key, value in shallow(config).items()}


def write_tokenizer(folder, size):
    """Every token has a text, so that a stream has a chunk for each."""
    path = byte_level(Path(folder)) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens |= {f"Ġw{number}": number for number in range(len(tokens), size)}
    path.write_text(json.dumps(tokenizer))


def write_model(config, folder):
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"])
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)

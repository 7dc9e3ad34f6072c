"""The sizes of published models, and folders from which they start with dummy weights."""

import json
from pathlib import Path

from tests.text.vocabularies import byte_level
from tests.triton_kernels.ahead_of_time import CONFIGS, HYBRIDS

USUAL = {"dtype": "bfloat16", "max_position_embeddings": 40_960}
MODELS = {
    **{path.stem: json.loads(path.read_text()) for path in sorted(CONFIGS.glob("*.json"))},
    **{name: USUAL | sizes for name, sizes in HYBRIDS.items()},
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

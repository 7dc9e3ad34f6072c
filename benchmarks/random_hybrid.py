"""Writes a checkpoint of Qwen3.5-0.8B's shape with random weights, for a race. Needs transformers.

    python benchmarks/random_hybrid.py hybrid
    python llama.cpp/convert_hf_to_gguf.py hybrid --outtype bf16 --no-mtp --outfile hybrid.gguf

The tokenizer is SmolLM2's, which that converter knows. It is filled up with made-up words, so that
every token that is generated has a text to stream.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
# For the soak: a state of 1 MiB, and few enough weights to answer many requests.
SMALL = {"vocab_size": 49_152, "hidden_size": 512, "num_hidden_layers": 8, "head_dim": 64}
SMALL |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
SMALL |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "intermediate_size": 1024}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="a much smaller one, for the soak")
    args = parser.parse_args()
    folder, shape = args.folder, SHAPE | SMALL if args.small else SHAPE

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer.json"
    contents = json.loads(file.read_text())
    filler = {f"Ġword{n}": n for n in range(len(tokenizer), shape["vocab_size"])}
    contents["model"]["vocab"] |= filler
    file.write_text(json.dumps(contents))

    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**shape, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main()

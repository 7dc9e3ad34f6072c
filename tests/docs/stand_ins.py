"""What the examples expect a reader to have: models, files and a trainer."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.numpy import save_file

from tests.docs.pages import ROOT
from tests.server.harness import MODEL

SMALL_MODELS = (
    MODEL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
_OTHER_MODEL = re.compile(r"\bMODEL\b|HuggingFaceTB/SmolLM2-[\w.-]+|(?:openai|Qwen)/[\w.-]+")

# Runs before the Python examples of a page.
PREAMBLES = {
    "docs/rl.md": """
from types import SimpleNamespace
from safetensors.torch import load_file

prompts = [[504, 3575, 282]]
policy = SimpleNamespace(state_dict=lambda: load_file("model.safetensors"))

def train(policy, rollouts):
    assert all(sample.logprobs for sample in rollouts[0].outputs)
"""
}


def with_small_model(text):
    return _OTHER_MODEL.sub(MODEL, text)


def fetch_models():
    """The examples themselves run offline. Returns each model's folder."""
    patterns = {"allow_patterns": ["*.json", "*.jinja", "model.safetensors"]}
    return {name: Path(snapshot_download(name, **patterns)) for name in SMALL_MODELS}


def furnish(folder, model):
    """`model` is the folder of `MODEL`."""
    Image.new("RGB", (512, 64), "red").save(folder / "photo.jpg")  # a strip makes few tiles
    (folder / "model.safetensors").symlink_to(model / "model.safetensors")
    (folder / "Qwen3-0.6B").mkdir()
    shutil.copy(ROOT / "tests/models/configs/Qwen3-0.6B.json", folder / "Qwen3-0.6B/config.json")
    width = json.loads((model / "config.json").read_text())["hidden_size"]
    for name in ("sql-adapter", "chat-adapter"):
        _write_adapter(folder / name, width)


def _write_adapter(folder, width, rank=2):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {
        f"{layer}.lora_{name}.weight": np.full(shape, 0.01, np.float32)
        for name, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    save_file(factors, folder / "adapter_model.safetensors")

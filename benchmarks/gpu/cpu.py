"""The workloads of `race.py` on all of this machine's cores, with dummy weights."""

import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.rig import flags
from benchmarks.serving import NO_DRAFTS
from stoker.backends.cpu.library import supported_instruction_sets
from stoker.machine import usable_cores
from tests.gpu.published import toy

SMOL = {"model_type": "llama", "vocab_size": 49_152, "head_dim": 64, "tie_word_embeddings": True}
SMOL |= {"max_position_embeddings": 8192, "dtype": "bfloat16"}
MODELS = {
    "SmolLM2-360M": SMOL
    | {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560}
    | {"num_attention_heads": 15, "num_key_value_heads": 5},
    "SmolLM2-1.7B": SMOL
    | {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192}
    | {"num_attention_heads": 32, "num_key_value_heads": 32},
}


def build(rig):
    """Unless the library opens. A child tries that, since a stale one would stay loaded."""
    opening = "import stoker.backends.cpu.library as x; x.supported_instruction_sets()"
    if subprocess.run([sys.executable, "-c", opening], capture_output=True).returncode:
        subprocess.run([sys.executable, "hatch_build.py"], check=True)
    rig.note("CPU", instructions=supported_instruction_sets()[0], cores=usable_cores())


def race(rig, model, **settings):
    sys.path.append(str(Path(__file__).parents[1]))  # where that script finds its neighbours
    from race import WORKLOADS, measure

    config = MODELS[model]
    if rig.is_rehearsal:
        config = toy(config) | {"vocab_size": config["vocab_size"]}
    settings |= {"device": "cpu", "load_format": "dummy", "speculative_config": NO_DRAFTS}
    words = [sys.executable, "-m", "stoker", "serve", rig.folder(config), *flags(settings)]
    for seed in range(1, 1 + min(rig.rounds, 2)):
        figures = measure(f"{shlex.join(words)} --strict --port {{port}}", list(WORKLOADS), seed)
        rig.note(f"round {seed}", **figures)

"""How long one turn of a trainer takes: sleep at level 2, update the weights, and wake.

    python benchmarks/rl.py [MODEL] [--threads 2] [--quantization int8] [--tensor-parallel-size 2]

Each figure is the median over the rounds. The first token afterwards is timed too, so that no work
can hide there. Memory is the resident size of this process and its ranks, less the trainer's copy.
"""

from __future__ import annotations

import argparse
import subprocess
import time
from os import getpid
from statistics import median

from stoker import LLM, SamplingParams
from stoker.checkpoint.hf import HfCheckpoint
from stoker.checkpoint.tensors import Tensor

MIB = 1 << 20


def resident_mib() -> float:
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,rss="], text=True)
    rows = [[*map(int, line.split())] for line in listing.splitlines()]
    return sum(kib for *family, kib in rows if getpid() in family) / 1024


def measure(llm: LLM, weights: object, rounds: int, own_mib: float) -> list[str]:
    one_token = SamplingParams(temperature=0, max_tokens=1)
    turn = {
        "sleep": lambda: llm.sleep(2),
        "update": lambda: llm.update_weights(weights),
        "wake": llm.wake_up,
        "token": lambda: llm.generate("Once upon a time", one_token, use_tqdm=False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in turn}
    sizes = {}
    for _ in range(rounds):
        for name, act in turn.items():
            began = time.perf_counter()
            act()
            seconds[name].append(time.perf_counter() - began)
            sizes[name] = resident_mib() - own_mib
    together = [*map(sum, zip(seconds["sleep"], seconds["update"], seconds["wake"], strict=True))]
    return [
        *(f"{median(seconds[name]):.2f} s" for name in ("sleep", "update", "wake")),
        f"{median(together):.2f} s ({min(together):.2f} to {max(together):.2f})",
        f"{median(seconds['token']):.2f} s",
        *(f"{sizes[name]:.0f} MiB" for name in ("token", "sleep")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--quantization")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    settings = vars(parser.parse_args())
    rounds = settings.pop("rounds")

    files = HfCheckpoint(settings["model"]).weights.open()
    held = {}
    for name in files.tensors:
        stored = files.read(name)
        held[name] = Tensor(stored.dtype, stored.array.copy())
    files.release()
    del stored
    own_mib = sum(tensor.array.nbytes for tensor in held.values()) / MIB
    llm = LLM(**settings)

    print("| From | Sleep | Update | Wake | Together | First token | Awake | Asleep |")
    print("|---|---|---|---|---|---|---|---|")
    for name, weights in {"memory": held, "a folder": min(files.paths).parent}.items():
        print("", name, *measure(llm, weights, rounds, own_mib), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()

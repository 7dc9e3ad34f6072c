"""How many tokens a second the server streams when the model costs nothing, on Linux.

    python benchmarks/frontend.py [MODEL] [--clients 64]

All but the runner is real: scheduler, tokenizer, parsers, metrics and HTTP. Such an engine runs
ahead of the front end, which then sends several chunks in one write. So a second server takes 2 ms
for a step, as a GPU might. The clients run in this process, and check that each token is a chunk.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from serving import serving

from stoker.cli.bench.client import Client
from stoker.cli.bench.load import Load, Workload
from stoker.cli.main import main as stoker_main
from stoker.cli.options import BenchArgs
from stoker.graph.runner import Batch, Sample
from stoker.llm.planned import PlannedModel

STEP_MILLISECONDS = (0, 2)
PROMPT_TOKENS = 32
FIRST_WORD = 1000  # lower ids tend to be special tokens, or bytes


class FreeRunner:
    """Walks through a stretch of the vocabulary."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    def submit(self, batch: Batch) -> None:
        self._samples = [
            Sample(FIRST_WORD + position, None)
            for span in batch
            for position in range(span.first_output, span.end)
        ]

    def collect(self) -> list[Sample]:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        return self._samples

    def close(self) -> None:
        self._samples = []


def serve(step_milliseconds: str, *flags: str) -> None:
    runner = FreeRunner(float(step_milliseconds) / 1000)
    with patch.object(PlannedModel, "load", return_value=runner):
        sys.exit(stoker_main(["serve", *flags]))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(load: Load, workload: Workload, pid: int) -> tuple[float, float]:
    """Tokens a second, and the microseconds of the server's processor time that each took."""
    before = cpu_seconds(pid)
    result = load.run(workload)
    tokens = workload.requests * workload.output_tokens
    if (result.output_tokens, result.pieces) != (tokens, tokens):
        sys.exit(f"Not every token came as a chunk: {result}")
    return result.output_tokens_per_second, (cpu_seconds(pid) - before) / tokens * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    workload = Workload(args.clients, args.clients, PROMPT_TOKENS, args.max_tokens)

    print("| Step, ms | Route | Tokens/s | Range | Server CPU, µs a token |")
    print("|---|---|---|---|---|")
    for step in STEP_MILLISECONDS:
        with serving(__file__, "serve", str(step), args.model) as (pid, url):
            for api in ("chat", "completions"):
                load = Load(Client(url, None, 60), args.model, BenchArgs(api=api, seed=0), 30000)
                load.warm_up()
                rounds = [measure(load, workload, pid) for _ in range(args.rounds)]
                rates, costs = zip(*rounds, strict=True)
                print(
                    f"| {step} | {api} | {median(rates):,.0f} "
                    f"| {min(rates):,.0f} to {max(rates):,.0f} | {median(costs):.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    else:
        main()

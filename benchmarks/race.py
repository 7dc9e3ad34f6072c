"""Races OpenAI-compatible servers in interleaved rounds, on Linux.

    python benchmarks/race.py 'stoker=stoker serve MODEL --port {port}' 'peer=... --port {port}'

A round starts each server afresh and gives all of them the same new prompts. Those are random
token ids, whose continuations repeat themselves, so turn speculative decoding off for them.
`--only agent` has real text, and is for each engine's own defaults.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from agent import turns_per_minute

from stoker.cli.bench.client import Client, read_reply
from stoker.cli.bench.load import LoadGenerator, Workload
from stoker.cli.options import BenchArgs
from stoker.errors import StokerError

# Requests, how many at once, then prompt, output and shared tokens; and the figure that counts.
WORKLOADS = {
    "decode": (Workload(1, 1, 32, 128), "stream_tokens_per_second"),
    "prefill": (Workload(1, 1, 1024, 1), "total_tokens_per_second"),
    "batch": (Workload(32, 16, 128, 64), "output_tokens_per_second"),
    "prefix": (Workload(32, 8, 32, 32, 768), "requests_per_second"),
    "long": (Workload(1, 1, 4096, 64), "stream_tokens_per_second"),
}
PATIENCE_SECONDS = 600


@contextmanager
def running(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(command.replace("{port}", str(port)))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, start_new_session=True, **quiet) as process:
        try:
            yield process, Client(f"127.0.0.1:{port}", None, PATIENCE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def await_tokens(process, client, seed):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(StokerError):
            load = LoadGenerator(
                client, client.first_model(), BenchArgs(seed=seed), vocab_size=30000
            )
            load.warm_up()
            return load
        time.sleep(0.01)
    sys.exit(f"No token came from: {shlex.join(process.args)}")


def session_mebibytes(leader):
    """The proportional set size of all its processes."""
    kibibytes = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if os.getsid(int(folder.name)) == leader:
                kibibytes += int((folder / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return kibibytes / 1024


def stall(client, load, seed):
    """A stream's longest gap in ms while a long prompt joins it, and that prompt's rate."""
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client.record, client.first_model(), [1000 + seed] * 8, 256)
        time.sleep(0.5)
        rate = load.run(Workload(1, 1, 2048, 1)).total_tokens_per_second
        gaps = [b - a for a, b in pairwise(read_reply(stream.result()).arrivals)]
    return {"stall": 1000 * max(gaps), "stall_prefill": rate}


def measure(command, names, seed):
    launched_at = time.perf_counter()
    with running(command) as (process, client):
        load = await_tokens(process, client, seed)
        figures = {"start": time.perf_counter() - launched_at}
        load.run(Workload(4, 4, 32, 4))
        for name in names:
            if name == "agent":
                figures[name] = turns_per_minute(client.url, client.first_model(), seed)
                continue
            if name == "stall":
                figures |= stall(client, load, seed)
                continue
            workload, figure = WORKLOADS[name]
            result = load.run(workload)
            if result.failures or result.short_replies:
                sys.exit(f"{name} did not complete on: {command}")
            figures[name] = getattr(result, figure)
            if name == "batch":
                figures["batch_p99_gap"] = result.gap_ms.p99
        figures["memory"] = session_mebibytes(process.pid)
        return {name: round(figure, 3) for name, figure in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument(
        "--only", nargs="*", choices=[*WORKLOADS, "stall", "agent"], default=list(WORKLOADS)
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to save every round, for chart.py")
    parser.add_argument(
        "--warm-once", action="store_true", help="one untimed launch, not one before each round"
    )
    args = parser.parse_args()
    servers = dict(server.split("=", 1) for server in args.servers)

    runs = defaultdict(list)
    for number in range(1, args.rounds + 1):
        for name, command in servers.items():
            print(f"Round {number}: {name}", file=sys.stderr)
            # Some hosts drop files from their cache after a minute or two out of use.
            if number == 1 or not args.warm_once:
                measure(command, [], seed=0)
            runs[name].append(measure(command, args.only, seed=number))
    if args.json:
        args.json.write_text(json.dumps(runs, indent=2) + "\n")
    columns = list(next(iter(runs.values()))[0])
    print(" " * 16, *(f"{column:>13}" for column in columns))
    for name, rounds in runs.items():
        medians = (statistics.median(each[column] for each in rounds) for column in columns)
        print(f"{name:16}", *(f"{median:13.4g}" for median in medians))


if __name__ == "__main__":
    main()

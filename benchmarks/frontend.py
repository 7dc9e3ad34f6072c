"""How many tokens a second the server streams when the model costs nothing, on Linux.

    python benchmarks/frontend.py [MODEL] [--clients 64]

All but the runner is real: scheduler, tokenizer, parsers, metrics and HTTP. Such an engine runs
ahead of the front end, which then sends several chunks in one write. So a second server takes 2 ms
for a step, as a GPU might. The clients only read, and the streams are checked afterwards.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import sys
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch
from urllib.parse import urlsplit

import uvloop
from serving import serving

from stoker.cli.bench.client import Recording, read_reply
from stoker.cli.main import main as stoker_main
from stoker.graph.runner import Batch, Sample
from stoker.llm.planned import PlannedModel

STEP_MILLISECONDS = (0, 2)
QUESTION = "What does a stoker do?"
ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": QUESTION}]},
    "/v1/completions": {"prompt": QUESTION},
}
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


async def fetch(url: str, route: str, max_tokens: int) -> bytes:
    """All the bytes of a streamed reply. An HTTP library would cost as much as the server."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(ROUTES[route] | options | {"max_tokens": max_tokens})
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(
        f"POST {route} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    reply = await reader.read()
    writer.close()
    return reply


async def measure(pid: int, url: str, route: str, clients: int, length: int) -> tuple[float, float]:
    """Tokens a second, and the microseconds of the server's processor time that each took."""
    began, cpu_before = time.perf_counter(), cpu_seconds(pid)
    streams = await asyncio.gather(*(fetch(url, route, length) for _ in range(clients)))
    seconds, cpu = time.perf_counter() - began, cpu_seconds(pid) - cpu_before
    for stream in streams:
        reply = read_reply(Recording(0, [(0, line) for line in stream.splitlines()]))
        if (reply.output_tokens, len(reply.arrivals)) != (length, length):
            sys.exit(f"Of {length} tokens, {len(reply.arrivals)} came as chunks.")
    return clients * length / seconds, cpu / (clients * length) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print("| Step, ms | Route | Tokens/s | Range | Server CPU, µs a token |")
    print("|---|---|---|---|---|")
    for step in STEP_MILLISECONDS:
        with serving(__file__, "serve", str(step), args.model) as (pid, url):
            for route in ROUTES:
                uvloop.run(fetch(url, route, 8))
                load = pid, url, route, args.clients, args.max_tokens
                rounds = [uvloop.run(measure(*load)) for _ in range(args.rounds)]
                rates, costs = zip(*rounds, strict=True)
                print(
                    f"| {step} | {route} | {median(rates):,.0f} "
                    f"| {min(rates):,.0f} to {max(rates):,.0f} | {median(costs):.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    else:
        main()

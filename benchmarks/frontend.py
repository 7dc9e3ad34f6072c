"""How many tokens a second the server streams when the model costs nothing, on Linux.

    python benchmarks/frontend.py [MODEL] [--clients 64]

Such an engine runs ahead of the front end, which then sends several chunks in one write. So a
second server takes 2 ms for a step, as a GPU might. The clients only read, and the streams are
checked afterwards.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import sys
import time
from statistics import median
from urllib.parse import urlsplit

import uvloop
from serving import FREE_MODEL, cpu_seconds, serving

from stoker.cli.bench.client import Recording, read_reply

STEP_MILLISECONDS = (0, 2)
QUESTION = "What does a stoker do?"
ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": QUESTION}]},
    "/v1/completions": {"prompt": QUESTION},
}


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
        with serving(FREE_MODEL, str(step), "serve", args.model) as (pid, url):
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
    main()

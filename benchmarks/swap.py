"""Races servers that have room for one of two models: what does a swap add to the first token?

    python benchmarks/swap.py small large 'stoker=stoker serve ... --port {port}' 'peer=...'

The first two words are the models' names on every server. Each round asks every server for each
model twice: the first request swaps it in, and the second finds it loaded.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from random import Random

from race import PATIENCE_SECONDS, running
from traffic import COMPLETIONS, exchange


def first_token_seconds(address, model, random):
    body = {"model": model, "prompt": random.choices(range(100, 30000), k=8), "max_tokens": 1}
    began = time.monotonic()
    reply = exchange(address, COMPLETIONS, body)
    assert reply.status == 200, reply
    return time.monotonic() - began


def await_port(address):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            return exchange(address, "/v1/models")
        time.sleep(0.05)
    raise TimeoutError(address)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs=2)
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    random, added = Random(0), defaultdict(list)
    with ExitStack() as stack:
        addresses = {}
        for name, command in (each.split("=", 1) for each in args.servers):
            addresses[name] = stack.enter_context(running(command))[1].url.removesuffix("/v1")
            await_port(addresses[name])
        for number in range(args.rounds + 1):  # the first fills the disk's caches
            for name, address in addresses.items():
                for model in args.models:
                    swapped, loaded = (first_token_seconds(address, model, random) for _ in "12")
                    added[name, model] += [swapped - loaded] if number else []
    for (name, model), seconds in added.items():
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: a swap to {model} adds {statistics.median(seconds):.2f} s ({spread})")


if __name__ == "__main__":
    main()

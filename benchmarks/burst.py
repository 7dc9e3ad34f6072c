"""Opens many connections at the same moment, and accounts for every one of them.

    python benchmarks/burst.py [MODEL] [--connections 1000]

Each must get the answer that its request gets alone, or a 503 with Retry-After.
"""

import argparse
import resource
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from serving import serving
from traffic import COMPLETIONS, exchange

QUEUES = {"the default queue": "", "100 places": "--max-num-seqs 32 --max-queued-requests 68"}
BODIES = [
    {"prompt": f"Chapter {number}.", "seed": number, "max_tokens": 8, "stream": number % 2 == 0}
    for number in range(20)
]


def burst(address, count):
    """The seconds that each connection took, by how it ended."""
    alone = [exchange(address, COMPLETIONS, body).answer() for body in BODIES]
    together, ends = threading.Barrier(count), defaultdict(list)

    def ask(which):
        together.wait()
        began = time.monotonic()
        try:
            reply = exchange(address, COMPLETIONS, BODIES[which])
            if reply.status == 200:
                end = "answered" if reply.answer() == alone[which] else "answered wrongly"
            else:
                end = "refused" if reply.status == 503 and reply.retry_after else repr(reply)
        except Exception as error:
            end = repr(error)
        ends[end].append(time.monotonic() - began)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(ask, (number % len(BODIES) for number in range(count))))
    return ends


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--connections", type=int, default=1000)
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    seen = set()
    for name, flags in QUEUES.items():
        with serving("-m", "stoker", "serve", args.model, *flags.split()) as (_, address):
            for end, seconds in burst(address, args.connections).items():
                print(f"With {name}: {len(seconds)} {end}, the last after {max(seconds):.2f} s")
                seen.add(end)
    sys.exit(bool(seen - {"answered", "refused"}))


if __name__ == "__main__":
    main()

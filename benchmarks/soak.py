"""Keeps a server with a small cache under mixed load, and checks that it holds, on Linux.

    python benchmarks/soak.py [MODEL] [--minutes 20] [--clients 64] [--cache 32M]

The seeded requests are first answered one at a time, by another server that caches nothing. The
abandoned and the bad ones are new each time, so that whatever the server keeps of them adds up.
"""

import argparse
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from serving import Memory, serving
from traffic import bad_request, connect, exchange, seeded_request, send

SMALL = "--max-model-len 1024 --max-num-seqs 32 --max-queued-requests 24"
WARM_UP_SHARE = 0.25
MAX_MEMORY_SPREAD = 0.02


class Client:
    def __init__(self, address, number, answered):
        self.address = address
        self.random = Random(number)
        self.answered = answered
        self.counts = Counter()
        self.faults = []

    def run(self, deadline):
        while time.monotonic() < deadline:
            [act] = self.random.choices([self.ask, self.hang_up, self.blunder], [6, 2, 2])
            try:
                act()
            except Exception as error:
                self.faults.append(f"{act.__name__}: {error!r}")

    def ask(self):
        kind, path, body, alone = self.random.choice(self.answered)
        if reply := self.admitted(path, body):
            self.counts[kind] += 1
            if reply.status != 200 or reply.answer() != alone:
                self.faults.append(f"{body} gave {reply}, and alone {alone}")

    def blunder(self):
        path, body = bad_request(self.random)
        if reply := self.admitted(path, body):
            self.counts["bad"] += 1
            if not 400 <= reply.status < 500:
                self.faults.append(f"{body} gave {reply}")

    def hang_up(self):
        self.leave(*seeded_request(self.random)[1:])

    def leave(self, path, body):
        """In the middle of the body, at once, a little later, or at the first tokens."""
        moment = self.random.randrange(4)
        with connect(self.address) as link:
            if moment == 0:
                link.request("POST", path, b'{"prompt": "', {"Content-Length": "999"})
            else:
                send(link, path, body | {"max_tokens": 500, "stream": moment == 3})
            if moment == 2:
                time.sleep(self.random.uniform(0, 4))
            elif moment == 3:
                with link.getresponse() as reply:
                    reply.read(600)
                if reply.status not in (200, 503):
                    self.faults.append(f"{body} gave {reply.status}")
        self.counts["abandoned"] += 1

    def admitted(self, path, body):
        reply = exchange(self.address, path, body)
        if reply.status != 503 or not reply.retry_after:
            return reply
        self.counts["refused"] += 1
        time.sleep(float(reply.retry_after))
        return None


def answer_alone(model, count):
    random, answered = Random(-1), []
    with serving("-m", "stoker", "serve", model, "--no-enable-prefix-caching") as (_, address):
        for kind, path, body in (seeded_request(random) for _ in range(count)):
            reply = exchange(address, path, body)
            if reply.status != 200 or reply.answer()["error"]:
                sys.exit(f"Even alone, {body} gave {reply}")
            answered.append((kind, path, body, reply.answer()))
    return answered


def metric(address, name):
    text = exchange(address, "/metrics").body.decode()
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)[1])


def watch(pid, address, deadline):
    """The memory, and the status and delay of /health, about once a second."""
    memory = Memory(pid)
    while (began := time.monotonic()) < deadline:
        status = exchange(address, "/health").status
        yield memory.mebibytes(), status, time.monotonic() - began
        time.sleep(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seeded", type=int, default=200, help="how many different requests")
    parser.add_argument("--cache", default="32M", help="bytes, a little more than one context")
    args = parser.parse_args()
    answered = answer_alone(args.model, args.seeded)

    flags = *SMALL.split(), "--kv-cache-memory-bytes", args.cache
    with serving("-m", "stoker", "serve", args.model, *flags) as (pid, address):
        clients = [Client(address, number, answered) for number in range(args.clients)]
        deadline = time.monotonic() + 60 * args.minutes
        with ThreadPoolExecutor(args.clients) as pool:
            runs = pool.map(lambda client: client.run(deadline), clients)
            memory, statuses, delays = zip(*watch(pid, address, deadline), strict=True)
            list(runs)
        time.sleep(2)  # for the last hang-up
        held = ("kv_cache_usage_perc", "num_requests_admitted", "num_requests_running")
        left = {name: metric(address, name) for name in held}
        totals = ("generation_tokens", "prefix_cache_hits", "num_preemptions")
        work = {name: int(metric(address, f"{name}_total")) for name in totals}

    warm = memory[int(len(memory) * WARM_UP_SHARE) :]
    spread = max(warm) / min(warm) - 1
    print("Requests:", dict(sum((client.counts for client in clients), Counter())))
    print("Work:", work)
    print("Held at the end:", left)
    print("Memory over time, MiB:", *(f"{each:.1f}" for each in memory[:: len(memory) // 12 + 1]))
    print(f"After the warm-up: {min(warm):.1f} to {max(warm):.1f} MiB, {spread:.2%} apart")
    print(f"/health: median {sorted(delays)[len(delays) // 2]:.3f} s, slowest {max(delays):.3f} s")

    faults = [fault for client in clients for fault in client.faults]
    faults += [f"/health gave {status}" for status in set(statuses) - {200}]
    faults += [f"{name} is still {value}" for name, value in left.items() if value]
    faults += ["memory is not flat"] * (spread > MAX_MEMORY_SPREAD)
    print(f"{len(faults)} faults", *(fault[:2000] for fault in faults[:10]), sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

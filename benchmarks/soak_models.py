"""The soak's mixed load over several models that have room for two, on Linux.

    python benchmarks/soak_models.py MODEL MODEL MODEL MODEL [--minutes 10] [--clients 16]

All must be chat models. Every seeded answer must be the one that the model gives on a server of its
own, and the server's memory may exceed the budget only by what it holds outside the models' plans.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from serving import Memory, serving
from soak import SMALL, Client, answer_alone, watch
from traffic import exchange

FLAGS = [*SMALL.split(), "--kv-cache-memory-bytes", "64M"]  # a context of SmolLM2-360M takes 40


class ModelsClient(Client):
    def hang_up(self):
        """While it waits for its model, or while that loads."""
        _, path, body, _ = self.random.choice(self.answered)
        self.leave(path, body)


def planned_bytes(models):
    command = [sys.executable, "-m", "stoker", "doctor", "--json", "--port", "0", *FLAGS]
    report = json.loads(subprocess.run([*command, *models], capture_output=True, check=True).stdout)
    return sorted(each["memory_bytes"] for each in report["models"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seeded", type=int, default=20, help="different requests for each model")
    args = parser.parse_args()
    answered = [
        (kind, path, body | {"model": model}, answer)
        for model in args.models
        for kind, path, body, answer in answer_alone(model, args.seeded)
    ]
    budget = sum(planned_bytes(args.models)[-2:])

    words = ("serve", *args.models, *FLAGS, "--max-memory-bytes", str(budget))
    with serving("-m", "stoker", *words) as (pid, address):
        empty = (memory := Memory(pid)).mebibytes()
        clients = [ModelsClient(address, number, answered) for number in range(args.clients)]
        deadline = time.monotonic() + 60 * args.minutes
        with ThreadPoolExecutor(args.clients) as pool:
            runs = pool.map(lambda client: client.run(deadline), clients)
            sizes, statuses, delays = zip(*watch(pid, address, deadline), strict=True)
            list(runs)
        peak, text = memory.mebibytes("VmHWM"), exchange(address, "/metrics").body.decode()

    loads = re.findall(r"^vllm:model_loads_total{.*} (\S+)$", text, re.MULTILINE)
    print("Requests:", dict(sum((client.counts for client in clients), Counter())))
    print("Loads of each model:", *(int(float(each)) for each in loads))
    print("Memory over time, MiB:", *(f"{each:.0f}" for each in sizes[:: len(sizes) // 12 + 1]))
    print(f"Peak {peak:.0f} MiB; budget {budget / 2**20:.0f}, and {empty:.0f} with no model loaded")
    print(f"/health: slowest {max(delays):.3f} s")
    faults = [fault for client in clients for fault in client.faults]
    faults += [f"/health gave {status}" for status in statuses if status != 200]
    if peak > empty + budget / 2**20:
        faults.append("The memory went beyond the budget.")
    print(f"Faults: {len(faults)}", *faults[:10], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

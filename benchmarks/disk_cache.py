"""Times a long prompt's first token, cold and after a restart with `--kv-cache-dir`.

    python benchmarks/disk_cache.py [MODEL [FLAGS]] [--tokens 8000] [--rounds 3]

The first server is killed outright. The files are then dropped from the system's cache, so the
second reads the disk itself. It must give the same logprobs.
"""

import argparse
import json
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

from serving import serving
from traffic import COMPLETIONS, exchange

_WRITING_SECONDS = 3


def first_token(address, prompt):
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    began = time.monotonic()
    reply = exchange(address, COMPLETIONS, body)
    assert reply.status == 200, reply
    return time.monotonic() - began, json.loads(reply.body)["choices"][0]["logprobs"]


def drop_from_memory(folder):
    """Gives the files' size."""
    paths = [each for each in Path(folder).rglob("*") if each.is_file()]
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(each.stat().st_size for each in paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    ratios = []
    for number in range(args.rounds):
        prompt = Random(number).choices(range(100, 30000), k=args.tokens)
        with tempfile.TemporaryDirectory() as folder:
            words = ("-m", "stoker", "serve", args.model, "--kv-cache-dir", folder, *flags)
            with serving(*words) as (pid, address):
                cold, expected = first_token(address, prompt)
                time.sleep(_WRITING_SECONDS)
                os.kill(pid, signal.SIGKILL)
            size = drop_from_memory(folder)
            with serving(*words) as (_, address):
                warm, logprobs = first_token(address, prompt)
        assert logprobs == expected
        ratios.append(cold / warm)
        print(f"cold {cold:.2f} s, after a restart {warm:.2f} s, from {size / 2**20:.0f} MiB")
    print(f"{statistics.median(ratios):.0f} times sooner, with the same bits")


if __name__ == "__main__":
    main()

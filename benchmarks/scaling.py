"""What a job costs at its usual size and at ten times that, with a model that costs nothing.

    python benchmarks/scaling.py [MODEL]

That leaves out attention, which alone may be quadratic. Times are of the server's processor, on
Linux. Each job has a fresh server, so that its memory is its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import FREE_MODEL, Memory, cpu_seconds, serving
from traffic import CHAT, COMPLETIONS, exchange

FLAGS = "--max-model-len=200000", "--kv-cache-memory-bytes=5G", "--max-queued-requests=99999"
TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
HELLO = {"role": "user", "content": "What does a stoker do?"}
LEAST_SECONDS = 1  # a quick job is repeated, as the clock ticks only each 10 ms


def prompt(size, salt):
    return [(COMPLETIONS, {"prompt": " word" * size, "max_tokens": 1, "cache_salt": salt})]


def conversation(size, salt):
    return [(CHAT, {"messages": [HELLO] * size, "max_tokens": 1, "cache_salt": salt})]


def output(size, _):
    return [(COMPLETIONS, {"prompt": "a", "max_tokens": size, "logprobs": 0, "stop": "\0"})]


def streamed_chat(size, _):
    return [(CHAT, {"messages": [HELLO], "tools": [TOOL], "max_tokens": size, "stream": True})]


def queue(size, salt):
    body = {"prompt": [f"Number {each}" for each in range(size // 10)], "cache_salt": salt}
    return [(COMPLETIONS, body)] * 10


JOBS = {prompt: 16_000, conversation: 1000, output: 8000, streamed_chat: 8000, queue: 2000}
BATCH_LINES = 2000


def served(model, job, size):
    """Seconds, and the most that the memory has grown."""
    with serving(FREE_MODEL, "0", "serve", model, *FLAGS) as (pid, address):

        def run(size, salt):
            with ThreadPoolExecutor(10) as pool:
                for reply in pool.map(lambda each: exchange(address, *each), job(size, salt)):
                    assert reply.status == 200 and b'{"error":{' not in reply.body, reply

        run(10, "warm-up")
        memory, began = Memory(pid), cpu_seconds(pid)
        run(size, "first")
        growth, count = memory.growth(), 1
        while (seconds := cpu_seconds(pid) - began) < LEAST_SECONDS:
            run(size, str(count := count + 1))
        return seconds / count, growth


def batch_file(model, size):
    """Of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            {"custom_id": str(each), "url": CHAT, "body": {"messages": [HELLO], "max_tokens": 16}}
            for each in range(size)
        )
        Path(folder, "in").write_text("\n".join(map(json.dumps, lines)))
        command = [sys.executable, FREE_MODEL, "0", "run-batch", model, "-i", "in", "-o", "out"]
        process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and len(Path(folder, "out").read_bytes().splitlines()) == size
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def show(name, size, usual, tenfold):
    seconds = f"{usual[0]:.3f} s to {tenfold[0]:.3f} s, {tenfold[0] / usual[0]:.1f} times"
    print(f"{name:<14}{size:>7,}  {seconds}; {usual[1]:.0f} to {tenfold[1]:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    for job, size in JOBS.items():
        show(job.__name__, size, served(model, job, size), served(model, job, 10 * size))
    idle, *runs = (batch_file(model, size) for size in (1, BATCH_LINES, 10 * BATCH_LINES))
    show("batch file", BATCH_LINES, *([run[0] - idle[0], run[1] - idle[1]] for run in runs))


if __name__ == "__main__":
    main()

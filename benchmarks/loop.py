"""Whether the host keeps up with a GPU, offline and with HTTP streams, on Linux. It needs no GPU.

    python benchmarks/loop.py [--step-ms 0 5 9] [--clients 256] [--sampling '{"top_p": 0.9}']

The GPU is `stub_gpu.py`, on which every step takes the given time. So no figure is a GPU's own:
each is what the host would leave of it. The clients read in sweeps, and check the streams later.

A step of 0 gives the host's own time. After a sleep any Python runs slower, by a quarter or more on
a shared host, and so the same work takes longer beside longer steps.
"""

from __future__ import annotations

import argparse
import json
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import stub_gpu
from serving import cpu_seconds, serving

from stoker import LLM, SamplingParams
from stoker.cli.bench.client import Recording, read_reply

SWEEP_SECONDS = 0.025
_LAST_CHUNK = b"\r\n0\r\n\r\n"


def chats(args: argparse.Namespace) -> list[list[dict[str, str]]]:
    """They share their padding, so that a long context takes few steps to read."""
    padding = " word" * args.padding
    return [
        [
            {
                "role": "user",
                "content": f"{padding}What does stoker {number} do?{' Say.' * (number % 8)}",
            }
        ]
        for number in range(args.clients)
    ]


def offline(llm: LLM, gpu: stub_gpu.StubGpu, args: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second, and the engine thread's processor time for a step of all the sequences."""
    params = SamplingParams(max_tokens=args.max_tokens, ignore_eos=True, **args.sampling)
    began = time.perf_counter()
    results = llm.chat(chats(args), params, use_tqdm=False)
    rate = sum(len(each.outputs[0].token_ids) for each in results) / (time.perf_counter() - began)
    steps = args.max_tokens // 4
    return rate, (gpu.launches[-2 * steps] - gpu.launches[-3 * steps]) / steps


def stream_all(url: str, args: argparse.Namespace, max_tokens: int) -> float:
    """Tokens a second, from the first connection to the last byte."""
    address = urlsplit(url)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\n"
    head += "Content-Type: application/json\r\n"
    fields = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    fields |= {"max_tokens": max_tokens, **args.sampling}
    with ExitStack() as closing:
        began, replies = time.perf_counter(), {}
        for messages in chats(args):
            body = json.dumps({"messages": messages, **fields})
            link = closing.enter_context(socket.create_connection((address.hostname, address.port)))
            link.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            replies[link] = bytearray()
        while unfinished := [x for x, reply in replies.items() if not reply.endswith(_LAST_CHUNK)]:
            time.sleep(SWEEP_SECONDS)
            for link in unfinished:
                with suppress(BlockingIOError):
                    replies[link] += link.recv(1 << 16, socket.MSG_DONTWAIT) or sys.exit("Cut off.")
                if not replies[link].startswith(b"HTTP/1.1 200"[: len(replies[link])]):
                    sys.exit(replies[link].decode())
        seconds = time.perf_counter() - began
    for data in replies.values():
        reply = read_reply(Recording(0, [(0, line) for line in bytes(data).splitlines()]))
        if reply.output_tokens != max_tokens:
            sys.exit(f"Of {max_tokens} tokens, {reply.output_tokens} came.")
    return len(replies) * max_tokens / seconds


def served(step_ms: float, args: argparse.Namespace) -> tuple[float, float, float]:
    """Tokens a second, and a step's processor time in the engine's process and in the server's."""
    flags = ["--no-engine-process"] * args.no_engine_process
    command = stub_gpu.__file__, str(step_ms), "serve", args.model, f"--max-num-seqs={args.clients}"
    with serving(*command, *flags) as (server, url):
        lists = Path(f"/proc/{server}/task").glob("*/children")
        engines = [int(pid) for each in lists for pid in each.read_text().split()]

        def used() -> tuple[float, float]:
            return sum(map(cpu_seconds, engines)), cpu_seconds(server)

        stream_all(url, args, 8)
        before = used()
        rate = median(stream_all(url, args, args.max_tokens) for _ in range(args.rounds))
        steps = args.rounds * args.max_tokens
        of_engine, of_server = (
            (now - then) / steps for now, then in zip(used(), before, strict=True)
        )
    return rate, of_engine, of_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--step-ms", type=float, nargs="+", default=[0, 5, 9])
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--padding", type=int, default=0, help="more tokens in each prompt")
    parser.add_argument("--sampling", type=json.loads, default={}, help="fields of each request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-engine-process", action="store_true")
    parser.add_argument("--offline-only", action="store_true")
    args = parser.parse_args()

    gpu = stub_gpu.install(0)
    llm = LLM(args.model, max_num_seqs=args.clients, **stub_gpu.SETTINGS)
    llm.chat(chats(args), SamplingParams(max_tokens=8), use_tqdm=False)
    print("| Step, ms | Offline tokens/s | Engine's thread, ms a step | Streamed tokens/s ", end="")
    print("| Of offline | Engine's process, ms | Server's process, ms |\n|" + "---|" * 7)
    for step_ms in args.step_ms:
        gpu.step_seconds = step_ms / 1000
        rounds = [offline(llm, gpu, args) for _ in range(args.rounds)]
        rate, host = map(median, zip(*rounds, strict=True))
        row = [f"{step_ms:g}", f"{rate:,.0f}", f"{1000 * host:.2f}"]
        if not args.offline_only:
            streamed, *seconds = served(step_ms, args)
            row += [
                f"{streamed:,.0f}",
                f"{streamed / rate:.0%}",
                *(f"{1000 * x:.2f}" for x in seconds),
            ]
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()

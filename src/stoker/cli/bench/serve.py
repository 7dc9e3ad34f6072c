"""`stoker bench serve`: vLLM's serving benchmark."""

from __future__ import annotations

import json
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stoker.cli.bench import report, serve_report
from stoker.cli.bench.client import Client, Prompt, Recording
from stoker.cli.bench.datasets import Dataset
from stoker.cli.bench.load import (
    Job,
    RandomPrompts,
    Result,
    Workload,
    check_trial,
    probing,
    send,
    summarise,
)
from stoker.cli.bench_options import BenchServeArgs
from stoker.cli.connection import RequestFailed
from stoker.cli.terminal import remark

Record = Callable[[Prompt, int], Recording]

_WARM_UP_TOKENS = 32  # in and out, where a file has the lengths of the load


def bench_serve(args: BenchServeArgs) -> tuple[dict[str, Any], Result]:
    """Runs the load, and prints and saves its report. Returns that, and what became of the load."""
    source = random.Random(args.seed)
    dataset = Dataset(args, source)
    client = _ready_client(args)
    model = args.model or client.first_model()
    name = args.served_model_name or model
    ignore_eos = args.ignore_eos or args.dataset_name == "random"
    fields = ({"ignore_eos": ignore_eos} if args.generates else {}) | args.extra_body
    record = partial(client.record, name, fields=fields, route=args.route)
    date = time.strftime("%Y%m%d-%H%M%S")
    path = _result_path(args, model, date) if args.save_result or args.append_result else None
    prompts = RandomPrompts(source, args.vocab_size, as_text=args.sends_text)
    requests = dataset.samples(prompts, partial(client.count_tokens, name))
    times = _due_times(args, source, len(requests))
    concurrency = min(args.max_concurrency or len(requests), len(requests))
    _warm_up(args, client.url, record, concurrency)

    with tqdm(total=len(requests), disable=args.disable_tqdm or None, leave=False) as bar:

        def counted(prompt: Prompt, output_tokens: int) -> Recording:
            recording = record(prompt, output_tokens)
            bar.update()
            return recording

        jobs = [Job(at, partial(counted, *each)) for at, each in zip(times, requests, strict=True)]
        with probing(partial(record, "Hi", 1), args.probe_request_rate) as probes:
            recordings, seconds = send(jobs, concurrency)

    figures = _settings(args, model, date, len(requests))
    figures |= serve_report.figures(args, recordings, seconds)
    figures |= serve_report.probe_figures(probes)
    serve_report.print_report(args, figures)
    if path:
        with path.open("a" if args.append_result else "w", encoding="utf-8") as file:
            file.write("\n" * bool(file.tell()) + json.dumps(figures))
        remark(f"Saved to {path}.")
    shortest = min(length for _, length in requests) if fields.get("ignore_eos") else 0
    workload = Workload(len(requests), concurrency, args.random_input_len, shortest)
    result = summarise(workload, recordings, seconds)
    for note in report.notes_on(result):
        remark(f"Note: {note}.")
    return figures, result


def _ready_client(args: BenchServeArgs) -> Client:
    host = f"[{args.host}]" if ":" in args.host else args.host
    url = (args.base_url or f"{host}:{args.port}").rstrip("/") + (args.endpoint or "")
    key = args.api_key or os.environ.get("OPENAI_API_KEY")
    client = Client(
        url.removesuffix(args.route), key, args.timeout, headers=args.header, insecure=args.insecure
    )
    deadline = time.monotonic() + args.ready_check_timeout_sec
    while time.monotonic() < deadline:
        with suppress(RequestFailed):
            client.first_model()
            break
        time.sleep(0.2)
    return client


def _result_path(args: BenchServeArgs, model: str, date: str) -> Path:
    limit = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    name = f"{args.label or args.backend}-{args.request_rate}qps{limit}-{Path(model).name}-{date}"
    path = Path(args.result_dir, args.result_filename or f"{name}.json")
    return report.writable(path, "--result-dir or --result-filename")


def _warm_up(args: BenchServeArgs, url: str, record: Record, concurrency: int) -> None:
    """Its prompts are unseeded, and so leave nothing in the server's cache for any run."""
    prompts = RandomPrompts(random.Random(), args.vocab_size, as_text=args.sends_text)
    check_trial(url, record(prompts.make([4])[0], 2))
    prompt_tokens, output_tokens = args.random_input_len, args.output_len or args.random_output_len
    if args.dataset_path:
        prompt_tokens = output_tokens = _WARM_UP_TOKENS
    warming = prompts.make([prompt_tokens] * args.num_warmups, args.random_prefix_len)
    send([Job(0, partial(record, each, output_tokens)) for each in warming], concurrency)


def _due_times(args: BenchServeArgs, source: random.Random, count: int) -> list[float]:
    is_even = args.burstiness == math.inf
    gaps = [1.0 if is_even else source.gammavariate(args.burstiness, 1) for _ in range(count)]
    scale = count / args.request_rate / (sum(gaps) or 1)  # the last is due on time, for any seed
    return [scale * each for each in accumulate(gaps)]


def _settings(args: BenchServeArgs, model: str, date: str, num_prompts: int) -> dict[str, Any]:
    rates = {"request_rate": args.request_rate, "burstiness": args.burstiness}
    return {
        "date": date,
        "endpoint_type": args.backend,
        "backend": args.backend,
        "label": args.label,
        "model_id": model,
        "tokenizer_id": None,
        "num_prompts": num_prompts,
        **args.metadata,
        **{name: "inf" if rate == math.inf else rate for name, rate in rates.items()},
        "max_concurrency": args.max_concurrency,
    }

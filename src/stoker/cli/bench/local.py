"""`stoker bench MODEL`: start a server, measure it, and compare it with the machine's ceilings."""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from stoker.backends.cpu import ceilings as cpu
from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.ceilings import Ceilings
from stoker.cli.bench import report
from stoker.cli.bench.client import Client
from stoker.cli.bench.load import LoadGenerator, Result, Workload
from stoker.cli.connection import RequestFailed
from stoker.cli.options import BenchArgs
from stoker.cli.terminal import remark
from stoker.config.engine import EngineArgs
from stoker.config.nested import SpeculativeConfig
from stoker.errors import StartError
from stoker.graph.costs import prompt_flops_by_form
from stoker.loader.placement import with_settings
from stoker.loader.plan import ModelPlan
from stoker.loader.start import plan_model

_HOST = "127.0.0.1"
_FAREWELL_SECONDS = 2


def bench_model(engine_args: EngineArgs, args: BenchArgs) -> None:
    engine_args = without_drafts(engine_args)
    plan = plan_model(engine_args)
    workloads = _workloads(args, plan.limits.max_context)
    plan.download()  # so that the start is timed without
    remark("Measuring this machine")
    ceilings = ceilings_for(engine_args, plan)
    results = {}
    remark("Starting the server")
    with _server(engine_args, args.timeout) as (client, start_seconds):
        load = LoadGenerator(
            client, client.first_model(), args, min(args.vocab_size, plan.vocab_size)
        )
        load.warm_up()
        for name, workload in workloads.items():
            remark(f"Measuring {name}")
            results[name] = load.run(workload)
    shares = _shares(results, plan, ceilings) if ceilings else {}
    if plan.args.speculation and shares.pop("decode_bandwidth", None):
        remark("No share of the bandwidth: with speculation, one step can give several tokens.")
    facts = {**plan.summary, "seed": load.seed}
    if args.json:
        limits = ceilings._asdict() if ceilings else None
        figures = {"start_seconds": start_seconds, "ceilings": limits, "shares": shares}
        report.print_json(facts | figures | results)
    else:
        facts["start"] = f"{start_seconds:.2f} s"
        if ceilings:
            bandwidth, flops = ceilings.bytes_per_second / 1e9, ceilings.flops_per_second / 1e9
            facts["ceilings"] = f"{bandwidth:.1f} GB/s from memory, {flops:.0f} GFLOP/s"
        report.print_facts(facts)
        report.print_table(results, _share_rows(shares))
    report.raise_if_any_failed(results.values())


def without_drafts(args: EngineArgs) -> EngineArgs:
    """Unless some are asked for. Replies to random tokens repeat, and would flatter drafts."""
    if args.speculation:
        return args
    config = {"method": "none"}
    return with_settings(args, speculative_config=config, speculation=SpeculativeConfig(**config))


def _workloads(args: BenchArgs, context: int) -> dict[str, Workload]:
    batch = Workload.from_args(args)
    longest = batch.prefix_tokens + batch.prompt_tokens + batch.output_tokens
    if longest > context:
        raise StartError(
            f"The batch needs a context of {longest} tokens and the model has {context}: "
            "lower --prompt-tokens or --output-tokens."
        )
    prompt_tokens = min(32, context // 2)
    return {
        "decode": Workload(3, 1, prompt_tokens, min(128, context - prompt_tokens)),
        "prefill": Workload(3, 1, _prefill_tokens(context), 1),
        "batch": batch,
    }


def _prefill_tokens(context: int) -> int:
    return min(1024, context - 1)


def _shares(results: dict[str, Result], plan: ModelPlan, ceilings: Ceilings) -> dict[str, float]:
    """The share of each ceiling that was reached.

    Decode reads every weight for each token; prefill multiplies by them, and attends.
    """
    shares = {}
    if rate := results["decode"].stream_tokens_per_second:
        shares["decode_bandwidth"] = (
            rate * plan.decoder.weight_bytes_per_token / ceilings.bytes_per_second
        )
    prefill = results["prefill"]
    if rate := (prefill.prompt_tokens - prefill.cached_tokens) / prefill.seconds:
        tokens = _prefill_tokens(plan.limits.max_context)
        flops_per_token = plan.decoder.prompt_flops(tokens) / tokens
        shares["prefill_flops"] = rate * flops_per_token / ceilings.flops_per_second
    return shares


def _share_rows(shares: dict[str, float]) -> Iterator[list[str]]:
    if "decode_bandwidth" in shares:
        yield ["share of memory bandwidth", f"{shares['decode_bandwidth']:.0%}", "", ""]
    if "prefill_flops" in shares:
        yield ["share of FLOP/s", "", f"{shares['prefill_flops']:.0%}", ""]


@contextmanager
def _server(args: EngineArgs, timeout: float) -> Iterator[tuple[Client, float]]:
    """A client of a child `stoker serve`, and the seconds until the child first answered."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    client = Client(f"{_HOST}:{port}", None, timeout)
    command = [sys.executable, "-m", "stoker", "serve", f"--host={_HOST}", f"--port={port}"]
    command += ["--enable-prompt-tokens-details", *_flags(args)]
    # A key in the environment is meant for the user's real server, not for this short-lived one.
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    if args.hf_token:  # which any user could read in a command line
        environment["HF_TOKEN"] = str(args.hf_token)
    signals: list[object] = []  # noted for later while the child is being started or ended
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        _on_signals(lambda number, _: signals.append(number)),
    ):
        launched_at = time.monotonic()
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            with _on_signals(signal.default_int_handler):
                while not signals and not _answers(client):
                    if child.poll() is not None:
                        raise StartError(
                            f"The server ended with status {child.returncode}: {_last_words(log)}"
                        )
                    time.sleep(0.02)
                if not signals:
                    yield client, time.monotonic() - launched_at
        finally:
            child.send_signal(signal.SIGINT)  # a kill could leave half-packed weights behind
            with suppress(subprocess.TimeoutExpired):
                child.wait(_FAREWELL_SECONDS)
            child.kill()
            child.wait()
    if signals:
        raise KeyboardInterrupt


@contextmanager
def _on_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Handles signals meanwhile, since ending at once would leave the child server running."""
    before = {each: signal.signal(each, handler) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier)


def _last_words(log: IO[str]) -> str:
    log.seek(0)
    lines = log.read().strip().splitlines()
    errors = [line for line in lines if line.startswith("stoker: ")] or lines[-1:]
    return " ".join(line.removeprefix("stoker: ") for line in errors)


def _flags(args: EngineArgs) -> Iterator[str]:
    def word(value: object) -> str:
        return json.dumps(value, default=str) if isinstance(value, dict) else str(value)

    for name, value in dataclasses.asdict(args).items():
        if name == "watermark_config" and value.get("key"):
            value["key"] = 0  # any user can read a command line, and all keys are equally fast
        if isinstance(value, list | tuple):
            yield from [f"--{name}", *map(word, value)] if value else []
        elif value is not None and not (name == "hf_token" and value):
            yield f"--{name}={word(value)}"


def _answers(client: Client) -> bool:
    try:
        client.first_model()
    except RequestFailed:
        return False
    return True


def ceilings_for(args: EngineArgs, plan: ModelPlan) -> Ceilings | None:
    """Measures the bandwidth and arithmetic limits of the plan's device.

    A CPU's are those of stoker's own kernels, so there are none for PyTorch on a CPU.
    """
    if isinstance(plan.backend, CpuBackend):
        flops = prompt_flops_by_form(plan.decoder.spec, _prefill_tokens(plan.limits.max_context))
        return cpu.measure_ceilings(args.isa, plan.dtype, args.threads, flops)
    if str(plan.backend.device) == "cpu":
        return None
    from stoker.backends.torch.ceilings import measure_ceilings

    return Ceilings(*measure_ceilings(str(plan.backend.device), plan.dtype))

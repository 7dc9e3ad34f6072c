"""The figures of `stoker bench serve`. Labels and keys are vLLM's, as scripts read them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from stoker.cli.bench.client import Recording, Reply, read_reply
from stoker.cli.bench_options import BenchServeArgs
from stoker.cli.connection import RequestFailed

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_LATENCIES = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}
_PROBES = {
    "probe_completed": "Probe requests completed",
    "probe_failed": "Probe requests failed",
    "probe_median_e2el_ms": "Median probe E2EL (ms)",
    "probe_p99_e2el_ms": "P99 probe E2EL (ms)",
    "probe_max_e2el_ms": "Max probe E2EL (ms)",
}
_WIDTH = 50


def figures(
    args: BenchServeArgs, recordings: Sequence[Recording], seconds: float
) -> dict[str, Any]:
    """They count the requests that succeeded, in the time of all."""
    outcomes = [_outcome(each) for each in recordings]
    replies = [each for each in outcomes if isinstance(each, Reply)]
    latencies = [_latencies(reply) for reply in replies]
    input_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    num_good = sum(
        all(1000 * time <= limit for name, limit in args.goodput.items() for time in each[name])
        for each in latencies
    )
    found: dict[str, Any] = {
        "duration": seconds,
        "completed": len(replies),
        "failed": len(outcomes) - len(replies),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(replies) / seconds,
        "request_goodput": num_good / seconds if args.goodput else None,
        "output_throughput": output_tokens / seconds,
        "total_token_throughput": (input_tokens + output_tokens) / seconds,
        "max_output_tokens_per_s": _peak_tokens(replies),
        "max_concurrent_requests": _peak_requests(replies),
    }
    usual = ("ttft", "tpot", "itl") if args.generates else ("e2el",)
    for name in args.percentile_metrics or usual:
        times = 1000 * np.array([time for each in latencies for time in each[name]] or [0.0])
        spread = {"mean": times.mean(), "median": np.median(times), "std": times.std()}
        spread |= {f"p{x:g}": np.percentile(times, x) for x in args.metric_percentiles or [99]}
        found |= {f"{kind}_{name}_ms": float(value) for kind, value in spread.items()}
    return found | _details(recordings, outcomes) if args.save_detailed else found


def probe_figures(probes: Sequence[Recording]) -> dict[str, Any]:
    times = [1000 * _latencies(x)["e2el"][0] for x in map(_outcome, probes) if isinstance(x, Reply)]
    spread = np.percentile(times or [0.0], [50, 99, 100]).tolist()
    values = len(times), len(probes) - len(times), *spread
    return dict(zip(_PROBES, values, strict=True)) if probes else {}


def print_report(args: BenchServeArgs, figures: Mapping[str, Any]) -> None:
    def row(label: str, value: float) -> None:
        print(f"{label + ':':<40} {value:{'.2f' if isinstance(value, float) else 'd'}}")

    print(" Serving Benchmark Result ".center(_WIDTH, "="))
    for key, label in _TOTALS.items():
        if isinstance(figures[key], int | float):
            row(label, figures[key])
    for name, title in _LATENCIES.items():
        if f"mean_{name}_ms" in figures:
            print(title.center(_WIDTH, "-"))
            for kind in ("mean", "median", *(f"p{x:g}" for x in args.metric_percentiles or [99])):
                row(f"{kind.capitalize()} {name.upper()} (ms)", figures[f"{kind}_{name}_ms"])
    if "probe_completed" in figures:
        print("Probe Requests".center(_WIDTH, "-"))
        for key, label in _PROBES.items():
            row(label, figures[key])
    print("=" * _WIDTH)


def _outcome(recording: Recording) -> Reply | str:
    try:
        return read_reply(recording)
    except RequestFailed as failure:
        return str(failure)


def _latencies(reply: Reply) -> dict[str, list[float]]:
    """What one reply adds to each of `_LATENCIES`, in seconds."""
    first, last, later_tokens = reply.arrivals[0], reply.arrivals[-1], reply.output_tokens - 1
    return {
        "ttft": [first - reply.sent_at],
        "tpot": [(last - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [after - before for before, after in pairwise(reply.arrivals)],
        "e2el": [last - reply.sent_at],
    }


def _peak_tokens(replies: Sequence[Reply]) -> float:
    """In any whole second since the first request. A stream's pieces share its tokens evenly."""
    began = min((reply.sent_at for reply in replies), default=0)
    tokens: dict[int, float] = {}
    for reply in replies:
        for second, count in Counter(int(time - began) for time in reply.arrivals).items():
            share = count / len(reply.arrivals)
            tokens[second] = tokens.get(second, 0) + share * reply.output_tokens
    return max(tokens.values(), default=0.0)


def _peak_requests(replies: Sequence[Reply]) -> int:
    """At any one moment."""
    changes = [(x.sent_at, 1) for x in replies] + [(x.arrivals[-1], -1) for x in replies]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _details(recordings: Sequence[Recording], outcomes: Sequence[Reply | str]) -> dict[str, Any]:
    """Lists with an item for each request. One that has failed has zeros."""
    replies = [x if isinstance(x, Reply) else Reply(0, [0], 0, 0, 0) for x in outcomes]
    latencies = [_latencies(reply) for reply in replies]
    return {
        "input_lens": [reply.prompt_tokens for reply in replies],
        "output_lens": [reply.output_tokens for reply in replies],
        "start_times": [recording.sent_at for recording in recordings],
        "ttfts": [each["ttft"][0] for each in latencies],
        "itls": [each["itl"] for each in latencies],
        "latencies": [each["e2el"][0] for each in latencies],
        "errors": [each if isinstance(each, str) else "" for each in outcomes],
    }

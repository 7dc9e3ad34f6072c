"""Prints results, as a table or as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.cli.bench.load import Percentiles, Result, Workload
from stoker.cli.terminal import one_line
from stoker.errors import StartError, StokerError


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, default=dataclasses.asdict))


def print_facts(facts: Mapping[str, object]) -> None:
    for name, text in facts.items():
        print(f"{name:<10}{one_line(str(text))}")
    print()


def print_table(columns: Mapping[str, Result], last_rows: Iterable[Sequence[str]] = ()) -> None:
    """One column for each result, then whatever its figures would hide."""
    cells = [_cells(result) for result in columns.values()]
    rows: list[Sequence[str]] = [["", *columns]] if len(columns) > 1 else []
    rows += [[name, *(column[name] for column in cells)] for name in cells[0]]
    rows += last_rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        aligned = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True))
        print("   ".join([name.ljust(widths[0]), *aligned]).rstrip())
    notes = [f"{name}: {note}" for name, result in columns.items() for note in notes_on(result)]
    if notes:
        print("", *map(one_line, notes), sep="\n")


def writable(path: Path, flags: str) -> Path:
    """Makes the folder of a report's file, and finds out before the run if it cannot be written."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    is_writable = os.access(path if os.path.lexists(path) else path.parent, os.W_OK)
    if not (is_writable and os.path.isdir(path.parent)) or os.path.isdir(path):  # noqa: PTH112
        raise StartError(f"Cannot write {path}: give another {flags}.")
    return path


def raise_if_any_failed(results: Iterable[Result]) -> None:
    for result in results:
        if result.failures:
            failed, sent = sum(result.failures.values()), result.workload.requests
            cause = next(iter(result.failures))
            raise StokerError(f"{failed} of {sent} requests failed; the commonest cause: {cause}.")


def _cells(result: Result) -> dict[str, str]:
    workload = result.workload
    return {
        "tokens asked, in + out": _lengths(workload),
        "concurrency": str(workload.concurrency),
        "requests that succeeded": f"{result.succeeded} of {workload.requests}",
        "tokens counted, in + out": f"{result.prompt_tokens} + {result.output_tokens}",
        "seconds": f"{result.seconds:.2f}",
        "requests/s": f"{result.requests_per_second:.2f}",
        "output tokens/s": _figure(result.output_tokens_per_second),
        "input and output tokens/s": _figure(result.total_tokens_per_second),
        "tokens/s in one stream": _figure(result.stream_tokens_per_second),
        **_spread_cells("first token", result.first_token_ms),
        **_spread_cells("gap between tokens", result.gap_ms),
    }


def _lengths(workload: Workload) -> str:
    shared = f"{workload.prefix_tokens} shared + " if workload.prefix_tokens else ""
    return f"{shared}{workload.prompt_tokens} + {workload.output_tokens}"


def _spread_cells(name: str, spread: Percentiles | None) -> dict[str, str]:
    return {
        f"{name}, median ms": _figure(spread.median if spread else None),
        f"{name}, p99 ms": _figure(spread.p99 if spread else None),
    }


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def notes_on(result: Result) -> Iterator[str]:
    for cause, count in result.failures.items():
        yield f"{count} failed: {cause}"
    if result.short_replies:
        yield f"{result.short_replies} replies were short, so the server may ignore ignore_eos"
    if result.cached_tokens:
        yield f"{result.cached_tokens} prompt tokens came from the server's cache"
    if result.output_tokens > 1.1 * result.pieces:
        per_piece = result.output_tokens / result.pieces
        yield f"gaps are between pieces of the stream, which held {per_piece:.1f} tokens on average"

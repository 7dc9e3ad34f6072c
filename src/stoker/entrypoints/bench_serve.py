"""`stoker bench serve` for scripts, which import it as `stoker.benchmarks.serve`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from stoker.cli.bench.serve import bench_serve
from stoker.cli.bench_options import BenchServeArgs
from stoker.config.argparse_flags import add_flags
from stoker.config.flags import keyword_of
from stoker.config.foreign import foreign_flags

_FLAGS = [*BenchServeArgs.flags(), *dict.fromkeys(foreign_flags(BenchServeArgs).values())]


def add_cli_args(parser: ArgumentParser) -> None:
    """Adds the flags of `stoker bench serve` to a script's parser."""
    add_flags(parser, "Serving benchmark", _FLAGS)


def main(args: Namespace) -> dict[str, Any]:
    """Runs the benchmark, and returns what --save-result writes. Failed requests raise nothing."""
    keywords = {}
    for flag in _FLAGS:
        for name in flag.names:  # a script may set an attribute by any of them
            value = getattr(args, keyword_of(name), None)
            # A default is left out, or it would be said to have no effect.
            if name != flag.names[0] or value != getattr(flag, "default", None):
                keywords[name] = value
    if getattr(args, "no_oversample", False):  # as vLLM's parser names it
        keywords["--oversample"] = False
    figures, _ = bench_serve(BenchServeArgs(**keywords))
    return figures

"""Picks a command, reads its flags, and turns errors into sentences."""

from __future__ import annotations

import errno
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from stoker import __version__
from stoker.cli.bench_options import BenchServeArgs, LatencyArgs, ThroughputArgs
from stoker.cli.flag_table import Flags, FlagTable, Keywords
from stoker.cli.options import (
    BatchArgs,
    BenchArgs,
    CacheArgs,
    ChatArgs,
    CommonArgs,
    CompleteArgs,
    DoctorArgs,
)
from stoker.cli.parsing import parse, parse_leniently
from stoker.cli.terminal import one_line
from stoker.config.engine import EngineArgs
from stoker.config.flags import suggestion
from stoker.config.server import ServerArgs, ServiceArgs
from stoker.config.settings import Settings, SomeSettings
from stoker.config.types import SWITCH
from stoker.errors import Problems, StartError, StokerError, warn_once

if TYPE_CHECKING:
    from stoker.llm.listing import Listing


class Command(NamedTuple):
    """A subcommand: its help, its groups of flags, and the function that runs it."""

    usage: str
    summary: str
    settings: tuple[type[Settings], ...]
    # Takes the flags, and time.monotonic() at launch. It may give an exit status.
    run: Callable[[Keywords, float], int | None]
    bare: str = "--model"
    has_list: bool = False  # whether it takes several models


def _serve(keywords: Keywords, started_at: float) -> None:
    if _is_listing(keywords):
        from stoker.server.run import serve_listing

        server_args = ServerArgs(**keywords[ServerArgs])
        serve_listing(partial(_listing, keywords, server_args), server_args, started_at)
        return
    server_args, engine_args = _with_engine_args(ServerArgs, keywords)
    from stoker.server.run import serve

    serve(engine_args, server_args, started_at)


def _launch_render(keywords: Keywords, started_at: float) -> None:
    if _is_listing(keywords):
        raise StartError("stoker launch render takes one model, which it never unloads.")
    server_args, engine_args = _with_engine_args(ServerArgs, keywords)
    from stoker.server.run import serve

    serve(engine_args, server_args, started_at, has_weights=False)


def _is_listing(keywords: Keywords) -> bool:
    """Whether models are to come and go."""
    flags = keywords[ServerArgs]
    return len(keywords.models) > 1 or "--models-dir" in flags or "--model-idle-timeout" in flags


def _listing(keywords: Keywords, server_args: ServerArgs, *, fetches: bool = True) -> Listing:
    common, _ = EngineArgs.read(keywords[EngineArgs])
    _spare_blas_threads(common["backend"])
    from stoker.cli.models import listed_entries
    from stoker.llm.listing import check_listing

    entries = listed_entries(keywords, server_args, _engine_args)
    return check_listing(entries, common["max_memory_bytes"], fetches=fetches)


def _chat(keywords: Keywords, started_at: float) -> None:
    own, engine_flags = keywords[ChatArgs], keywords[EngineArgs]
    if "--url" in own or not engine_flags.keys() & {"--model", "--model-path"}:
        for theirs, ours in (("--model", "--model-name"), ("-q", "--quick")):
            if theirs in engine_flags:
                own[ours] = engine_flags.pop(theirs)
        if engine_flags:
            raise StartError(f"{min(engine_flags)} needs a model to start, and no --url.")
        from stoker.cli.chat.remote import talk_to_server

        talk_to_server(ChatArgs(**own))
    elif misplaced := {"--model-name", "--api-key"} & set(own):
        raise StartError(f"{min(misplaced)} is for a running server, and not a model to start.")
    else:
        chat_args, engine_args = _with_engine_args(ChatArgs, keywords)
        from stoker.cli.chat.local import chat_with_model

        chat_with_model(engine_args, chat_args, started_at)


def _complete(keywords: Keywords, _started_at: float) -> None:
    from stoker.cli.chat.remote import talk_to_server

    talk_to_server(CompleteArgs(**keywords[CompleteArgs]))


def _run_batch(keywords: Keywords, _started_at: float) -> int:
    problems = Problems()
    with problems.gathering():
        batch_args = BatchArgs(**keywords[BatchArgs])
    with problems.gathering():
        service_args, engine_args = _with_engine_args(ServiceArgs, keywords)
    problems.raise_if_any()
    from stoker.cli.batch.run import run_batch

    return run_batch(engine_args, service_args, batch_args)


def _doctor(keywords: Keywords, _started_at: float, wrong_flags: Sequence[str] = ()) -> int:
    args = DoctorArgs(**keywords[DoctorArgs])
    if _is_listing(keywords):
        from stoker.cli.doctor.start import check_models

        report = check_models(keywords[ServerArgs], partial(_listing, keywords, fetches=False))
    elif keywords[EngineArgs] or keywords[ServerArgs]:
        from stoker.cli.doctor.start import check_start

        report = check_start(keywords[ServerArgs], keywords[EngineArgs], _engine_args)
    else:
        from stoker.cli.doctor.environment import check_environment

        report = check_environment()
    report.problems[:0] = wrong_flags
    report.show(args.json)
    return 1 if report.problems else 0


def _bench(keywords: Keywords, _started_at: float) -> None:
    bench_args = BenchArgs(**keywords[BenchArgs])
    engine_flags = keywords[EngineArgs]
    if (kind := engine_flags.get("--model")) in ("startup", "sweep", "forward", "mm-processor"):
        raise StartError(f"There is no `bench {kind}`: `stoker bench MODEL` measures a model.")
    if bench_args.url:
        model = engine_flags.pop("--model", None)
        if engine_flags:
            raise StartError(f"{min(engine_flags)} cannot change a server that --url names.")
        from stoker.cli.bench.remote import bench_url

        bench_url(bench_args.url, model, bench_args)
    elif not engine_flags:
        raise StartError("Give stoker bench a model to start, or the --url of a running server.")
    elif misplaced := {"--api", "--api-key"} & set(keywords[BenchArgs]):
        raise StartError(f"{min(misplaced)} needs --url.")
    else:
        engine_args = _engine_args(keywords[EngineArgs])
        from stoker.cli.bench.local import bench_model

        bench_model(engine_args, bench_args)


def _bench_serve(keywords: Keywords, _started_at: float) -> None:
    args = BenchServeArgs(**keywords[BenchServeArgs])
    _spare_blas_threads("auto")
    from stoker.cli.bench.report import raise_if_any_failed
    from stoker.cli.bench.serve import bench_serve

    _, result = bench_serve(args)
    raise_if_any_failed([result])


def _bench_throughput(keywords: Keywords, _started_at: float) -> None:
    args = ThroughputArgs(**keywords[ThroughputArgs])
    engine_args = _engine_args(keywords[EngineArgs] | {"--backend": args.backend})
    from stoker.cli.bench.offline import bench_throughput

    bench_throughput(engine_args, args)


def _bench_latency(keywords: Keywords, _started_at: float) -> None:
    # Each run has the same prompts.
    keywords[EngineArgs] = {"--enable-prefix-caching": False} | keywords[EngineArgs]
    args, engine_args = _with_engine_args(LatencyArgs, keywords)
    from stoker.cli.bench.offline import bench_latency

    bench_latency(engine_args, args)


def _cache(keywords: Keywords, _started_at: float) -> None:
    from stoker.cli.cache import run_cache

    run_cache(CacheArgs(**keywords[CacheArgs]))


def _with_engine_args(
    group: type[SomeSettings], keywords: Keywords
) -> tuple[SomeSettings, EngineArgs]:
    problems = Problems()
    with problems.gathering():
        own = group(**keywords[group])
    with problems.gathering():
        engine_args = _engine_args(keywords[EngineArgs])
    problems.raise_if_any()
    return own, engine_args


def _engine_args(flags: Flags) -> EngineArgs:
    if SWITCH.read(name := "--enable-prompt-embeds", flags.get(name, False)):
        warn_once(f"{name} has no effect: only a prompt in Python may be embeddings.")
        flags = flags | {name: False}  # or the graph would get an input that nothing fills
    args = EngineArgs(**flags)
    _spare_blas_threads(args.backend)
    return args


def _spare_blas_threads(backend: str) -> None:
    """Importing numpy starts a BLAS thread per core, which spin for a while beside ours."""
    if backend != "torch":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


COMMANDS = {
    "serve": Command(
        "MODEL [MODEL ...]",
        "Serve models over OpenAI's and Anthropic's APIs.",
        (ServerArgs, EngineArgs),
        _serve,
        has_list=True,
    ),
    "launch render": Command(
        "MODEL",
        "Turn requests into token ids and ids into replies, with no weights loaded.",
        (ServerArgs, EngineArgs),
        _launch_render,
    ),
    "chat": Command(
        "[MODEL | --url URL]",
        "Talk to a model, or to a running server, in the terminal.",
        (ChatArgs, EngineArgs),
        _chat,
    ),
    "complete": Command(
        "[--url URL]",
        "Have a running server continue each line of text.",
        (CompleteArgs,),
        _complete,
        bare="--model-name",
    ),
    "run-batch": Command(
        "MODEL -i REQUESTS -o RESULTS",
        "Answer a file of requests in OpenAI's batch format.",
        (BatchArgs, ServiceArgs, EngineArgs),
        _run_batch,
    ),
    "doctor": Command(
        "[MODEL ...]",
        "Check a start and print its plan, or report on this machine.",
        (DoctorArgs, ServerArgs, EngineArgs),
        _doctor,
        has_list=True,
    ),
    "bench": Command(
        "(MODEL | --url URL)",
        "Measure a model on this machine, or load any OpenAI-compatible server.",
        (BenchArgs, EngineArgs),
        _bench,
    ),
    "bench serve": Command(
        "[--base-url URL]",
        "Load a running server with the flags and the report of `vllm bench serve`.",
        (BenchServeArgs,),
        _bench_serve,
    ),
    "bench throughput": Command(
        "MODEL",
        "Time a dataset that is given to a model all at once, with no server.",
        (ThroughputArgs, EngineArgs),
        _bench_throughput,
    ),
    "bench latency": Command(
        "MODEL",
        "Time one batch of random prompts, again and again, with no server.",
        (LatencyArgs, EngineArgs),
        _bench_latency,
    ),
    "cache": Command(
        "[list | clear]",
        "List or clear the packed weights that starts have kept, or a --kv-cache-dir.",
        (CacheArgs,),
        _cache,
        bare="--action",
    ),
}


def flag_table(command: str) -> FlagTable:
    own = COMMANDS[command]
    return FlagTable(command, (*own.settings, CommonArgs), own.bare, has_list=own.has_list)


def run(words: Sequence[str], defaults: Sequence[str], started_at: float) -> int:
    """Runs a command line, and returns the exit status.

    `defaults` are flags that give way to all others, a config file's too.
    """
    status = None
    verbose = "--verbose" in words  # also for an error in the other flags
    logger, handler = logging.getLogger("stoker"), logging.StreamHandler()
    handler.setFormatter(_OneLine())
    logger.addHandler(handler)
    try:
        if command_line := _read(words, defaults):
            command, keywords = command_line
            verbose = CommonArgs(**keywords[CommonArgs]).verbose
            logger.setLevel(logging.DEBUG if verbose else logging.INFO)
            status = command.run(keywords, started_at)
        sys.stdout.flush()
    except StokerError as error:
        if verbose:
            raise
        for problem in error.problems if isinstance(error, StartError) else [str(error)]:
            print(f"stoker: {one_line(problem)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # the reader has left, as `head` does
            return 128 + signal.SIGPIPE
        where = one_line(str(error.filename or "the output"))
        print(f"stoker: Cannot write {where}: {error.strerror}.", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
    return status or 0


def _read(words: Sequence[str], defaults: Sequence[str]) -> tuple[Command, Keywords] | None:
    """The command to run and its flags; None if the answer was a help text or the version."""
    name, *flags = words or ["--help"]
    if name == "help":
        name, *flags = *(flags or ["--help"]), "--help"
    flags = ["--help" if each.startswith("--help=") else each for each in flags]  # vLLM's topics
    if flags and f"{name} {flags[0]}" in COMMANDS:
        name = f"{name} {flags.pop(0)}"
    if name in ("--version", "-v", "-V"):
        print(f"stoker {__version__}")
    elif name in ("--help", "-h"):
        from stoker.cli.help import overview

        print(overview({name: command.summary for name, command in COMMANDS.items()}))
    elif name not in COMMANDS:
        hint = suggestion(name, [*COMMANDS, "--version", "--help"])
        raise StartError(f"{name!r} is not one of the commands {', '.join(COMMANDS)}{hint}")
    else:
        command, table = COMMANDS[name], flag_table(name)
        if name == "doctor":  # to which a wrong flag is one finding among others
            keywords, problems = parse_leniently(table, flags, defaults)
            command = command._replace(run=partial(_doctor, wrong_flags=problems))
        else:
            keywords = parse(table, flags, defaults)
        if not CommonArgs(**keywords[CommonArgs]).help:
            return command, keywords
        from stoker.cli.help import command_help

        print(command_help(table, command.usage, command.summary))
    return None


class _OneLine(logging.Formatter):
    """A log format that keeps each record on one printable line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(record.message)

"""The entry point: picks a command, reads its flags, and turns errors into sentences."""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker import __version__
from stoker.cli.flag_table import FlagTable, Keywords
from stoker.cli.options import BenchArgs, ChatArgs, CommonArgs
from stoker.cli.parsing import parse
from stoker.cli.terminal import one_line
from stoker.errors import StartError, StokerError
from stoker.settings.engine import EngineArgs
from stoker.settings.flags import Own, Settings, suggestion
from stoker.settings.server import ServerArgs


@dataclass(frozen=True)
class Command:
    usage: str
    summary: str
    settings: type[Settings]
    run: Callable[[Keywords, float], None]  # the flags, and time.monotonic() at launch


def _serve(keywords: Keywords, started_at: float) -> None:
    server_args = ServerArgs(**keywords[ServerArgs])
    engine_args = _engine_args(keywords)
    from stoker.server.run import serve

    serve(engine_args, server_args, started_at)


def _chat(keywords: Keywords, started_at: float) -> None:
    chat_args = ChatArgs(**keywords[ChatArgs])
    engine_args = _engine_args(keywords)
    from stoker.cli.chat import chat

    chat(engine_args, chat_args, started_at)


def _bench(keywords: Keywords, _started_at: float) -> None:
    bench_args = BenchArgs(**keywords[BenchArgs])
    engine_flags = keywords[EngineArgs]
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
        engine_args = _engine_args(keywords)
        from stoker.cli.bench.local import bench_model

        bench_model(engine_args, bench_args)


def _engine_args(keywords: Keywords) -> EngineArgs:
    args = EngineArgs(**keywords[EngineArgs])
    if args.backend == "cpu":
        # Importing numpy starts a BLAS thread per core, which spin for a while beside ours.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return args


COMMANDS = {
    "serve": Command("MODEL", "Serve a model over the OpenAI API.", ServerArgs, _serve),
    "chat": Command("MODEL", "Talk to a model in the terminal.", ChatArgs, _chat),
    "bench": Command(
        "(MODEL | --url URL)",
        "Measure a model on this machine, or load any OpenAI-compatible server.",
        BenchArgs,
        _bench,
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    started_at = time.monotonic()
    words = list(sys.argv[1:] if argv is None else argv)
    verbose = "--verbose" in words  # also for an error in the other flags
    logger, handler = logging.getLogger("stoker"), logging.StreamHandler()
    handler.setFormatter(_OneLine())
    logger.addHandler(handler)
    try:
        if command_line := _read(words):
            command, keywords = command_line
            verbose = CommonArgs(**keywords[CommonArgs]).verbose
            logger.setLevel(logging.DEBUG if verbose else logging.INFO)
            command.run(keywords, started_at)
        sys.stdout.flush()
    except StokerError as error:
        if verbose:
            raise
        print(f"stoker: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        logger.removeHandler(handler)
    return 0


def _read(words: list[str]) -> tuple[Command, Keywords] | None:
    """The command to run and its flags; None if the answer was a help text or the version."""
    name, *flags = words or ["--help"]
    if name == "help":
        name, flags = flags[0] if flags else "--help", ["--help"]
    if name in ("--version", "-v", "-V"):
        print(f"stoker {__version__}")
    elif name in ("--help", "-h"):
        print(_overview())
    elif name not in COMMANDS:
        hint = suggestion(name, [*COMMANDS, "--version", "--help"])
        raise StartError(f"{name!r} is not one of the commands {', '.join(COMMANDS)}{hint}")
    else:
        table = FlagTable(name, (COMMANDS[name].settings, EngineArgs, CommonArgs))
        keywords = parse(table, flags)
        if not CommonArgs(**keywords[CommonArgs]).help:
            return COMMANDS[name], keywords
        print(_help(table))
    return None


def _overview() -> str:
    from stoker.cli.help import section

    commands = ((name, command.summary) for name, command in COMMANDS.items())
    return (
        "Usage: stoker COMMAND [FLAGS]\n\nAn LLM inference engine and server.\n\n"
        f"{section('Commands', commands, column=10)}\n\n"
        "`stoker COMMAND --help` lists the flags, and `stoker --version` prints the version."
    )


def _help(table: FlagTable) -> str:
    from stoker.cli.help import flag_section

    command = COMMANDS[table.command]
    parts = [f"Usage: stoker {table.command} {command.usage} [FLAGS]", command.summary]
    titles = table.command.title(), "Model and engine", "General"
    for title, group in zip(titles, table.groups, strict=True):
        own = (flag for flag in group.flags() if isinstance(flag, Own))
        parts.append(
            flag_section(title, (f for f in own if table.find(f.names[0])[0].group is group))
        )
    parts.append(
        "The flags of vLLM and SGLang are known too. Each one works, says that it has\n"
        "no effect here, or is refused by name."
    )
    return "\n\n".join(parts)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(record.message)

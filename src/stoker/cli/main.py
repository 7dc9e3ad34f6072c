"""The entry point. It imports next to nothing until Ctrl-C is taken care of."""

from __future__ import annotations

import gc
import sys
import time

from stoker.server.signals import end_on_signals


def main(argv: list[str] | None = None, *, command: str = "", port: int | None = None) -> int:
    """Runs a command. Without `argv` it is the whole program, and takes over signals and streams.

    An alias of one `command` names that, and perhaps its own default `port`.
    """
    started_at = time.monotonic()
    words = [*command.split(), *(sys.argv[1:] if argv is None else argv)]
    if argv is None:
        is_server = words[:1] in (["serve"], ["launch"])
        end_on_signals(is_server)
        if is_server:
            gc.disable()  # until the model has started: see `server/run.py`
        from stoker.cli.streams import secure_streams

        secure_streams(stdout_is_log=is_server)
    from stoker.cli.commands import run

    return run(words, [] if port is None else [f"--port={port}"], started_at)

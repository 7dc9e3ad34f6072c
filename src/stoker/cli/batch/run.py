"""Sends the lines that have no result yet to the routes, a window of them at a time."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Message
from tqdm import tqdm

from stoker.cli.batch.origins import Origin, Origins
from stoker.cli.batch.requests import Line, open_input, read_lines
from stoker.cli.batch.results import Results
from stoker.cli.options import BatchArgs
from stoker.cli.terminal import one_line, remark
from stoker.config.engine import EngineArgs
from stoker.config.server import ServiceArgs
from stoker.errors import RequestError, StartError, StokerError
from stoker.llm.model import Model
from stoker.server.app import create_app
from stoker.server.endpoint import SEED_KEY
from stoker.server.errors import describe
from stoker.server.service import Service

_FAILURES_SHOWN = 10

Record = Callable[[Line, int, Any, Origin], None]  # with the status and the body of its reply


def run_batch(engine_args: EngineArgs, service_args: ServiceArgs, args: BatchArgs) -> int:
    """Runs `stoker run-batch`, and returns its exit status: 1 if every request failed.

    Both files are checked before the model loads.
    """
    model = engine_args.model
    adapters = {each.name: str(each.path) for each in engine_args.lora_modules}
    with ExitStack() as cleanup:
        source = cleanup.enter_context(open_input(args.input_file))
        with suppress(OSError):
            if Path(args.input_file).samefile(args.output_file):
                raise StartError(f"--output-file {args.output_file} is the input; name another.")
        custom_ids = {}
        sendable: dict[str, str | None] = {}  # the lines' adapters, by their ids
        for line in read_lines(source, model, adapters):
            custom_ids[line.id] = line.custom_id
            if line.problem is None:
                sendable[line.id] = line.adapter
        if not custom_ids:  # as the last shard of a job may
            remark(f"The input file {args.input_file} holds no requests.")
        results = Results(args.output_file, custom_ids, _mode_like(args.input_file), cleanup)
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Ctrl-C would leak
        origins = Origins(engine_args, service_args)
        results.check_origins(lambda line_id, old: origins.changes(old, sendable.get(line_id)))

        service = None
        if not all(map(results.__contains__, sendable)):
            service = Service(Model(engine_args, is_offline=True, is_served=True), service_args)
            cleanup.callback(service.served.model.close)
            origins.settle()
        results.resume()
        tally = _Tally(results, len(custom_ids), sum(map(results.__contains__, custom_ids)))
        missing = (each for each in read_lines(source, model, adapters) if each.id not in results)
        with tally.bar:
            sendable_lines = _without_bad_lines(missing, tally.record)
            if service:
                asyncio.run(_answer_all(service, origins, sendable_lines, tally.record))
            elif next(sendable_lines, None):
                raise StokerError(f"{args.input_file} has changed; run the command again.")
        results.finish()
    remark(f"{tally.summary()} The results are in {args.output_file}.")
    return int(0 < tally.num_failed == len(custom_ids))


def _mode_like(input_file: str) -> int:
    """The output's file mode: whoever may not read the requests may not read the answers."""
    about = Path(input_file).stat()
    if not stat.S_ISREG(about.st_mode) or about.st_uid != os.geteuid():
        return 0o666
    readers = about.st_mode & 0o044
    return 0o600 | readers | readers >> 1


def _without_bad_lines(lines: Iterator[Line], record: Record) -> Iterator[Line]:
    for line in lines:
        if line.problem is None:
            yield line
        else:
            record(line, *describe(line.problem), {})


async def _answer_all(
    service: Service, origins: Origins, lines: Iterator[Line], record: Record
) -> None:
    app, info = create_app(service), service.served.model.info

    async def work() -> None:
        for line in lines:
            status, body = await _post(app, line, info.args.seed)
            if status >= 500:
                service.served.check_health()  # a dead engine is no fault of the line
            record(line, status, body, origins.of_reply(line, body, info.max_model_len))

    # Twice what the engine runs at once, so that it never waits for the next request.
    window = 2 * info.max_num_seqs
    await asyncio.gather(*(work() for _ in range(window)))


async def _post(app: ASGIApp, line: Line, seed: int | None) -> tuple[int, Any]:
    """The line as a request to the application, with no socket between them."""
    # A line's samples must not depend on which others run. A `seed` in the body would not do:
    # Messages has none, and all prompts would share it.
    own_seed = ascii((seed, line.custom_id)).encode() + line.body
    scope = {"type": "http", "method": "POST", "path": line.url, "headers": [], SEED_KEY: own_seed}
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": line.body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    try:
        await app(scope, incoming.get, send)
    except Exception:  # the application has sent a 500 first
        logging.getLogger("stoker").exception("Line %d failed.", line.number)
    if (b"content-type", b"application/octet-stream") in sent[0]["headers"]:
        problem = "A file of results is text: set encoding_format to float or base64."
        return describe(RequestError(problem, "encoding_format"))
    return sent[0]["status"], json.loads(b"".join(each.get("body", b"") for each in sent))


class _Tally:
    """Writes each result, and tells the user how things stand."""

    def __init__(self, results: Results, total: int, num_done: int) -> None:
        self.num_failed = 0
        self._results = results
        self._total = total
        self._num_earlier = num_done
        pause = 0.1 if sys.stderr.isatty() else 10  # a log keeps every update
        self.bar = tqdm(
            total=total, initial=num_done, unit="request", mininterval=pause, dynamic_ncols=True
        )

    def record(self, line: Line, status: int, body: Any, origin: Origin) -> None:
        if status == 200:
            self._results.add(line, status, body, None, origin)
        else:
            message = f"Line {line.number}: {body['error']['message']}"
            error = body["error"] | {"message": message, "code": status, "line": line.number}
            self._results.add(line, status, None, error, {})
            self.num_failed += 1
            self.bar.set_postfix_str(f"{self.num_failed} failed", refresh=False)
            if self.num_failed <= _FAILURES_SHOWN:
                self.bar.write(one_line(message), sys.stderr)
        self.bar.update()

    def summary(self) -> str:
        earlier = f" ({self._num_earlier} in an earlier run)" if self._num_earlier else ""
        failed = f", and {self.num_failed} failed" if self.num_failed else ""
        return f"{self._total - self.num_failed} of {self._total} succeeded{earlier}{failed}."

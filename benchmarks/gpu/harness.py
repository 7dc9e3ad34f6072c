"""Runs a stage's parts, so that no hang or crash costs more than the part that it happens in.

Each part is a process group with a time limit and a log. Results are lines of JSON, which the parts
append as they go. A log moves into the stage's archive when its part ends, so a stage leaves two
files. This imports nothing that a machine might lack.
"""

import json
import os
import signal
import subprocess
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

GRACE_SECONDS = 3  # for a part that is out of time to say where it stood, and to end its children
SHOWN_LINES = 15


class Part(NamedTuple):
    name: str
    command: list[str]
    seconds: float


def note(**fields):
    """In a part: adds a line to the results."""
    _append(os.environ["RESULTS_FILE"], {"part": os.environ["RESULTS_PART"], **fields})


def _append(path, fields):
    with Path(path).open("a") as file:  # one write, so that parts may share the file
        file.write(json.dumps(fields) + "\n")


def read(path):
    """A part that was killed may have left half a line."""
    records = []
    for line in Path(path).read_text().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class Stage:
    """One run of a stage, which replaces the files of the last."""

    def __init__(self, name, folder, seconds):
        self.results, self._archive = folder / f"{name}.jsonl", folder / f"{name}-logs.zip"
        self._deadline = time.monotonic() + seconds
        self._running, self._lock = set(), threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self.results.write_text("")
        self._archive.unlink(missing_ok=True)

    def run(self, parts, at_once=1):
        with ThreadPoolExecutor(at_once) as pool:
            try:
                list(pool.map(self._attempt, parts))
            except BaseException:
                self._deadline = 0
                for process in list(self._running):
                    _end(process)
                raise

    def _attempt(self, part):
        began, log = time.monotonic(), self.results.with_name(f"{part.name}.log")
        seconds = min(part.seconds, self._deadline - began - GRACE_SECONDS)
        with log.open("w") as file:
            status = self._status(part, seconds, file) if seconds > 0 else "had no time left"
        took = round(time.monotonic() - began, 1)
        lines = log.read_text(errors="replace").splitlines()[-SHOWN_LINES:] * (status != "passed")
        with self._lock:
            _append(self.results, {"part": part.name, "status": status, "seconds": took})
            with zipfile.ZipFile(self._archive, "a", zipfile.ZIP_DEFLATED) as archive:
                archive.write(log, log.name)
            log.unlink()
            print(f"{part.name}: {status} ({took} s)", *lines, sep="\n    ", flush=True)

    def _status(self, part, seconds, log):
        variables = {"RESULTS_FILE": str(self.results.resolve()), "RESULTS_PART": part.name}
        process = subprocess.Popen(
            part.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | variables | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            start_new_session=True,
        )
        self._running.add(process)
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            _end(process)
            self._running.remove(process)
        if code < 0:
            return f"crashed with {signal.Signals(-code).name}"
        return "failed" if code else "passed"


def _end(process):
    """And all that it has started. One that is stuck in the driver cannot be waited for."""
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)  # so that the next part finds the GPU's memory free

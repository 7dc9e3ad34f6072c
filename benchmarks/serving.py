"""A server in a process of its own, for the benchmarks that talk to one."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serving(*words: str) -> Iterator[tuple[int, str]]:
    """Runs Python with these words on a free port, and gives its process id and address."""
    command = [sys.executable, *words, "--port", "0", "--disable-log-stats"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"address +(http\S+)", line) for line in process.stdout)
            address = next(filter(None, found), None) or sys.exit("The server did not start.")
            yield process.pid, address[1]
        finally:
            process.terminate()
            process.communicate()

"""Standard streams that are closed, broken, full or of another encoding."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, TextIO


def secure_streams(*, stdout_is_log: bool) -> None:
    """Makes the standard streams safe to use.

    Losing a log must not stop the work. Losing a command's result is still an error.
    """
    # A closed stream's number would go to the next socket or file, and native code writes to 2.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    sys.stdout = _log(1, sys.stdout) if stdout_is_log or not sys.stdout else sys.stdout
    sys.stderr = _log(2, sys.stderr)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a stray byte or an ASCII locale is not fatal


def _log(number: int, original: TextIO | None) -> TextIO:
    file, encoding = _Lossy(number, "w", closefd=False), original.encoding if original else None
    return io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)


class _Lossy(io.FileIO):
    """A file that drops what cannot be written. The next write tries again."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)

"""Text from a model, a server or a file reaches the terminal as text, never as commands to it."""

from __future__ import annotations

import os
import sys

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPED = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Spells out control characters, all but newlines and tabs."""
    return text.translate(_ESCAPED)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def remark(text: str) -> None:
    """A line that is not the command's result: on stderr, and dim on a terminal."""
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
    line = one_line(text)
    print(f"\x1b[2m{line}\x1b[0m" if dim else line, file=sys.stderr, flush=True)

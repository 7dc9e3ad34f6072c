"""A C compiler for the launchers that Triton builds, where the machine has none that works."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path


def system_compiler() -> str | None:
    """The C compiler that Triton would take."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def zig_script() -> str | None:
    """Triton takes one word for a compiler, so zig needs a script around it."""
    spec = find_spec("ziglang")
    if sys.platform != "linux" or spec is None or spec.origin is None:
        return None
    zig = shlex.quote(str(Path(spec.origin).with_name("zig")))
    # With a target, zig brings its own libc headers. Debian's Python.h needs one more of its own.
    flags = f"-target {os.uname().machine}-linux-gnu.2.17 -idirafter /usr/include -w"
    return f'#!/bin/sh\nexec {zig} cc {flags} "$@"\n'

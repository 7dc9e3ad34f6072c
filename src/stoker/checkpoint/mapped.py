"""Files that are mapped into memory, and that another program may write or cut meanwhile."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import signal
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

_paths: WeakKeyDictionary[mmap.mmap, Path] = WeakKeyDictionary()
_ending = threading.Lock()  # every thread of a step may meet the cut


class Stamp(NamedTuple):
    """A file's size and times, which change with any write even if its date is then set back."""

    size: int
    modified_ns: int
    changed_ns: int

    @staticmethod
    def of(file: Path | int) -> Stamp:
        stat = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
        return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def map_for_reading(file: BinaryIO, size: int, path: Path, flags: int) -> mmap.mmap:
    """Maps a file. If it is cut, reading beyond the cut ends the process with a line naming it."""
    mapping = mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ)
    _paths[mapping] = path
    _catch_bus_errors()
    return mapping


@functools.cache
def _catch_bus_errors() -> None:
    """Installs the SIGBUS handler, unless the program has its own.

    It goes through libc, since a handler set through `signal` would never get to run.
    """
    action = (ctypes.c_void_p * 32)()  # room for any `struct sigaction`, which starts with it
    libc = ctypes.CDLL(None)
    if libc.sigaction(signal.SIGBUS, None, action) == 0 and not action[0]:
        libc.signal(signal.SIGBUS, _HANDLER)


def _on_bus_error(number: int) -> None:
    """Names the file that was cut, and ends the process.

    Python is safe in this handler: it runs in place of a plain read, and never returns to it.
    """
    _ending.acquire()
    try:
        mapped = list(_paths.items())
        if cut := [path for mapping, path in mapped if mapping.size() < len(mapping)]:
            _say(f"{cut[0]} was cut short while it was in use: start again.")
            os._exit(1)
        if mapped:
            _say(f"Bus error: {mapped[-1][1]} may have been written over, or its disk has failed.")
    finally:
        ctypes.CDLL(None).signal(number, None)
        signal.raise_signal(number)


def _say(sentence: str) -> None:
    os.write(2, os.fsencode(f"{sentence}\n"))


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)  # must outlive every call

"""Ending at once on Ctrl-C or SIGTERM, while there is nobody to say goodbye to.

An orderly exit would wait for threads that are in a download or in native code, and an exception
raised at any moment can be swallowed, or leave a library half imported. Ranks end with this
process. The module is imported before the handlers exist, so it is kept light.
"""

# ruff: noqa: PTH108, PTH115, PTH208 (pathlib takes milliseconds to import)
from __future__ import annotations

import os
import re
import signal
from contextlib import suppress
from types import FrameType

# The path of a file that stays open until it is whole and gets its real name: one of ours, or a
# download that the hub's client would never resume.
_DRAFT = r"\b[0-9a-f]{16}\.unfinished$|/blobs/\w+\.[0-9a-f]{8}\.incomplete$"


def end_on_signals(is_server: bool) -> None:
    """Has Ctrl-C and SIGTERM end the process at once.

    A server is meant to be stopped, so its status is 0. Any other command was cut short.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        if is_server:
            signal.signal(number, exit_now)
        elif signal.getsignal(number) is not signal.SIG_IGN:  # as in a script's background job
            signal.signal(number, _die)


def exit_now(_number: int, _frame: FrameType | None) -> None:
    _delete_drafts()
    os._exit(0)


def _die(number: int, _frame: FrameType | None) -> None:
    """Dies of the signal itself, or else a shell would go on with its loop."""
    _delete_drafts()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune


def _delete_drafts() -> None:
    """Deletes this process's unfinished files, which only Linux lists."""
    with suppress(OSError):
        for number in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if re.search(_DRAFT, path := os.readlink(f"/proc/self/fd/{number}")):
                    os.unlink(path)

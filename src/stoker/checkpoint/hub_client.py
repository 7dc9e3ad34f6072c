"""The calls to the Hugging Face Hub, by its own client, and what their errors mean."""

from __future__ import annotations

import errno
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

TIMEOUT_SECONDS = 10
RETRY_SECONDS = (0.25, 1, 2, 4)  # the pauses between tries
MAX_RETRY_SECONDS = 30  # of a pause that the hub asks for
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since the client's versions use different HTTP libraries.
DROPPED_CONNECTIONS = ("ReadError", "WriteError", "RemoteProtocolError")
LOG_SECONDS = 5  # between the reports of a download, where there is no terminal
COMMIT = re.compile("[0-9a-f]{40}")

Answer = TypeVar("Answer")
Token = str | bool | None  # None for the user's login, and False for no token


def look_up(model: str, revision: str, token: Token) -> tuple[str, frozenset[str]]:
    """A revision's commit and files."""
    from huggingface_hub import model_info

    info = model_info(model, revision=revision, timeout=TIMEOUT_SECONDS, token=token)
    if not info.sha or not COMMIT.fullmatch(info.sha) or not info.siblings:
        raise ValueError("its answer names no commit, or no files")
    return info.sha, frozenset(file.rfilename for file in info.siblings)


def download(model: str, commit: str | None, name: str, cache: Path, token: Token) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class LoggedBar(tqdm):
        """The client's own bar is only for a terminal, and would leave a log silent for long."""

        def __init__(self, *args: Any, **settings: Any) -> None:
            seldom = {"disable": False, "delay": LOG_SECONDS, "mininterval": LOG_SECONDS}
            super().__init__(*args, **settings | seldom)  # type: ignore[no-untyped-call]

    bar = None if sys.stderr and sys.stderr.isatty() else LoggedBar
    hf_hub_download(model, name, revision=commit, cache_dir=cache, tqdm_class=bar, token=token)


def snapshot(model: str, revision: str, names: list[str], cache: Path, token: Token) -> None:
    """Downloads a small file as a snapshot, without the progress bars of a whole one."""
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    hidden: Any = partial(tqdm, disable=True)
    snapshot_download(
        model,
        revision=revision,
        cache_dir=cache,
        allow_patterns=names,
        tqdm_class=hidden,
        token=token,
    )


def read_range(
    model: str, commit: str | None, name: str, start: int, end: int, token: Token
) -> tuple[bytes, int]:
    import huggingface_hub as hub
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
    )

    url = hub.hf_hub_url(model, name, revision=commit)
    headers = build_hf_headers(token=token) | {"Range": f"bytes={start}-{end - 1}"}
    headers["Accept-Encoding"] = "identity"
    with hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as reply:
        if reply.status_code == 416:  # the file ends before `start`
            return b"", start
        if reply.is_error:
            reply.read()
            hf_raise_for_status(reply)
        # A mirror that knows no ranges sends it all.
        content, position = bytearray(), start if reply.status_code == 206 else 0
        for piece in reply.iter_bytes():
            content += piece[max(start - position, 0) :]
            if (position := position + len(piece)) > end:
                break
        length = reply.headers.get("Content-Range") or reply.headers["Content-Length"]
        return bytes(content[: end - start]), int(length.rpartition("/")[2])


def with_retries(call: Callable[[], Answer]) -> Answer:
    """Tries again if the hub is busy or hangs up. One that cannot be reached fails at once."""
    for pause in RETRY_SECONDS:
        try:
            return call()
        except Exception as error:
            cause, asked = cause_of(error), ""
            if status_of(cause) in BUSY_STATUSES:
                asked = cause.response.headers.get("Retry-After", "")  # type: ignore[attr-defined]
            elif type(cause).__name__ not in DROPPED_CONNECTIONS:
                raise
            time.sleep(min(float(asked), MAX_RETRY_SECONDS) if asked.isdecimal() else pause)
    return call()


def cause_of(error: Exception) -> BaseException:
    from huggingface_hub.errors import LocalEntryNotFoundError

    return (error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None) or error


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def disk_fault(error: Exception) -> str | None:
    """Why a write failed, if that is the error. The native downloader gives only a text."""
    if type(error).__module__ == "builtins" and getattr(error, "filename", None):
        return os.strerror(error.errno)  # type: ignore[attr-defined]
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG))
    return next((reason for reason in reasons if reason in str(error)), None)


def offline_variable() -> str | None:
    """The environment variable that keeps the hub's client offline, if any does."""
    name = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
    return name if is_set(name) else None


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "on", "yes", "true")

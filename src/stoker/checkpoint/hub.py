"""A model on the Hugging Face Hub, seen through the hub's cache folder.

A file is settled when the cache either has it or records that the commit does not. Only files that
are not settled cost a network call, or even the import of `huggingface_hub`.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import StartError

log = logging.getLogger("stoker")

TIMEOUT_SECONDS = 10


class UnreachableError(StartError):
    """The hub did not answer, or may not be asked."""


def default_cache() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expanduser(os.path.expandvars(cache)))  # noqa: PTH111 (Path needs a home)


class HubRepository:
    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self.name = name
        self._revision = revision or "main"
        self._cache = Path(cache) if cache else default_cache()
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        self._ref = self._root / "refs" / self._revision
        self._commit = self._cached_commit()
        self._listing: set[str] | None = None
        self._silence: Exception | None = None

    @property
    def path(self) -> Path:
        return self._root / "snapshots" / (self._commit or "")

    def fetch(self, names: Sequence[str], required: Sequence[str] = ()) -> None:
        """Make `path` hold those of `names` that the model has.

        With no hub to ask, a start goes on if the cache has all that is `required`, and says so.
        """
        wanted = [name for name in names if not self.is_settled(name)]
        if not wanted:
            return
        try:
            self._download(wanted)
        except UnreachableError:
            known = (name in required or (self.path / name).is_symlink() for name in wanted)
            if not required or any(known):  # a link without its blob shows that there is a file
                raise
            log.warning(
                f"The hub cannot be asked whether {self.name} has {', '.join(wanted)}, "
                "which the cache lacks: starting without."
            )

    def has(self, name: str) -> bool:
        """Whether the model has this file, without fetching it."""
        if not self.is_settled(name):
            with self._asking([name]):
                if name in self._list():
                    return True
            self._record([name])
        return (self.path / name).is_file()

    def peek(self, name: str, count: int) -> tuple[bytes, int]:
        """The first `count` bytes of a file on the hub, and its length. Safe on any thread."""
        import huggingface_hub as hub
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        with self._asking([name]):
            url = hub.hf_hub_url(self.name, name, revision=self._commit)
            wish = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
            with hub.get_session().stream(
                "GET", url, headers=build_hf_headers() | wish, timeout=TIMEOUT_SECONDS
            ) as reply:
                if reply.status_code == 416:  # only an empty file has no byte 0
                    return b"", 0
                if reply.is_error:
                    reply.read()
                    hf_raise_for_status(reply)
                start = bytearray()
                for piece in reply.iter_bytes():
                    start += piece
                    if len(start) > count:  # a mirror that knows no ranges is sending it all
                        break
                length = reply.headers.get("Content-Range") or reply.headers["Content-Length"]
                return bytes(start[:count]), int(length.rpartition("/")[2])

    def _cached_commit(self) -> str | None:
        commit = self._revision
        with suppress(OSError, ValueError):
            commit = self._ref.read_text().strip()
        return commit if re.fullmatch("[0-9a-f]{40}", commit) else None

    def _absence_marker(self, name: str) -> Path:
        return self._root / ".no_exist" / (self._commit or "") / name

    def is_settled(self, name: str) -> bool:
        if self._commit is None:
            return False
        if (self.path / name).is_file() or self._absence_marker(name).is_file():
            return True
        # Newer versions of the hub's client keep a listing of each commit instead of markers.
        with suppress(OSError, ValueError, KeyError, TypeError):
            tree = json.loads((self._root / "trees" / f"{self._commit}.json").read_bytes())
            return tree["format_version"] == 1 and name not in tree["files"]
        return False

    def _list(self) -> set[str]:
        import huggingface_hub as hub

        if self._listing is None:
            # A commit that is partly cached is completed, even if its branch has moved on.
            revision = self._commit or self._revision
            info = hub.model_info(self.name, revision=revision, timeout=TIMEOUT_SECONDS)
            self._commit = info.sha
            self._listing = {file.rfilename for file in info.siblings or ()}
        return self._listing

    def _download(self, names: Sequence[str]) -> None:
        import huggingface_hub as hub

        with self._asking(names):
            listing = self._list()
            for name in names:
                if name in listing:
                    hub.hf_hub_download(
                        self.name, name, revision=self._commit, cache_dir=self._cache
                    )
        self._record([name for name in names if name not in listing])

    def _record(self, absent: Sequence[str]) -> None:
        with suppress(OSError):  # a read-only cache only means asking again next time
            for name in absent:
                _write(self._absence_marker(name), "")
            if self._cached_commit() is None and self._commit:
                _write(self._ref, self._commit)

    @contextmanager
    def _asking(self, names: Sequence[str]) -> Iterator[None]:
        """A hub that has failed to answer is not waited for again."""
        if self._silence is not None:
            raise self._explain(self._silence, names)
        try:
            yield
        except Exception as error:  # the client's errors share no base class
            explained = self._explain(error, names)
            if isinstance(explained, UnreachableError):
                self._silence = error
            raise explained from error

    def _explain(self, error: Exception, names: Sequence[str]) -> StartError:
        from huggingface_hub import errors

        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return StartError(
                f"{self.name} is gated: ask for access at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN or run `hf auth login`."
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return StartError(f"{self.name} has no revision {self._revision!r}.")
        if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
            return StartError(
                f"{self.name} is neither a folder nor a model that the hub will give you: "
                "check the name, and set HF_TOKEN if it is private."
            )
        if (fault := _disk_fault(error)) is not None:
            return StartError(
                f"Cannot store {self.name} in {self._cache} ({fault}): "
                "choose another folder with --download-dir or HF_HOME."
            )
        offline = isinstance(cause, errors.OfflineModeIsEnabled)
        reason = "HF_HUB_OFFLINE is set" if offline else (str(error) or repr(error)).splitlines()[0]
        return UnreachableError(
            f"The cache lacks {names[0]} of {self.name}, and it cannot be downloaded "
            f"({reason.rstrip('.')}): let this machine reach the hub, or give a folder instead."
        )


class RemoteFile:
    """A file on the hub, of which only the start is read."""

    fix = "tell its owner, and try another --revision"

    def __init__(self, repository: HubRepository, name: str) -> None:
        self._repository, self._name = repository, name
        self.name = f"{name} of {repository.name} on the hub"
        self.size = 0  # known after a peek

    def peek(self, count: int) -> tuple[bytes, int]:
        start, self.size = self._repository.peek(self._name, count)
        return start, self.size


def _disk_fault(error: Exception) -> str | None:
    """A failed write names no file, and the client's native downloader gives only a text."""
    if type(error).__module__ == "builtins" and getattr(error, "filename", None):
        return os.strerror(error.errno)  # type: ignore[attr-defined]
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG))
    return next((reason for reason in reasons if reason in str(error)), None)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(text)
    draft.replace(path)

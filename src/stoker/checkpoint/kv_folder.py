"""The files of `--kv-cache-dir`, in its `stoker-kv/`: a folder for each way of running a model.

A file is a CRC-32 of its name and contents, and then the contents. It is written under another
name and never synced: after a crash it is whole, absent, or fails its checksum. Its date is its
last use. `usage` holds at least the size of all the files, and whoever adds some locks it, so any
number of models and processes share one bound.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import StartError

VERSION = 1

_ABOUT, _USAGE = "about.json", "usage"
_FOLDERS = "[0-9a-f]" * 32  # nothing is deleted from any other
_SUM_BYTES = 4
_TRIMMED_SHARE = 0.9  # of the bound, so that the files are not listed for each write
_SPARE_BYTES = 1 << 30  # of the disk, which are left to others
_BLOCK_BYTES = 4096

log = logging.getLogger("stoker")


class Holding(NamedTuple):
    """What is kept for one model."""

    model: str
    format: str
    size: int
    last_used: float


def root_of(folder: str) -> Path:
    return Path(folder).expanduser().absolute() / "stoker-kv"


def check_folder(folder: str) -> None:
    """Raises `StartError` unless files can be kept there for this user alone. It makes nothing."""
    root = root_of(folder)
    if os.path.lexists(root) and not _is_private(root):
        raise StartError(
            f"{root} must be a folder that only this user can open, as it tells what was in the "
            "prompts: `chmod 700` it, or choose another --kv-cache-dir."
        )
    nearest = next(each for each in (root, *root.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise StartError(f"--kv-cache-dir cannot be made: {nearest} is no folder to write in.")


def holdings(root: Path) -> list[Holding]:
    found = []
    for folder in sorted(root.glob(_FOLDERS)):
        about = {"model": "", "format": ""}
        with suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads((folder / _ABOUT).read_bytes())
            about = {key: str(saved[key]) for key in about}
        if files := list(_files([folder])):
            size, last_used = sum(each.size for each in files), max(files).used_at
            found.append(Holding(about["model"], about["format"], size, last_used))
    return found


def clear(root: Path) -> None:
    """A server that is using it goes on, and fills it again."""
    for folder in root.glob(_FOLDERS):
        for file in _files([folder]):
            Path(file.path).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


class KvFolder:
    """The `BlockStore` of one identity. No method raises: a failing disk only holds nothing."""

    def __init__(self, folder: str, identity: object, about: Mapping[str, str], limit: int) -> None:
        self._root, self._about, self._limit = root_of(folder), about, limit
        name = hashlib.blake2b(ascii((VERSION, identity)).encode(), digest_size=16).hexdigest()
        self._folder = self._root / name
        self._is_retired = False
        self._complaints: set[str] = set()

    def retire(self) -> None:
        """The model's weights are being replaced, so its identity no longer holds."""
        if not self._is_retired:
            log.warning("--kv-cache-dir has no effect from now on: the weights have been replaced.")
        self._is_retired = True

    def has(self, name: str) -> bool:
        """It counts as a use."""
        with suppress(OSError):
            os.utime(f"{self._folder}/{name}")
            return not self._is_retired
        return False

    def read(self, name: str) -> memoryview | None:
        try:
            content = memoryview((self._folder / name).read_bytes())
            if not _is_private(self._root):
                return None
        except OSError:
            return None
        if _checksum(name, content[_SUM_BYTES:]) == content[:_SUM_BYTES]:
            return content[_SUM_BYTES:]
        self._complain("A damaged file in --kv-cache-dir is computed again.")
        self.delete([name])
        return None

    def write(self, blocks: Mapping[str, bytes]) -> None:
        try:
            for name, content in blocks.items():
                if not (self._is_retired or self.has(name)):
                    self._write(name, content)
        except OSError as error:
            self._complain(f"--kv-cache-dir takes no more for now ({error.strerror}).")

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self._folder / name).unlink()

    def clear(self) -> None:
        if not self._is_retired:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, content: bytes) -> None:
        size, checksum = _on_disk(_SUM_BYTES + len(content)), _checksum(name, content)
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(self._root):
            raise OSError(0, "others can open it")
        with self._room_for(size):
            if not (self._folder / _ABOUT).exists():
                self._folder.mkdir(0o700, exist_ok=True)
                (self._folder / _ABOUT).write_text(json.dumps(self._about))
            descriptor, unfinished = tempfile.mkstemp(".part", dir=self._folder)
            try:
                with open(descriptor, "wb") as file:  # noqa: PTH123 (it is a descriptor)
                    file.write(checksum)
                    file.write(content)
                Path(unfinished).replace(self._folder / name)
            finally:
                Path(unfinished).unlink(missing_ok=True)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        """Counts a file before it is written, and makes room for it from the oldest."""
        with (self._root / _USAGE).open("a+b", buffering=0) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            text = os.pread(usage.fileno(), 20, 0)
            used = int(text) if text.isdigit() else None
            spare = shutil.disk_usage(self._root).free - _SPARE_BYTES
            if used is None or used + size > self._limit or size > spare:
                used = self._trim(size, spare)
            usage.truncate(0)
            usage.write(b"%d" % (used + size))
            yield

    def _trim(self, size: int, spare: int) -> int:
        """Gives the size of the files that stay."""
        files = sorted(_files(self._root.glob(_FOLDERS)))
        used = sum(each.size for each in files)
        limit = min(self._limit, used + spare)
        if size > limit:
            reason = "the disk is full" if limit < self._limit else "raise --kv-cache-dir-bytes"
            raise OSError(0, reason)
        for oldest in files if used + size > limit else ():
            if used + size <= _TRIMMED_SHARE * limit:
                break
            Path(oldest.path).unlink(missing_ok=True)
            used -= oldest.size
        return used

    def _complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            log.warning(text)


class _File(NamedTuple):
    used_at: float
    size: int
    path: str


def _files(folders: Iterable[Path]) -> Iterator[_File]:
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name != _ABOUT:
                        found = entry.stat(follow_symlinks=False)
                        yield _File(found.st_mtime, _on_disk(found.st_size), entry.path)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_SUM_BYTES, "little")


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return is_ours and not found.st_mode & 0o077

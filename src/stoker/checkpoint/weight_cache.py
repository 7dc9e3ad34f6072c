"""Weights as a backend has packed them, in files that later starts map and processes share.

A file is the packed bytes, then a JSON trailer, then the trailer's length in eight bytes. Its name
is a hash of all that the bytes depend on. It gets that name only once it is whole on disk, and is
never written again, so any file can be deleted at any time, even while it is in use.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import mmap
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stoker.machine import describe_bytes

log = logging.getLogger("stoker")

VERSION = 1
SUFFIX, UNFINISHED = ".packed", ".unfinished"
SMALLEST_BYTES = 32 << 20  # less is packed in no time
SPARE_DISK_BYTES = 2 << 30
POPULATE_READ = 22  # Linux's MADV_POPULATE_READ, which `mmap` does not name


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float
    model: str  # empty, like the format, if the file is damaged or of another version
    format: str


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stoker")
    folder = Path(os.environ.get("STOKER_CACHE_DIR") or usual, "weights")
    try:
        return folder.expanduser()
    except RuntimeError:  # as in a container that runs under a made-up user id
        raise OSError(0, "this user has no home folder", str(folder)) from None


def entries() -> list[Entry]:
    """The most recently used first."""
    found = []
    for path in cache_folder().glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            found.append(_entry(path, file))
    return sorted(found, key=lambda entry: -entry.last_used)


def leftovers() -> list[Entry]:
    """What starts that were killed had written so far. A living writer holds a lock."""
    found = []
    for path in cache_folder().glob(f"*{UNFINISHED}"):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found.append(_entry(path, file)._replace(format="unfinished"))
    return found


def shrink_to(limit: int) -> list[Entry]:
    """Deletes the leftovers and the least recently used files, and returns both."""
    deleted, kept = leftovers(), entries()
    while kept and (limit == 0 or sum(entry.size for entry in kept) > limit):
        deleted.append(kept.pop())
    for entry in deleted:
        entry.path.unlink(missing_ok=True)
    return deleted


def identify(paths: Iterable[Path]) -> list[object]:
    """Changes whenever one of the files is written or replaced."""
    stats = ((path.resolve(), path.stat()) for path in sorted(paths))
    return [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


@dataclass(frozen=True)
class WeightCache:
    """The cache, as one checkpoint uses it."""

    model: str
    format: str
    identity: object  # its `repr` covers the files, and all that says how to read them
    limit: int  # for all the files together

    def obtain(
        self, layout: object, size: int, pack: Callable[[mmap.mmap], None]
    ) -> mmap.mmap | None:
        """A private, read-only mapping of what `pack` writes into `size` zeros, or None."""
        if size < SMALLEST_BYTES:
            return None
        key = hashlib.sha256(repr((VERSION, self.identity, layout, size)).encode()).hexdigest()
        name = f"{key[:32]}{SUFFIX}"
        with suppress(OSError), (path := cache_folder() / name).open("rb") as file:
            if _trailer(file).get("key") == key and file.tell() == size:
                with suppress(OSError):  # the cache may be someone else's, or read-only
                    os.utime(path)
                return _map_for_reading(file, size)
        try:
            return self._create(cache_folder() / name, key, size, pack)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            log.warning(
                f"The packed weights cannot be kept ({where}{error.strerror}), so every start "
                "packs them again. Set STOKER_CACHE_DIR, or change --weight-cache-bytes."
            )
            return None

    def _create(
        self, path: Path, key: str, size: int, pack: Callable[[mmap.mmap], None]
    ) -> mmap.mmap:
        about = {"version": VERSION, "key": key, "model": self.model, "format": self.format}
        trailer = json.dumps(about).encode()
        trailer += len(trailer).to_bytes(8, "little")
        self._make_room(size + len(trailer))
        unfinished = path.with_name(f"{os.urandom(8).hex()}{UNFINISHED}")
        with ExitStack() as on_failure:
            file = on_failure.enter_context(unfinished.open("x+b", buffering=0))
            on_failure.callback(unfinished.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            if sys.platform == "linux":  # a full disk must be an error now, not a signal later
                os.posix_fallocate(file.fileno(), 0, size)
            os.pwrite(file.fileno(), trailer, size)
            pack(_with_huge_pages(mmap.mmap(file.fileno(), size)))
            mapping = _map_for_reading(file, size)
            # The start does not wait for the disk; the end of the process does.
            arguments = (file, unfinished, path, on_failure.pop_all())
        threading.Thread(None, _publish, "stoker-cache", arguments, daemon=False).start()
        return mapping

    def _make_room(self, size: int) -> None:
        if size > self.limit:
            raise OSError(0, f"{describe_bytes(size)} is more than its limit")
        (path := cache_folder()).mkdir(parents=True, exist_ok=True)
        shrink_to(self.limit - size)
        if shutil.disk_usage(path).free < size + SPARE_DISK_BYTES:
            raise OSError(0, f"{describe_bytes(size)} would leave the disk nearly full", path)


def _publish(file: BinaryIO, unfinished: Path, path: Path, cleanup: ExitStack) -> None:
    try:
        with cleanup:
            os.fsync(file.fileno())
            unfinished.replace(path)
    except OSError as error:
        log.warning(f"The packed weights could not be saved in {path.parent} ({error.strerror}).")


def _entry(path: Path, file: BinaryIO) -> Entry:
    stat, about = os.fstat(file.fileno()), _trailer(file)
    names = str(about.get("model", "")), str(about.get("format", ""))
    return Entry(path, stat.st_size, stat.st_mtime, *names)


def _trailer(file: BinaryIO) -> dict[str, object]:
    """Empty if there is none of this version. Leaves the position at the end of the weights."""
    with suppress(OSError, ValueError, OverflowError):
        end = file.seek(-8, os.SEEK_END)
        start = end - min(int.from_bytes(file.read(8), "little"), 1 << 16)
        file.seek(start)
        about = json.loads(file.read(end - start))
        file.seek(start)
        if isinstance(about, dict) and about.get("version") == VERSION:
            return about
    return {}


def _with_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _map_for_reading(file: BinaryIO, size: int) -> mmap.mmap:
    mapping = _with_huge_pages(mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    with suppress(OSError):
        mapping.madvise(POPULATE_READ if sys.platform == "linux" else mmap.MADV_WILLNEED)
    return mapping

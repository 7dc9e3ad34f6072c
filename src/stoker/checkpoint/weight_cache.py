"""Weights as a backend has packed them, in files that later starts map and processes share.

A file is the packed bytes, then a JSON trailer, then the trailer's length in eight bytes. Its name
is a hash of all that the bytes depend on. It gets that name only once it is whole on disk, and is
never written again, so any file can be deleted at any time, even while it is in use. The
trailer's checksum is tested when a file is mapped, and again whenever anything has touched it.
That covers only samples where the weights exceed the memory.

Only its owner may read a file, since it gives away the weights of a checkpoint that may be private.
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
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from stoker.checkpoint.checksums import Checksum, Gaps
from stoker.checkpoint.mapped import Stamp, map_for_reading
from stoker.checkpoint.reading import open_regular
from stoker.errors import EngineError, StartError
from stoker.machine import describe_bytes, is_in_memory
from stoker.records import Record

log = logging.getLogger("stoker")

VERSION = 5
SUFFIX, UNFINISHED = ".packed", ".unfinished"
PRIVATE = 0o600
SMALLEST_BYTES = 32 << 20  # less is packed in no time
SPARE_DISK_BYTES = 2 << 30
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it only from Python 3.13

Pack = Callable[[mmap.mmap], Gaps]  # fills a mapping, but for the gaps that it returns


class Entry(NamedTuple):
    """One file of the cache, as `stoker cache` lists it."""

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
    """The cache's finished files, the most recently used first."""
    found = []
    for path in cache_folder().glob(f"*{SUFFIX}"):
        with suppress(OSError), open_regular(path) as file:
            found.append(_entry(path, file))
    return sorted(found, key=lambda entry: -entry.last_used)


def leftovers() -> list[Entry]:
    """The unfinished files of starts that were killed. A living writer holds a lock."""
    found = []
    for path in cache_folder().glob(f"*{UNFINISHED}"):
        with suppress(OSError), open_regular(path) as file:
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


def room_on_disk() -> tuple[Path, int]:
    """The cache's folder, and the largest file that it has or could take. A tmpfs is no disk."""
    try:
        folder = cache_folder().absolute()
        nearest = next(filter(Path.exists, [folder, *folder.parents]))
        if is_in_memory(nearest):
            return folder, 0
        room = _room_in(nearest)
    except OSError as error:
        return Path(error.filename), 0
    return folder, max([0, room, *(entry.size for entry in entries())])


def identify(paths: Iterable[Path]) -> list[object]:
    """A key for some files, which changes whenever one of them is written or replaced."""
    return [(str(path.resolve()), *Stamp.of(path)) for path in sorted(paths)]


class CacheFile:
    """A private, read-only mapping of packed weights, whose pages follow any write to the file."""

    def __init__(self, file: BinaryIO, path: Path, size: int, checksum: Checksum) -> None:
        """Maps the file. Any change from now on has it tested against `checksum`."""
        self._file, self._path = os.fdopen(os.dup(file.fileno()), "rb"), path
        weakref.finalize(self, self._file.close)
        self._stamp = Stamp.of(file.fileno())
        self.mapping = self._map(size)
        self._checksum, self._is_sound = checksum, True

    def check(self) -> None:
        """Raises `EngineError`, now and from then on, if the weights are not what they were."""
        if self._is_sound and (stamp := Stamp.of(self._file.fileno())) != self._stamp:
            # Another start, or deleting the file, changes the stamp too. The file is mapped again
            # since adapters may have been written over `mapping`.
            self._stamp, size = stamp, len(self.mapping)
            self._is_sound = stamp.size >= size and self._checksum.matches(self._map(size))
        if not self._is_sound:
            raise EngineError(
                f"The packed weights in {self._path} were cut or written over while in use: "
                "start again, which packs them anew."
            )

    def _map(self, size: int) -> mmap.mmap:
        """Maps the weights. The checksum brings the pages in; `madvise` would hold the GIL."""
        flags = mmap.MAP_PRIVATE | NO_RESERVE  # or writing adapters would reserve all its size
        return _with_huge_pages(map_for_reading(self._file, size, self._path, flags))


class WeightCache(Record):
    """The cache, as one checkpoint uses it."""

    model: str
    format: str
    identity: object  # its `repr` covers the files, and all that says how to read them
    limit: int  # for all the files together
    exceeds_memory: bool = False  # so the weights need a file, even if it cannot be kept

    def obtain(self, layout: object, size: int, pack: Pack) -> CacheFile | None:
        """What `pack` writes into `size` zeros, or None if that cannot be kept."""
        if self.exceeds_memory and not (self.identity and size < self.limit):
            return self._temporary(size, pack)
        if size < SMALLEST_BYTES and not self.exceeds_memory:
            return None
        key = hashlib.sha256(repr((VERSION, self.identity, layout, size)).encode()).hexdigest()
        try:
            path = cache_folder() / f"{key[:32]}{SUFFIX}"
            found = _reuse(path, key, size, sampled=self.exceeds_memory)
            return found or self._create(path, key, size, pack)
        except OSError as error:
            if self.exceeds_memory:
                return self._temporary(size, pack)
            where = f"{error.filename}: " if error.filename else ""
            log.warning(
                f"The packed weights cannot be kept ({where}{error.strerror}), so every start "
                "packs them again. Set STOKER_CACHE_DIR, or change --weight-cache-bytes."
            )
            return None

    def _temporary(self, size: int, pack: Pack) -> CacheFile:
        """A file with no name, which goes when the process does."""
        try:
            folder = _folder_with_room(size)
            if self.identity:
                log.warning(
                    f"The packed weights cannot be kept, so every start writes their "
                    f"{describe_bytes(size)} again: raise --weight-cache-bytes above that."
                )
            with tempfile.TemporaryFile(dir=folder) as file:
                pack(written := _map_for_writing(file, size))
                return CacheFile(file, folder, size, Checksum.of_samples(written))
        except OSError as error:
            raise StartError(
                f"The experts do not fit in memory, and cannot be written to disk ({error}): "
                "set STOKER_CACHE_DIR to a folder with room for them."
            ) from error

    def _create(self, path: Path, key: str, size: int, pack: Pack) -> CacheFile:
        def trailer(contents: Mapping[str, object]) -> bytes:
            about = {"version": VERSION, "key": key, "model": self.model, "format": self.format}
            text = json.dumps({**about, **contents}).encode()
            return text + len(text).to_bytes(8, "little")

        self._make_room(size + len(trailer({})))
        unfinished = path.with_name(f"{os.urandom(8).hex()}{UNFINISHED}")
        unlocked = unfinished.with_suffix(".new")  # or another start could take it for a leftover
        with ExitStack() as on_failure:
            file = on_failure.enter_context(open(unlocked, "x+b", 0, opener=_open_privately))
            on_failure.callback(unlocked.unlink, missing_ok=True)
            on_failure.callback(unfinished.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            unlocked.rename(unfinished)
            written = _map_for_writing(file, size)
            os.pwrite(file.fileno(), trailer({}), size)  # says whose it is, if this start is killed
            gaps = pack(written)
            checksums = [Checksum.of_samples(written)]
            if not self.exceeds_memory:
                checksums.append(Checksum.of_whole(written, gaps))
            os.pwrite(file.fileno(), trailer({"checksums": checksums}), size)
            packed = CacheFile(file, path, size, checksums[-1])  # after the last write
            # The start does not wait for the disk; the end of the process does.
            arguments = (file, unfinished, path, on_failure.pop_all())
        threading.Thread(None, _publish, "stoker-cache", arguments, daemon=False).start()
        return packed

    def _make_room(self, size: int) -> None:
        if size > self.limit:
            raise OSError(0, f"{describe_bytes(size)} is more than its limit")
        for entry in entries():
            if not (entry.model or entry.path.is_symlink()):  # an earlier version's is open to all
                with suppress(OSError):
                    entry.path.chmod(PRIVATE)
        shrink_to(self.limit - size)
        _folder_with_room(size)


def _room_in(folder: Path) -> int:
    return shutil.disk_usage(folder).free - SPARE_DISK_BYTES


def _folder_with_room(size: int) -> Path:
    (path := cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
    if size > _room_in(path):
        raise OSError(0, f"{describe_bytes(size)} would leave the disk nearly full", path)
    return path


def _map_for_writing(file: BinaryIO, size: int) -> mmap.mmap:
    if sys.platform == "linux":  # a full disk must be an error now, not a signal later
        os.posix_fallocate(file.fileno(), 0, size)
    file.truncate(size)
    return _with_huge_pages(mmap.mmap(file.fileno(), size))


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, PRIVATE)


def _reuse(path: Path, key: str, size: int, *, sampled: bool) -> CacheFile | None:
    if not os.path.lexists(path):
        return None
    with suppress(OSError, ValueError, TypeError, KeyError), open_regular(path) as file:
        about = _trailer(file)
        if about.get("key") == key and file.tell() == size:
            with suppress(OSError):  # the cache may be someone else's, or read-only
                os.utime(path)
            checksums = (Checksum(*each) for each in about["checksums"])
            if not (checksum := next((x for x in checksums if x.is_sampled == sampled), None)):
                return None  # written when memory was short, so it cannot be tested in full
            found = CacheFile(file, path, size, checksum)
            if checksum.matches(found.mapping):
                return found
    log.warning(f"{path} is damaged or unreadable, so the weights are packed again.")
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
    return None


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


def _trailer(file: BinaryIO) -> dict[str, Any]:
    """A file's trailer, or {} if none is of this version. Seeks to the end of the weights."""
    with suppress(OSError, ValueError, OverflowError, RecursionError):
        end = file.seek(-8, os.SEEK_END)
        start = end - min(int.from_bytes(file.read(8), "little"), 1 << 20)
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

"""The output file, which is also the only record of what has been done.

A result is appended as soon as it exists, so a kill can tear the last line and no other. Lines are
only ever moved or dropped in a copy, which then takes the file's place in one step.

A result's `id` says what it answers. Its `request_id` is that hash again, followed by `.name-hash`
for each part of its origin.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
import reprlib
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from stoker.cli.batch.origins import Origin
from stoker.cli.batch.requests import ID_PREFIX, Line
from stoker.errors import StartError, StokerError

_OPENING = f'{{"id":"{ID_PREFIX}'.encode()
_LINES_SHOWN = 5


class _Result(NamedTuple):
    """What resuming needs to know of one line of the output."""

    line_id: str
    custom_id: object
    has_failed: bool
    origin: str  # as it is written; empty if none is


class Results:
    """The output file of a batch, with the results that earlier runs have left in it.

    Creating it changes no byte, and raises `StartError` if the file is not this batch's.
    """

    def __init__(
        self, path: str, custom_ids: Mapping[str, object], mode: int, cleanup: ExitStack
    ) -> None:
        """`custom_ids` has those of the input by their lines' ids, in their order.

        `mode` is for a new file.
        """
        self._path, self._mode = path, mode
        self._cleanup = cleanup
        self._offsets: dict[str, int | None] = dict.fromkeys(custom_ids)  # of the lines to keep
        self._origins: dict[str, tuple[int, str]] = {}  # of those lines, after their numbers
        self._num_lines = 0  # whether to keep or not
        self._size = 0  # without a torn line
        self._lacks_newline = False
        self._write_error: OSError | None = None
        with self._writing():
            self._is_file = not Path(path).exists() or Path(path).is_file()  # else a pipe or device
            self._file = self._open(path)
            if self._is_file:
                self._lock(self._file)
                self._read(custom_ids)

    def __contains__(self, line_id: str) -> bool:
        return self._offsets.get(line_id) is not None

    def check_origins(self, changes: Callable[[str, Origin], list[str]]) -> None:
        """Refuses to resume from results that another model or other flags made.

        `changes` names what this run would do otherwise, given a line's id and old origin.
        """
        causes: set[str] = set()
        stale, num_unknown = [], 0
        for line_id, (number, text) in self._origins.items():
            if not text:
                num_unknown += 1
            elif changed := changes(line_id, _read_origin(text)):
                causes.update(changed)
                stale.append(number)
        if stale:
            lines = ", ".join(map(str, stale[:_LINES_SHOWN]))
            more = f" and {len(stale) - _LINES_SHOWN} more" if stale[_LINES_SHOWN:] else ""
            raise StartError(
                f"{self._path} holds answers from another {' and '.join(sorted(causes))} "
                f"(line{'s' * (len(stale) > 1)} {lines}{more}). Undo that change, delete those "
                "lines, or name another file with --output-file."
            )
        if num_unknown:
            logging.getLogger("stoker").warning(
                f"{self._path} does not say which weights and flags made {num_unknown} of its "
                "results, which are kept. If those have changed, name another --output-file."
            )

    def resume(self) -> None:
        """Drop a torn line, and the failures, which will be tried again."""
        if self._is_file:
            with self._writing():
                self._file.truncate(self._size)
                if self._lacks_newline:
                    self._append(b"\n")
            if self._num_lines > sum(offset is not None for offset in self._offsets.values()):
                self._rewrite()

    def add(
        self, line: Line, status: int, body: Any, error: Mapping[str, Any] | None, origin: Origin
    ) -> None:
        parts = (f"{name}-{value}" for name, value in origin.items())
        request_id = ".".join([f"req_{line.id.removeprefix(ID_PREFIX)}", *parts])
        response = {"status_code": status, "request_id": request_id, "body": body}
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        for separator in "\x85\u2028\u2029":  # at which some readers split lines
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        self._offsets[line.id] = self._size
        with self._writing():
            self._append(text.encode(errors="backslashreplace") + b"\n")

    def finish(self) -> None:
        """Put the results in the order of the input."""
        offsets = [offset for offset in self._offsets.values() if offset is not None]
        if self._is_file and offsets != sorted(offsets):
            self._rewrite()

    def _append(self, data: bytes) -> None:
        if self._write_error:  # whatever followed a torn line would be lost with it
            raise self._write_error
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            self._write_error = error
            raise
        self._size += len(data)

    def _open(self, path: str | Path) -> IO[bytes]:
        opener = partial(os.open, mode=self._mode)
        file = open(path, "a+b" if self._is_file else "ab", opener=opener)  # noqa: SIM115
        self._cleanup.callback(_close, file)
        return file

    def _lock(self, file: IO[bytes]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"Another run is writing {self._path}; wait for it.") from None
        except OSError:  # some network file systems have no locks
            pass

    def _read(self, custom_ids: Mapping[str, object]) -> None:
        names, is_familiar = set(custom_ids.values()), False
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            result, is_whole = _parse(data), data.endswith(b"\n")
            if result is None and data.strip():
                is_torn = is_familiar or _OPENING.startswith(data[: len(_OPENING)].rstrip(b"\0"))
                if is_torn and not is_whole:
                    break
                self._refuse(f"line {number} is not a result of stoker run-batch")
            if result is not None:
                line_id, custom_id, has_failed, origin = result
                if not has_failed:
                    if line_id not in custom_ids:
                        name = reprlib.repr(custom_id)
                        self._refuse(f"line {number} ({name}) answers another request or model")
                    self._offsets[line_id] = self._size
                    self._origins[line_id] = number, sys.intern(origin)
                # A failure's request may have been mended since.
                is_familiar |= line_id in custom_ids or custom_id in names or custom_id is None
                self._num_lines += 1
            self._size += len(data)
            self._lacks_newline = not is_whole
        if self._num_lines and not is_familiar:
            self._refuse("it holds the failures of other requests")

    def _refuse(self, reason: str) -> NoReturn:
        raise StartError(
            f"{self._path} is not the output of this batch: {reason}. "
            "Name another file with --output-file, or move this one away."
        )

    def _rewrite(self) -> None:
        target = Path(self._path).resolve()
        # Ctrl-C deletes a file with such a name.
        draft = target.with_name(f".{target.name[:50]}.{os.urandom(8).hex()}.unfinished")
        copy, offsets = None, self._offsets.copy()
        try:
            draft.touch(0o600, exist_ok=False)
            copy = self._open(draft)
            self._lock(copy)
            for line_id, offset in self._offsets.items():
                if offset is not None:
                    self._file.seek(offset)
                    offsets[line_id] = copy.tell()
                    copy.write(self._file.readline().removeprefix(b"\xef\xbb\xbf"))
            copy.flush()
            os.fsync(copy)
            shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            if copy:
                _close(copy)  # only then does the disk get its space back
            logging.getLogger("stoker").warning(
                "Cannot replace %s with a tidy copy (%s), so its lines stay in the order in which "
                "they were written. The last one for a request counts.",
                self._path,
                error.strerror,
            )
        else:
            self._file, self._offsets, self._size = copy, offsets, copy.tell()
        finally:
            with suppress(OSError):
                draft.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StokerError(
                f"Cannot write the output file {self._path} ({error.strerror}); mend that, and the "
                "same command does what is missing."
            ) from None


def _parse(data: bytes) -> _Result | None:
    with suppress(ValueError, RecursionError):
        match fields := json.loads(data):
            case {"id": str(line_id), "custom_id": str() | int() | None as name, "error": error}:
                if line_id.startswith(ID_PREFIX):
                    return _Result(line_id, name, error is not None, _origin_text(fields))
    return None


def _origin_text(fields: object) -> str:
    match fields:
        case {"response": {"request_id": str(request_id)}}:
            return request_id.partition(".")[2]
    return ""


def _read_origin(text: str) -> Origin:
    parts = (part.partition("-") for part in text.split("."))
    return {name: value for name, _, value in parts}


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # a write that has failed, and has been reported, would fail again
        file.close()

"""Reading a model's small text files, however an editor has saved them."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from stoker.errors import StartError

LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise StartError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in that folder."
        )


def unreadable(path: Path, error: OSError) -> StartError:
    if not isinstance(error, FileNotFoundError):
        return StartError(f"Cannot read {path}: {error.strerror}.")
    if path.is_symlink():
        return StartError(
            f"{path} is a link to a file that is not there: copy or mount the hub cache's blobs "
            "folder too, or download it again."
        )
    return StartError(f"Cannot read {path}, which does not exist: check the path.")


def read_text(path: Path) -> str:
    """A byte order mark, UTF-16 or CRLF line ends make no difference."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        refuse_lfs_pointer(path, start)
        utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeError:
        raise StartError(f"{path} is not UTF-8 text.") from None


def read_any_json(path: Path) -> object:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None


def read_json(path: Path, *, missing_ok: bool = False) -> dict[str, Any]:
    if missing_ok and not path.exists():
        return {}
    content = read_any_json(path)
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content


def check_json_ends(path: Path) -> None:
    """Finds a pointer or a cut in a file that is too large to parse twice."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(len(LFS_POINTER)))
            file.seek(max(0, path.stat().st_size - 4096))
            end = file.read().rstrip(b"\0 \t\r\n")
    except OSError as error:
        raise unreadable(path, error) from None
    if not end.endswith(b"}"):
        raise StartError(f"{path} is damaged, or cut short: download it again.")

"""Reading a model's small text files, however an editor has saved them."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from stoker.errors import StartError


def read_text(path: Path) -> str:
    """A byte order mark, UTF-16 or CRLF line ends make no difference."""
    try:
        with path.open("rb") as file:
            utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise StartError(f"{path} is not UTF-8 text.") from None


def read_json(path: Path, *, missing_ok: bool = False) -> dict[str, Any]:
    if missing_ok and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content

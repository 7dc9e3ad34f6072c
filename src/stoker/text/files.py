"""Reading a model's small text files. A byte order mark or CRLF line ends make no difference."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from stoker.errors import StartError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"{path} is not UTF-8 text.") from None


def read_json(path: Path, *, missing_ok: bool = False) -> dict[str, Any]:
    if missing_ok and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content

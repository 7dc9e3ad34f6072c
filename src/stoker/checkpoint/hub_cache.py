"""What the Hugging Face Hub's cache folder holds of one model. Nothing here asks the hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

COMMIT = re.compile("[0-9a-f]{40}")
LISTING_VERSION = 1


class HubCache:
    def __init__(self, model: str, folder: Path) -> None:
        self.folder = folder
        self._root = self.folder / f"models--{model.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        with suppress(OSError, ValueError):
            revision = (self._root / "refs" / revision).read_text().strip()
        return revision if COMMIT.fullmatch(revision) else None

    def point(self, revision: str, commit: str) -> None:
        if self.commit_of(revision) != commit:
            _write(self._root / "refs" / revision, commit)

    def is_marked_absent(self, commit: str, name: str) -> bool:
        """The hub's client leaves a marker for each file that it has asked for in vain."""
        return (self._root / ".no_exist" / commit / name).is_file()

    def listing(self, commit: str) -> frozenset[str] | None:
        """All of a commit's files, if a start has recorded them, or `hf download` has."""
        for folder in ("stoker", "trees"):
            with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                record = json.loads((self._root / folder / f"{commit}.json").read_bytes())
                if record["format_version"] == LISTING_VERSION:
                    return frozenset(map(str, record["files"]))
        return None

    def keep_listing(self, commit: str, names: Iterable[str]) -> None:
        record = {"format_version": LISTING_VERSION, "files": sorted(names)}
        _write(self._root / "stoker" / f"{commit}.json", json.dumps(record))


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    with suppress(OSError):  # a read-only cache only means asking again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

"""sentence-transformers' `modules.json`, which tells an embedder from a model that generates."""

from __future__ import annotations

import re
from typing import NamedTuple

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.reading import check_name, read_any_json
from stoker.errors import StartError

MODULES = "modules.json"


class Module(NamedTuple):
    """One entry of `modules.json`."""

    kind: str  # its class, in full unless that is one of sentence-transformers' own
    folder: str


def list_modules(checkpoint: Checkpoint) -> list[Module]:
    """The entries of `modules.json` in order, or none if the model has no such file."""
    if (path := checkpoint.find([MODULES]).get(MODULES)) is None:
        return []
    entries = read_any_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise StartError(f"{path} must hold a JSON list of objects.")
    modules = []
    for entry in (Config(entry, MODULES) for entry in entries):
        check_name(entry.text("path", ""), path)
        kind = re.sub(r"^sentence_transformers\.(.*\.)?", "", entry.text("type"))
        modules.append(Module(kind, entry.text("path", "")))
    return [module for module in modules if module.kind != "Dropout"]

"""The files of a model, by folder or by hub name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.checkpoint.config import Config
from stoker.checkpoint.hub import HubRepository
from stoker.checkpoint.reading import read_json
from stoker.checkpoint.safetensors import Safetensors
from stoker.errors import StartError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_EXTRAS = (
    CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class ModelFiles:
    """Each method fetches only what it needs, so a model can be refused before its weights come."""

    def __init__(self, name: str, revision: str | None = None, cache: str | None = None) -> None:
        self.name = name
        self._folder = Path(name).expanduser()
        self._hub = None
        try:
            if self._folder.is_dir():
                return
            is_file = self._folder.exists()
        except OSError as error:
            raise StartError(f"Cannot open {name}: {error.strerror}.") from error
        if is_file:
            raise StartError(f"{name} is a file: give the folder that holds {CONFIG}.")
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
            raise StartError(f"The folder {name!r} does not exist.")
        self._hub = HubRepository(name, revision, cache)

    def configs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """`config.json`, and `generation_config.json` or nothing."""
        folder = self._fetch([CONFIG], [GENERATION_CONFIG])
        if not (folder / CONFIG).is_file():
            raise StartError(f"{self.name} has no {CONFIG}, so it is not a Hugging Face model.")
        return read_json(folder / CONFIG), read_json(folder / GENERATION_CONFIG, missing_ok=True)

    def tokenizer_folder(self) -> Path:
        return self._fetch([TOKENIZER], TOKENIZER_EXTRAS)

    def weights(self) -> Safetensors:
        folder = self._fetch([CONFIG])
        if not any((folder / name).is_file() for name in (WEIGHTS, INDEX)):
            self._fetch([WEIGHTS, INDEX])
        if (folder / WEIGHTS).is_file():
            return Safetensors([folder / WEIGHTS])
        if (folder / INDEX).is_file():
            shards = _shard_names(folder / INDEX)
            self._fetch(shards)
            return Safetensors(folder / shard for shard in shards)
        if paths := sorted(folder.glob("*.safetensors")):
            return Safetensors(paths)
        raise StartError(
            f"{self.name} has no {WEIGHTS} and no {INDEX}: only safetensors weights are read, "
            "never pickles such as pytorch_model.bin."
        )

    def _fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        if self._hub is None:
            return self._folder
        self._hub.fetch([*required, *optional], required)
        return self._hub.path


def _shard_names(index: Path) -> list[str]:
    weight_map = Config(read_json(index), str(index)).section("weight_map")
    names = sorted({weight_map.text(tensor) for tensor in weight_map.values})
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise StartError(f"{index} names {name!r}, which is outside the model's folder.")
    return names

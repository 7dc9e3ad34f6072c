"""A checkpoint in the Hugging Face layout: a folder, or a name on the hub."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.checkpoint.base import StoredWeights
from stoker.checkpoint.config import Config
from stoker.checkpoint.hub import HubRepository, RemoteFile, UnavailableError, Versioned
from stoker.checkpoint.reading import (
    MAX_INDEX_BYTES,
    check_json_ends,
    check_name,
    inside,
    read_json,
)
from stoker.checkpoint.safetensors import MAX_HEADER_BYTES, read_header
from stoker.checkpoint.tensor_files import Header, TensorFiles, merge_headers
from stoker.checkpoint.tokenizer_folder import (
    ADDED_TOKENS,
    TOKENIZER,
    VOCABULARIES,
    WORDPIECE,
    TokenizerFolder,
    lack_of_tokenizer,
)
from stoker.errors import StartError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_EXTRAS = (
    CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    "chat_template.json",
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ANY_WEIGHTS = "[!.]*.safetensors"  # macOS adds `._` twins
PARALLEL_REQUESTS = 16
MAX_SHARDS = 4096


class HfCheckpoint(Versioned):
    """A `Checkpoint` of `config.json`, `tokenizer.json` and safetensors files."""

    def __init__(self, name: str, hub: HubRepository | None = None) -> None:
        """Without a `hub`, the name is a path."""
        self.name = name
        self._path, self._hub = Path(name), hub
        self.gguf_parts: dict[str, Path] = {}

    @property
    def is_config_alone(self) -> bool:
        if self._hub is not None:
            return False
        signs = ("*.safetensors*", "*.bin", "*.gguf", "*.pt*", *VOCABULARIES)
        return not any(any(self._path.glob(pattern)) for pattern in signs)

    def configs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._path.suffix == ".json" and self._path.is_file():
            return read_json(self._path), {}
        folder = self._fetch([CONFIG], [GENERATION_CONFIG])
        if not os.path.lexists(folder / CONFIG):
            if os.path.lexists(folder / "adapter_config.json"):
                raise StartError(
                    f"{self.name} is an adapter: give its base model, with --lora-modules "
                    f"NAME={self.name}."
                )
            raise StartError(
                f"{self.name} has no {CONFIG}: give the folder that holds that file, or a GGUF "
                "model."
            )
        config = read_json(folder / CONFIG)
        if described := self._modelopt_settings():
            own = Config(config).section("quantization_config")
            if own.text("quant_method", "modelopt").startswith("modelopt"):
                named = {"quant_method": "modelopt", "quantization": described}
                config["quantization_config"] = {**own.values, **named}
        return config, read_json(folder / GENERATION_CONFIG, missing_ok=True)

    def _modelopt_settings(self) -> Mapping[str, Any]:
        """ModelOpt may name its format only in a file of its own.

        A cache with no listing costs no question to the hub for it: the tensors' types show a lack.
        """
        if not (self._hub and self._hub.needs_asking(MODELOPT_CONFIG)):
            self._fetch([CONFIG], [MODELOPT_CONFIG])
        stored = read_json(self._folder / MODELOPT_CONFIG, missing_ok=True)
        whole = Config(stored, MODELOPT_CONFIG)
        settings = whole.section("quantization") if whole.has("quantization") else whole
        return settings.values if settings.has("quant_algo") else {}

    def find(self, names: Sequence[str], named_in: str | None = None) -> dict[str, Path]:
        if self._path.is_file():
            return {}
        folder = self._fetch([CONFIG], names)
        return {
            name: inside(folder, name, folder / named_in) if named_in else folder / name
            for name in names
            if os.path.lexists(folder / name)
        }

    def was_cached_without(self, name: str) -> bool:
        if self._hub is None or not self._hub.needs_asking(name):
            return False
        return any(self._folder.glob("*.safetensors"))

    def optional_configs(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        return {name: read_json(path) for name, path in self.find(names).items()}

    def check_tokenizer(self) -> None:
        if self._path.is_file():
            raise StartError(
                f"{self.name} is a file: give --tokenizer a folder with {TOKENIZER} or a GGUF file."
            )
        path = self._folder / self._vocabulary()
        if path.suffix == ".json" and self._is_here(path):
            check_json_ends(path)

    def _vocabulary(self) -> str:
        if (name := next(filter(self._has, VOCABULARIES), None)) is None:
            raise lack_of_tokenizer(self.name)
        return name

    def tokenizer(self) -> TokenizerFolder:
        extras = (*TOKENIZER_EXTRAS, *[ADDED_TOKENS] * (self._vocabulary() == WORDPIECE))
        folder = self._fetch([self._vocabulary()], extras)
        found = TokenizerFolder(folder)
        if self._hub is not None:  # transformers saves named templates beside the default one
            self._hub.fetch_matching(NAMED_TEMPLATES, may_ask=(folder / TEMPLATE).exists())
            if name := found.prompt_file():
                self._fetch([CONFIG], [name])
        return found

    def tokenizer_if_here(self) -> TokenizerFolder | None:
        is_here = any((self._folder / name).is_file() for name in VOCABULARIES)
        return TokenizerFolder(self._folder) if is_here else None

    @cached_property
    def weights(self) -> StoredWeights:
        names = self._weight_names()
        paths = [self._folder / name for name in names]
        remote = self._remote([name for name in names if not self._is_here(self._folder / name)])
        if remote:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(PARALLEL_REQUESTS, "stoker-headers") as pool:
                headers = self._bounded(pool.map(read_header, paths, map(remote.get, names)))
        else:
            headers = self._bounded(map(read_header, paths))
        tensors, problems = merge_headers(headers)
        download_bytes = sum(file.size for file in remote.values())
        problems += self._hub.lack_of_space(download_bytes) if self._hub else []

        def open_files() -> TensorFiles:
            if not remote:
                return TensorFiles(headers)
            self._fetch(names)
            arrived = TensorFiles(self._bounded(map(read_header, paths)))
            if arrived.tensors != tensors:  # which are what the model was checked against
                raise StartError(
                    f"The weights of {self.name} differ from what the hub said of them: try again."
                )
            return arrived

        whole = all(header.tensors or not header.problem for header in headers)
        return StoredWeights(tensors if whole else None, problems, download_bytes, open_files)

    def _bounded(self, headers: Iterable[Header]) -> list[Header]:
        """Reads headers up to a total size, which many links to one large file cannot evade."""
        found, length = [], 0
        for header in headers:
            found.append(header)
            if (length := length + header.length) > MAX_HEADER_BYTES:
                raise StartError(
                    f"The safetensors headers of {self.name} have more than {MAX_HEADER_BYTES:,} "
                    "bytes in all: check that the files belong to one model."
                )
        return found

    def _weight_names(self) -> list[str]:
        """The weight files: those that the config names, the usual ones, or else all."""
        folder = self._fetch([CONFIG])
        name = self._named_in_config(folder) or self._usual_name(folder)
        if name and name.endswith(".json"):
            return _shard_names(self._fetch([name]) / name, folder)
        if names := [name] if name else self._matching(ANY_WEIGHTS):
            return names
        raise StartError(
            f"{self.name} has no {WEIGHTS} and no {INDEX}: only safetensors and GGUF files are "
            "read, never pickles such as pytorch_model.bin. Use a copy of the model that has them."
        )

    def _named_in_config(self, folder: Path) -> str | None:
        config, key = Config(read_json(folder / CONFIG, missing_ok=True)), "transformers_weights"
        if not config.has(key):
            return None
        check_name(name := config.text(key), folder / CONFIG)
        if not name.endswith((".safetensors", ".safetensors.index.json")) or not self._has(name):
            raise config.invalid(key, "a safetensors file that the model has, or an index of such")
        inside(folder, name, folder / CONFIG)
        return name

    def _usual_name(self, folder: Path) -> str | None:
        for name in (WEIGHTS, INDEX):  # one that is here spares a question to the hub
            if os.path.lexists(folder / name):
                return name
        try:
            return next(filter(self._has, (WEIGHTS, INDEX)), None)
        except UnavailableError:
            if any(folder.glob(ANY_WEIGHTS)):
                return None
            raise

    def _matching(self, pattern: str) -> list[str]:
        if self._hub is not None:
            return self._hub.matching(pattern)
        return sorted(path.name for path in self._path.glob(pattern))

    def _remote(self, names: Sequence[str]) -> dict[str, RemoteFile]:
        if absent := [name for name in names if not self._has(name)]:
            raise StartError(
                f"{self.name} lacks {absent[0]}, which its index names: try another --revision."
            )
        return {name: RemoteFile(self._hub, name) for name in names} if self._hub else {}

    @property
    def _folder(self) -> Path:
        return self._hub.path if self._hub else self._path

    def _is_here(self, path: Path) -> bool:
        return self._hub is None or path.is_file()

    def _has(self, name: str) -> bool:
        return self._hub.has(name) if self._hub else os.path.lexists(self._path / name)

    def _fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        if self._hub is not None:
            self._hub.fetch([*required, *optional], required)
        elif self._path.is_file():
            raise StartError(
                f"{self.name} is a file: give the folder that holds {CONFIG}, or a GGUF file."
            )
        return self._folder


def _shard_names(index: Path, folder: Path) -> list[str]:
    content = Config(read_json(index, max_bytes=MAX_INDEX_BYTES), str(index))
    weight_map = content.section("weight_map")
    names = {weight_map.text(tensor) for tensor in weight_map.values}
    if not 0 < len(names) <= MAX_SHARDS:
        raise content.invalid("weight_map", f"a map of tensors to between 1 and {MAX_SHARDS} files")
    for name in sorted(names):
        check_name(name, index)
        inside(folder, name, index)
    return sorted({str(PurePosixPath(name)) for name in names})

"""A checkpoint, a tokenizer or an adapter, known by its content.

On the hub, that is its commit, with the name of any GGUF file. In a folder it is a hash of the
files that a start may read, so a copy on another machine is the same, and the logs that a trainer
keeps there do not count.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.gguf.checkpoint import GgufCheckpoint
from stoker.checkpoint.hf import CONFIG, WEIGHTS
from stoker.checkpoint.hub import HubRepository
from stoker.checkpoint.layouts import open_checkpoint, open_tokenizer
from stoker.checkpoint.module_list import list_modules
from stoker.checkpoint.reading import unreadable
from stoker.checkpoint.stand_ins import PROMPT_FILES
from stoker.checkpoint.tokenizer_folder import TOKENIZER, VOCABULARIES
from stoker.checkpoint.weight_cache import identify
from stoker.config.engine import EngineArgs
from stoker.config.lora import LoraModule
from stoker.errors import StartError
from stoker.loader.load import QUIET_SECONDS
from stoker.loader.lora import peft
from stoker.machine import usable_cores

# Results keep the digests: one more pattern would disown those of folders that have such a file.
_TOKENIZER_FILES = (
    *(CONFIG, TOKENIZER, "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *dict.fromkeys(PROMPT_FILES.values()),
)
_MODEL_FILES = (
    *(*_TOKENIZER_FILES, "generation_config.json", "*processor_config.json", "*quant*_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)
_PIECE_BYTES = 8 << 20  # hashed one by one, so that all cores can work on one file


class Folder:
    """A source on disk, known by a hash of its files."""

    def __init__(self, path: Path, patterns: Iterable[str], others: Iterable[Path] = ()) -> None:
        found = {*others, *(file for pattern in patterns for file in path.glob(pattern))}
        self._path = path
        self._files = sorted(each for each in found if each.is_file() and each.name[0] != ".")
        self._stamps = identify(self._files)

    @cached_property
    def digest(self) -> str:
        try:
            sizes = {file: file.stat().st_size for file in self._files}
            pieces = [(file, at) for file in sizes for at in range(0, sizes[file], _PIECE_BYTES)]
            names = [os.path.relpath(file, self._path) for file, _ in pieces]
            whole = hashlib.sha256(ascii(names).encode())
            with ThreadPoolExecutor(usable_cores(), "stoker-digest") as pool:
                for each in _shown(pool.map(_hash_piece, pieces), len(pieces), self._path):
                    whole.update(each)
        except OSError as error:
            raise unreadable(Path(error.filename or self._path), error) from None
        return whole.hexdigest()

    def check_unchanged(self) -> None:
        """Takes the digest, and vouches that it is of the files as they were found."""
        with suppress(OSError):
            if self.digest and identify(self._files) == self._stamps:
                return
        raise StartError(f"{self._path} was written while it was loading: run the command again.")


class Commit:
    """A source on the hub, known by its commit and by the files that were chosen from it."""

    def __init__(self, commit: str, chosen: Iterable[str] = ()) -> None:
        self.digest = ":".join([commit, *chosen])

    def check_unchanged(self) -> None:
        """A commit never changes."""


def model_sources(args: EngineArgs) -> dict[str, Folder | Commit]:
    """The checkpoint, and as its `tower` any mmproj file that goes with it."""
    load_format = "gguf" if "gguf" in (args.load_format, args.quantization) else "auto"
    files = open_checkpoint(
        args.model, args.revision, args.download_dir, load_format, args.hf_token
    )
    sources = {"checkpoint": _checkpoint_source(args, files)}
    if isinstance(files, GgufCheckpoint) and not args.language_model_only:
        with suppress(StartError):  # the start says what is wrong with the file
            if (tower := files.mmproj(args.mmproj)) and (source := _commit_or_gguf(tower)):
                sources["tower"] = source
    return sources


def _checkpoint_source(args: EngineArgs, files: Checkpoint) -> Folder | Commit:
    if source := _commit_or_gguf(files):
        return source
    if (path := Path(args.model)).is_file():  # a config alone
        return Folder(path.parent, (), [path])
    others: list[Path] = []
    with suppress(StartError):  # the start says what is wrong with the files
        if args.load_format != "dummy":
            others += files.weights.open().paths
    with suppress(StartError):
        folders = [folder for _, folder in list_modules(files) if folder]
        others += (path / folder / name for folder in folders for name in (CONFIG, WEIGHTS))
    return Folder(path, _MODEL_FILES, others)


def tokenizer_source(args: EngineArgs) -> Folder | Commit:
    files = open_tokenizer(str(args.tokenizer), args.download_dir, args.hf_token)
    files.check_tokenizer()
    path = Path(files.name)
    others = () if (path / TOKENIZER).exists() else VOCABULARIES
    return _commit_or_gguf(files) or Folder(path, (*_TOKENIZER_FILES, *others))


def adapter_source(module: LoraModule, args: EngineArgs) -> Folder | Commit:
    try:
        peft.open_files(module.path, args.download_dir, args.hf_token)
    except StartError as error:
        raise StartError(f"The adapter {module.name!r:.200}: {error}") from None
    if (path := Path(module.path).expanduser()).is_dir():
        return Folder(path, (peft.CONFIG, peft.WEIGHTS))
    repository = HubRepository(module.path, None, args.download_dir, args.hf_token)
    repository.fetch([peft.CONFIG], [peft.CONFIG])
    return Commit(repository.path.name)


def _commit_or_gguf(files: Checkpoint) -> Folder | Commit | None:
    parts = files.gguf_parts
    if files.commit:
        return Commit(files.commit, parts)
    paths = list(parts.values())
    return Folder(paths[0].parent, (), paths) if paths else None


def _hash_piece(piece: tuple[Path, int]) -> bytes:
    path, offset = piece
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.sha256(file.read(_PIECE_BYTES)).digest()


def _shown(hashes: Iterable[bytes], count: int, folder: Path) -> Iterable[bytes]:
    pause = 0.1 if sys.stderr.isatty() else 10  # a log keeps every update
    form = "Hashing {desc}: {percentage:.0f}%"
    return tqdm(hashes, str(folder), count, delay=QUIET_SECONDS, mininterval=pause, bar_format=form)

"""Finds what a model's name means, and its layout. Nothing else builds a `Checkpoint`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.hf import CONFIG, HfCheckpoint
from stoker.checkpoint.hub import HubRepository
from stoker.checkpoint.hub_client import Token
from stoker.checkpoint.reading import GGML_MAGICS, GGUF_MAGIC, gguf_files, open_regular
from stoker.checkpoint.tokenizer_folder import TOKENIZER
from stoker.errors import StartError

HUB_NAME = re.compile(
    r"""((https?://)?(hf|huggingface)\.co/)?
    (?P<repository>(\w[\w.-]*/)?\w[\w.-]*)
    ( :(?P<tag>[\w./-]+)
    | /((blob|resolve)/(?P<revision>[\w.-]+)/)? (?P<file>[^?]+\.(?i:gguf)) (\?.*)?
    )?""",
    re.VERBOSE,
)


class Place(NamedTuple):
    """Where a name leads."""

    home: Path | HubRepository
    choice: str = ""  # of a GGUF file in there: its tag or its name


def open_checkpoint(
    name: str,
    revision: str | None = None,
    cache: str | None = None,
    load_format: str = "auto",
    token: Token = None,
) -> Checkpoint:
    """The checkpoint at a path or under a hub name, with nothing read yet. Raises `StartError`.

    Of both safetensors and GGUF files it takes the first, unless `load_format` is "gguf".
    """
    place = _locate(name, revision, cache, token)
    if load_format == "safetensors" and place.choice:
        raise StartError(f"{name} is a GGUF model: drop --load-format safetensors.")
    is_gguf = load_format == "gguf" or (
        load_format != "safetensors" and _is_gguf(place, unless=".safetensors")
    )
    return _opened(name, place, is_gguf=is_gguf)


def open_tokenizer(name: str, cache: str | None, token: Token = None) -> Checkpoint:
    """The same for `--tokenizer`, where a `tokenizer.json` comes before any GGUF file."""
    place = _locate(name, None, cache, token)
    return _opened(name, place, is_gguf=_is_gguf(place, unless=TOKENIZER))


def from_any_folder(name: str) -> str:
    """A name that means the same in another working folder."""
    is_local = os.path.lexists(name) or _tagged_folder(name)
    return str(Path(name).absolute()) if is_local else name


def _opened(name: str, place: Place, *, is_gguf: bool) -> Checkpoint:
    if not is_gguf:
        return HfCheckpoint(name, None if isinstance(place.home, Path) else place.home)
    from stoker.checkpoint.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(name, place.home, place.choice)


def _locate(name: str, revision: str | None, cache: str | None, token: Token) -> Place:
    path = Path(name)
    try:
        if path.exists() or (path.is_symlink() and _has_gguf_suffix(name)):
            return Place(path.parent, path.name) if _is_gguf_file(path) else Place(path)
    except OSError as error:
        raise StartError(f"Cannot open {name}: {error.strerror}.") from error
    if place := _tagged_folder(name):
        return place
    found = HUB_NAME.fullmatch(name)
    is_mistyped_file = _has_gguf_suffix(name) and os.path.lexists(path.parent)
    if not found or name.endswith(".json") or is_mistyped_file:
        raise StartError(
            f"{name!r} does not exist: give a model's folder, its GGUF file or its hub name."
        )
    if found["tag"] and "/" not in found["repository"]:
        raise StartError(
            f"{name!r} does not exist: a hub name is OWNER/MODEL:TAG. For a model of Ollama's, "
            f"give the file after FROM in `ollama show --modelfile {name}`."
        )
    if found["revision"] != "main":  # the address of any file's page has that one
        revision = revision or found["revision"]
    repository = HubRepository(found["repository"], revision, cache, token)
    return Place(repository, found["tag"] or found["file"] or "")


def _tagged_folder(name: str) -> Place | None:
    folder, _, tag = name.rpartition(":")
    return Place(Path(folder), tag) if tag and os.path.isdir(folder) else None  # noqa: PTH112


def _is_gguf(place: Place, unless: str) -> bool:
    """Whether it has GGUF files, and at its top no file with `unless` in its name."""

    def is_other(names: Collection[str]) -> bool:
        return any(unless in name and "/" not in name for name in names)

    def shows_other(cached: Collection[str]) -> bool:
        return is_other(cached) or (CONFIG in cached and not any(map(_has_gguf_suffix, cached)))

    if place.choice:
        return True
    if isinstance(home := place.home, HubRepository):
        names = home.files(suffices=shows_other)
        return not is_other(names) and any(map(_has_gguf_suffix, names))
    return not any(home.glob(f"*{unless}*")) and bool(gguf_files(home))


def _is_gguf_file(path: Path) -> bool:
    """Goes by the content too, since Ollama's files have no suffix."""
    with suppress(OSError), open_regular(path) as file:
        return _has_gguf_suffix(path.name) or file.read(4) in (GGUF_MAGIC, *GGML_MAGICS)
    return _has_gguf_suffix(path.name) and not path.is_dir()


def _has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")

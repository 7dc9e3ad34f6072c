"""A checkpoint that is one GGUF file, or the parts of one, on disk or on the hub."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.checkpoint.base import StoredWeights
from stoker.checkpoint.gguf.choice import choose, choose_mmproj, parts_of
from stoker.checkpoint.gguf.config import read_config
from stoker.checkpoint.gguf.generation import generation_config
from stoker.checkpoint.gguf.header import GgufHeader, read_header
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.tokenizer import GgufTokenizer
from stoker.checkpoint.hub import HubRepository, RemoteFile, Versioned
from stoker.checkpoint.reading import check_name, gguf_files
from stoker.checkpoint.tensor_files import TensorFiles, merge_headers
from stoker.checkpoint.tensors import StoredTensor, Tensor
from stoker.errors import StartError

MAX_EARLY_BYTES = 1 << 20  # of a tensor that the config needs
USE_THE_MODEL = "give the model's own GGUF file"
_TOWER = f"a vision or audio tower: {USE_THE_MODEL}, and this one to --mmproj"
_HEAD = f"a draft head, which is read only from safetensors: {USE_THE_MODEL}"
# By general.type or general.architecture.
SIDECARS = {
    "adapter": "a LoRA adapter in GGUF: give its base model, and --lora-modules the PEFT folder "
    "from which it was converted",
    "imatrix": f"an importance matrix, which only a quantiser reads: {USE_THE_MODEL}",
    "controlvector": f"a control vector: {USE_THE_MODEL}",
    **dict.fromkeys(("mmproj", "projector", "clip"), _TOWER),
    **dict.fromkeys(("eagle3", "dflash", "gemma4-assistant"), _HEAD),
}


class GgufCheckpoint(Versioned):
    """A `Checkpoint` whose configs and tokenizer are in the header of its first part.

    Its tensors keep the file's names, which its config tells how to read.
    """

    is_config_alone = False

    def __init__(self, name: str, home: Path | HubRepository, choice: str) -> None:
        """`choice` is a file in `home`, a tag, or empty."""
        self.name = name
        self._home, self._choice = home, "" if choice == "latest" else choice  # as Ollama has it
        self._hub = home if isinstance(home, HubRepository) else None
        self._remote: dict[Path, RemoteFile] = {}  # the parts whose headers came from the hub

    @cached_property
    def gguf_parts(self) -> dict[str, Path]:
        names = parts_of(self._chosen())
        if missing := [name for name in names if not self._has(name)]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            fix = "try another --revision" if self._hub else "put them all in one folder"
            raise StartError(
                f"{self.name} is in {len(names)} parts, and lacks {missing[0]}{more}: {fix}."
            )
        return {name: self._folder / name for name in names}

    @property
    def metadata(self) -> Metadata:
        return self._headers[0].metadata

    def mmproj(self, given: str | None) -> GgufCheckpoint | None:
        """Its tower's file: at a path, under a name beside the model's, or else found there."""
        if given and os.path.lexists(given):
            return GgufCheckpoint(given, Path(given).parent, Path(given).name)
        names = self._hub.files(lambda _: True) if self._hub else gguf_files(self._folder)
        own = next(iter(self.gguf_parts))
        name = given or choose_mmproj(names, own, is_one_model=bool(self._hub))
        if given and not self._has(given):
            raise StartError(f"--mmproj {given} is no file, here or beside {self.name}.")
        return GgufCheckpoint(name, self._home, name) if name else None

    def configs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        config = read_config(self._metadata, self._tensors, self._read_early)
        return config, generation_config(self._metadata)

    def optional_configs(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        return {}

    def find(self, names: Sequence[str], named_in: str | None = None) -> dict[str, Path]:
        return {}

    def was_cached_without(self, name: str) -> bool:
        return False

    def check_tokenizer(self) -> None:
        self._tokenizer.check()

    def tokenizer(self) -> GgufTokenizer:
        return self._tokenizer

    tokenizer_if_here = tokenizer

    @property
    def weights(self) -> StoredWeights:
        _check_is_model(self.metadata)
        return self.stored

    @cached_property
    def stored(self) -> StoredWeights:
        """Its tensors, also if it only goes with a model."""
        tensors = self._tensors  # whose headers say what is not here yet
        download_bytes = sum(file.size for file in self._remote.values())
        problems = self._hub.lack_of_space(download_bytes) if self._hub else []
        return StoredWeights(tensors, problems, download_bytes, self._open)

    def _open(self) -> TensorFiles:
        if self._hub and self._remote:
            self._hub.fetch(list(self.gguf_parts))
            arrived = list(map(read_header, self.gguf_parts.values()))
            if merge_headers(arrived)[0] != self._tensors:  # which the model was checked against
                raise StartError(f"{self.name} differs from what the hub said of it: try again.")
            self._headers, self._remote = arrived, {}
        return TensorFiles(self._headers)

    @cached_property
    def _headers(self) -> list[GgufHeader]:
        headers: list[GgufHeader] = []
        for number, (name, path) in enumerate(self.gguf_parts.items()):
            if self._hub and not path.is_file():
                self._remote[path] = RemoteFile(self._hub, name)
            headers.append(read_header(path, self._remote.get(path)))
            _check_part(headers[-1].metadata, number, len(self.gguf_parts), headers[0].metadata)
        return headers

    @cached_property
    def _metadata(self) -> Metadata:
        _check_is_model(self.metadata)
        return self.metadata

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors, problems = merge_headers(self._headers)
        expected = self.metadata.get("split.tensors.count", len(tensors))
        if problems:
            raise StartError(*problems)
        if not tensors:
            raise StartError(
                f"{self.name} has no tensors: a vocabulary alone can only be given to --tokenizer."
            )
        if len(self._headers) > 1 and expected != len(tensors):
            raise StartError(
                f"The parts of {self.name} have {len(tensors):,} tensors, and should have "
                f"{expected!r:.40}: download them all again."
            )
        return tensors

    @cached_property
    def _tokenizer(self) -> GgufTokenizer:
        return GgufTokenizer(self._metadata)

    def _read_early(self, name: str) -> Tensor:
        """One small tensor, without a download."""
        stored = self._tensors[name]
        if stored.num_bytes > MAX_EARLY_BYTES:
            raise StartError(f"In {self.name}, {name} is far too large: download it again.")
        if remote := self._remote.get(stored.path):
            return stored.within(remote.read(stored.offset, stored.num_bytes), 0)
        return TensorFiles(self._headers).read(name)

    def _chosen(self) -> str:
        """The name of one of the model's files."""
        if isinstance(home := self._home, Path):
            if self._choice and self._has(self._choice) and not (home / self._choice).is_dir():
                return self._choice
            if not home.is_dir():
                raise StartError(f"{self.name} is not a GGUF file: drop --load-format gguf.")
            return choose(gguf_files(home), self._choice, str(home), is_one_model=False)
        return _chosen_on_hub(home, self._choice)

    @property
    def _folder(self) -> Path:
        return self._home if isinstance(self._home, Path) else self._home.path

    def _has(self, name: str) -> bool:
        return self._hub.has(name) if self._hub else os.path.lexists(self._folder / name)


def _chosen_on_hub(hub: HubRepository, choice: str) -> str:
    def has_it(cached: Collection[str]) -> bool:  # some of the files cannot tell the default
        with suppress(StartError):
            return bool(choice and choose(cached, choice, hub.name, is_one_model=True))
        return False

    names = hub.files(suffices=has_it)
    try:
        name = choose(names, choice, hub.name, is_one_model=True)
    except StartError as error:
        if not hub.may_be_stale:
            raise
        stale = "That is as far as the cache knows: --revision main asks the hub."
        raise StartError(f"{error} {stale}") from None
    check_name(name, Path(hub.name))
    return name


def _check_is_model(metadata: Metadata) -> None:
    for key in ("general.type", "general.architecture"):
        if sidecar := SIDECARS.get(str(metadata.get(key))):
            raise StartError(f"{metadata.source} is no model, but {sidecar}.")


def _check_part(part: Metadata, number: int, count: int, first: Metadata) -> None:
    """Raises unless a file is the part that its name says, from 0, of the same model as `first`."""
    its_number, its_count = part.get("split.no", 0), part.get("split.count") or 1
    if type(its_number) is not int or type(its_count) is not int:
        raise StartError(f"In {part.source}, split.no and split.count must be whole numbers.")
    if (its_number, its_count) != (number, count):
        named = f"part {number + 1} of {count}" if count > 1 else "a whole model"
        held = f"part {its_number + 1} of {its_count}" if its_count > 1 else "a whole model"
        raise StartError(
            f"{part.source} is named as {named}, but holds {held}: keep the names that the files "
            "were published under, where those of parts end like -00001-of-00003.gguf."
        )
    if part.get("split.tensors.count") != first.get("split.tensors.count"):
        raise StartError(
            f"{part.source} is a part of another model than {first.source}: download both again."
        )

"""What PEFT writes: `adapter_config.json`, and a pair of tensors for each layer that it adapts."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.checkpoint.config import Config
from stoker.checkpoint.hub import HubRepository
from stoker.checkpoint.hub_client import Token
from stoker.checkpoint.patterns import Patterns
from stoker.checkpoint.reading import read_json, unreadable
from stoker.checkpoint.safetensors import read_header
from stoker.checkpoint.tensor_files import Header
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.errors import StartError
from stoker.weights.formats.settings import names

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MERGE = "merge the adapter into the model"
WRAPPED = ".base_layer"  # what PEFT adds to the name of a module that it wraps
MAX_RANK = 1024  # as for --max-lora-rank
MAX_PATTERNS = 4096

_FEATURES = (
    *("alora_invocation_tokens", "bias", "layer_replication", "lora_bias"),
    "trainable_token_indices",
)
# PEFT names each variant `use_x` or `x_config`, so later ones are refused too. These pass.
_PLAIN = (
    *("use_dora", "use_rslora", "astra_config", "corda_config", "eva_config", "loftq_config"),
    *("lora_ga_config", "megatron_config", "runtime_config"),
)
# The values of `init_lora_weights` that leave the base weights alone. PiSSA, for one, does not.
_PLAIN_STARTS = ("none", "true", "false", "eva", "gaussian", "mica", "nora", "orthogonal")
_CHOICES = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_PLAIN_NAME = re.compile(r"[\w.]+")
_LAYER = re.compile(r"\.(\d{1,9})(?=\.)")
# A trainer's own tensors have the adapter's name after their kind.
_FACTOR = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.[^.]+)??(?:\.weight)?")
_WHOLE = re.compile(r"(.+?)(?:\.base_layer|\.original_module|\.modules_to_save(?:\.\w+)?)?\.weight")


class Reader(Protocol):
    """Reads one of an adapter's tensors by its name."""

    def __call__(self, name: str) -> Tensor: ...


class StoredAdapter(NamedTuple):
    """An adapter as PEFT has saved it, whose tensors are not read yet."""

    config: PeftConfig
    headers: Mapping[str, TensorInfo]
    read: Reader


class StoredModule(NamedTuple):
    """The names of the tensors by which an adapter changes one module."""

    name: str
    down: str
    up: str
    magnitudes: str | None  # DoRA's
    is_table: bool  # of embeddings


class PeftConfig:
    """An adapter's config. Raises `StartError` unless it describes LoRA or DoRA."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._config = config = Config(values, CONFIG)
        self._patterns = Patterns(CONFIG)
        for exceptions in ("rank_pattern", "alpha_pattern"):
            if len(config.section(exceptions).values) > MAX_PATTERNS:
                raise config.invalid(exceptions, f"at most {MAX_PATTERNS:,} patterns")
        self._lists = {
            key: set(names(config, key))
            for key in ("target_modules", "exclude_modules")
            if not isinstance(values.get(key), str)
        }
        self._parameters = set(names(config, "target_parameters"))
        self.uses_dora = config.flag("use_dora")
        if config.text("peft_type", "LORA") != "LORA":
            raise config.invalid("peft_type", "LORA")
        if lacking := [key for key, value in values.items() if _is_lacking(key, value)]:
            raise StartError(f"It uses {' and '.join(lacking)}, which stoker lacks: {MERGE}.")
        if str(start := values.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
            raise StartError(
                f"Its init_lora_weights is {start!r:.40}, so it was trained on changed base "
                f"weights: save it as plain LoRA, or {MERGE}."
            )

    def targets(self, module: str) -> bool:
        """Whether the config adapts this module. PEFT ignores the stored weights of any other."""
        config = self._config
        if self.targets_parameter(module) or self.targets_parameter(f"{module}.weight"):
            return True
        if config.flag("ensure_weight_tying") and "lm_head" in _endings(module):
            return True
        if config.has("exclude_modules") and self._is_listed(module, "exclude_modules"):
            return False
        wanted = config.values.get("target_modules")
        if not wanted or str(wanted).lower() == "all-linear":
            return True
        if not self._is_listed(module, "target_modules"):
            return False
        return isinstance(wanted, str) or module in wanted or self._is_in_chosen_layer(module)

    def targets_parameter(self, name: str) -> bool:
        return not self._parameters.isdisjoint(_endings(name))

    def _is_listed(self, module: str, key: str) -> bool:
        """The value is one pattern for the whole name, or a list of endings."""
        if isinstance(pattern := self._config.values[key], str):
            return self._patterns.match(pattern, module, whole=True)
        return not self._lists[key].isdisjoint(_endings(module))

    def _is_in_chosen_layer(self, module: str) -> bool:
        layers = self._config.values.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers or []
        if not isinstance(layers, list):
            raise self._config.invalid("layers_to_transform", "a layer's number or a list of them")
        if not layers:
            return True
        given = self._config.values.get("layers_pattern") or r"[^.]*"
        stacks = [given] if isinstance(given, str) else names(self._config, "layers_pattern")
        for number in _LAYER.finditer(module):
            before = module[: number.start()]
            if any(self._patterns.match(rf"(.*\.)?({stack})$", before) for stack in stacks):
                return int(number[1]) in layers
        return False

    def rank(self, module: str) -> int:
        config, key = self._setting(module, "r", "rank_pattern")
        return config.count(key, maximum=MAX_RANK)

    def scale(self, module: str) -> float:
        config, key = self._setting(module, "lora_alpha", "alpha_pattern")
        rank = self.rank(module)
        return config.number(key) / (math.sqrt(rank) if self._config.flag("use_rslora") else rank)

    def _setting(self, module: str, key: str, exceptions: str) -> tuple[Config, str]:
        """The first pattern that matches the end of the module's name overrides the key."""
        patterns = self._config.section(exceptions)
        module += ".weight" * self.targets_parameter(f"{module}.weight")
        endings = _endings(module)
        for pattern in patterns.values:
            # PEFT writes a plain name for each module, and those need no search.
            if pattern in endings or (
                not _PLAIN_NAME.fullmatch(pattern)
                and self._patterns.match(rf"(.*\.)?({pattern})$", module)
            ):
                return patterns, pattern
        return self._config, key


def _endings(module: str) -> list[str]:
    return [module, *(module[at + 1 :] for at, each in enumerate(module) if each == ".")]


def _is_lacking(key: str, value: object) -> bool:
    if re.fullmatch(r"use_\w+|\w+_config", key) and key not in _PLAIN:
        return bool(value) or value == {}  # which is a variant with its default settings
    return bool(key in _FEATURES and value and value != "none")


def contents(files: StoredAdapter) -> tuple[dict[str, StoredModule], dict[str, str]]:
    """The modules that it adapts, and the module of each tensor that is a layer's whole weight."""
    found: dict[str, dict[str, str]] = {}
    whole: dict[str, str] = {}
    for name in sorted(files.headers):
        own = name.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(own):
            if (twin := found.setdefault(match[1], {}).setdefault(match[2], name)) != name:
                raise StartError(
                    f"It holds both {twin!r:.200} and {name!r:.200}: save one adapter."
                )
        elif match := _WHOLE.fullmatch(own):
            whole[name] = match[1]
        else:
            raise StartError(f"It holds {name!r:.200}, and a slot has no room for that: {MERGE}.")
    if not found:
        raise StartError("It holds no lora_A and lora_B: save it again.")
    uses_dora = files.config.uses_dora
    return {module: _module(module, each, uses_dora) for module, each in found.items()}, whole


def _module(name: str, tensors: dict[str, str], uses_dora: bool) -> StoredModule:
    is_table = not tensors.keys().isdisjoint(["embedding_A", "embedding_B"])
    down, up = (f"{'embedding_' * is_table}{each}" for each in "AB")
    if tensors.keys() != {down, up, *["magnitude_vector"] * uses_dora}:
        held = " and ".join(f"lora_{each}" for each in tensors)
        raise StartError(
            f"It has {held} of {name!r:.200}, which is not what "
            f"{'DoRA' if uses_dora else 'LoRA'} needs: save it again."
        )
    return StoredModule(name, tensors[down], tensors[up], tensors.get("magnitude_vector"), is_table)


def in_memory(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> StoredAdapter:
    """An adapter from a trainer, all of whose tensors apply, whatever its config calls them."""
    config = {key: value for key, value in config.items() if key not in _CHOICES}
    headers = {name: TensorInfo(each.dtype, each.array.shape) for name, each in tensors.items()}
    return StoredAdapter(PeftConfig(config), headers, lambda name: tensors[name])


def open_files(place: str, hub_cache: str | None, token: Token) -> StoredAdapter:
    """Open a folder or a hub name. The config is checked before the weights are downloaded."""
    folder, hub = Path(os.path.expanduser(place)), None  # noqa: PTH111 (Path needs a home)
    if not (place and os.path.isdir(folder)):  # noqa: PTH112 (Path raises for a long name)
        if place.lower().endswith(".gguf"):
            raise StartError("An adapter in GGUF is not read: give the folder that PEFT has saved.")
        if os.path.lexists(folder) or not re.fullmatch(r"\w[\w.-]{,95}/\w[\w.-]{,95}", place):
            raise StartError(f"{place!r:.200} is not a folder: give the one that holds {CONFIG}.")
        hub = HubRepository(place, None, hub_cache, token)

    def path_of(name: str, fix: str) -> Path:
        if hub:
            hub.fetch([name], [name])
        if not os.path.lexists(path := (hub.path if hub else folder) / name):
            raise StartError(f"{place!r:.200} has no {name}: {fix}.")
        return path

    # A named adapter, like each checkpoint of a training run, is saved in a subfolder.
    inner = None if hub else max(folder.glob(f"*/{CONFIG}"), default=None)
    example = f", such as {str(inner.parent)!r:.200}" if inner else ""
    config = PeftConfig(read_json(path_of(CONFIG, f"give the folder that PEFT has saved{example}")))
    no_pickles = "pickles such as adapter_model.bin are never read, so save it as safetensors"
    header = read_header(path_of(WEIGHTS, no_pickles))
    if header.problem:
        raise StartError(header.problem)
    if hub:
        hub.check_for_update(f"run `hf download {place}`, and load it again")
    return StoredAdapter(config, header.tensors, partial(_read, header))


def _read(header: Header, name: str) -> Tensor:
    """Read a tensor, unmapped: a trainer may rewrite the file, and a cut map ends the process."""
    stored = header.tensors[name]
    try:
        array = np.fromfile(stored.path, stored.storage, math.prod(stored.shape), "", stored.offset)
    except OSError as error:
        raise unreadable(stored.path, error) from None
    header.check_unchanged()
    return Tensor(stored.dtype, array.reshape(stored.shape))

"""The files in which sentence-transformers says what follows the transformer."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import MAX_COUNT, Config
from stoker.checkpoint.files import CONFIG, WEIGHTS, ModelFiles
from stoker.checkpoint.reading import check_name, read_any_json, read_json
from stoker.checkpoint.safetensors import Safetensors, read_header
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.errors import StartError

MODULES = "modules.json"
CONFIGS = (
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
)

ORDER = re.compile(r"Transformer( Pooling( Dense){,4}( Normalize)?)?")
MAX_DENSE_WEIGHTS = 2**26  # of one module. They are read before the memory is planned.
METHODS = {"cls": "first", "lasttoken": "last", "mean": "mean", "max": "max"}
OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class Dense(NamedTuple):
    matrix: NDArray[np.float32]
    bias: NDArray[np.float32]
    activation: str


@dataclass(frozen=True)
class SentenceModules:
    modes: tuple[str, ...] | None = None  # of the pooling module, if there is one
    dense: tuple[Dense, ...] = ()
    normalises: bool = True
    max_tokens: int = MAX_COUNT
    lower_case: bool = False
    dimensions: int | None = None
    activation: str | None = None  # of a cross-encoder's score

    @property
    def method(self) -> str | None:
        if self.modes is not None and (len(self.modes) != 1 or self.modes[0] not in METHODS):
            raise StartError(
                f"This model pools by {' and '.join(self.modes) or 'no mode'}, but only one of "
                f"{', '.join(METHODS)} is supported: choose that with --pooler-config.pooling_type."
            )
        return METHODS[self.modes[0]] if self.modes else None


def list_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Each module's class and folder, in order. There are none in other models."""
    if (path := files.find([MODULES]).get(MODULES)) is None:
        return []
    entries = read_any_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise StartError(f"{path} must hold a JSON list of objects.")
    modules = []
    for entry in (Config(entry, MODULES) for entry in entries):
        check_name(entry.text("path", ""), path)
        modules.append((entry.text("type").rpartition(".")[2], entry.text("path", "")))
    return [(kind, folder) for kind, folder in modules if kind != "Dropout"]


def read_modules(files: ModelFiles, modules: list[tuple[str, str]]) -> SentenceModules:
    if not modules:
        return SentenceModules()
    kinds = [kind for kind, _ in modules]
    if not ORDER.fullmatch(" ".join(kinds)):
        raise StartError(
            f"{MODULES} lists {', '.join(kinds):.200}, but only Transformer, Pooling, up to four "
            "Dense and Normalize are supported, in that order: choose another model."
        )
    found = files.optional_configs(CONFIGS)
    text, model, tokenizer = (Config(found.get(name, {}), name) for name in CONFIGS)
    length = tokenizer.values.get("model_max_length")  # a huge one stands for none
    length = length if type(length) is int and 0 < length <= MAX_COUNT else MAX_COUNT
    if prompt := model.section("prompts").values.get(model.text("default_prompt_name", "")):
        logging.getLogger("stoker").warning(
            f"This model's default prompt, {prompt!r:.200}, is not added: start inputs with it."
        )
    result = SentenceModules(
        max_tokens=text.count("max_seq_length", length),
        lower_case=text.flag("do_lower_case"),
        dimensions=model.count("truncate_dim") if model.has("truncate_dim") else None,
        activation=model.text("activation_fn") if model.has("activation_fn") else None,
    )
    if "Pooling" not in kinds:
        return result
    return replace(
        result,
        modes=_modes(_config(files, modules[1][1])),
        dense=tuple(_dense(files, folder) for kind, folder in modules if kind == "Dense"),
        normalises="Normalize" in kinds,
    )


def _config(files: ModelFiles, folder: str) -> Config:
    name = str(PurePosixPath(folder, CONFIG))
    if (path := files.find([name], MODULES).get(name)) is None:
        raise StartError(f"{files.name} lacks {name}, which {MODULES} names: download it again.")
    return Config(read_json(path), name)


def _modes(config: Config) -> tuple[str, ...]:
    if given := config.values.get("pooling_mode"):
        return tuple(map(str, given if isinstance(given, list) else [given]))
    keys = (key for key in config.values if key.startswith("pooling_mode_") and config.flag(key))
    return tuple(OLDER_MODES.get(mode := key.removeprefix("pooling_mode_"), mode) for key in keys)


def _dense(files: ModelFiles, folder: str) -> Dense:
    config, name = _config(files, folder), str(PurePosixPath(folder, WEIGHTS))
    if config.flag("use_residual"):
        raise config.invalid("use_residual", "false")
    if (path := files.find([name], MODULES).get(name)) is None:
        raise StartError(
            f"{files.name} lacks {name}, and pickles are never read: use a copy of the model that "
            "has it."
        )
    stored, inputs = Safetensors([read_header(path)]), config.count("in_features")
    outputs = config.count("out_features", maximum=MAX_DENSE_WEIGHTS // inputs)

    def read(tensor: str, *shape: int) -> NDArray[np.float32]:
        header = stored.tensors.get(tensor)
        if header is None or header.shape != shape or header.dtype not in FLOAT_BYTES:
            raise StartError(f"{path} must hold {tensor}, floats of the shape {list(shape)}.")
        values = stored.read(tensor).float32()
        stored.release()
        return values

    return Dense(
        read("linear.weight", outputs, inputs),
        read("linear.bias", outputs) if config.flag("bias", True) else np.zeros(1, np.float32),
        config.text("activation_function", "Tanh"),
    )

"""The values of the flags about LoRA adapters."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stoker.config import types
from stoker.records import Record

_FIELDS = {"name", "path", "lora_name", "lora_path"}


class LoraModule(Record):
    """An adapter that `--lora-modules` names."""

    name: str
    path: str
    base_model_name: str | None = None


def _module(given: Any) -> LoraModule:
    """Reads vLLM's JSON, SGLang's, `name=path`, or a path that is its own name."""
    if isinstance(given, LoraModule):
        return given
    if isinstance(given, Mapping):
        fields = {str(key).removeprefix("lora_"): value for key, value in given.items()}
        fields.pop("pinned", None)  # slots go to whichever adapters are in use
        fields.pop("is_3d_lora_weight", None)  # the tensors show their layout
    else:
        name, equals, path = types.TEXT.convert(given).partition("=")
        fields = {"name": name, "path": path if equals else name}
    module = LoraModule(**fields)
    base = module.base_model_name and types.TEXT.convert(module.base_model_name)
    return LoraModule(types.TEXT.convert(module.name), types.PATH.convert(module.path), base)


def _entries(value: Any) -> Iterator[Any]:
    """Flattens lists, maps from names to paths, and the JSON of either."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = json.loads(value)
    if isinstance(value, list | tuple):
        for each in value:
            yield from _entries(each)
    elif isinstance(value, Mapping) and not value.keys() & _FIELDS:
        yield from ({"name": name, "path": path} for name, path in value.items())
    else:
        yield value


def _modules(value: Any) -> list[LoraModule]:
    modules = [_module(each) for each in _entries(value)]
    if len({module.name for module in modules}) < len(modules):
        raise ValueError
    return modules


def _targets(value: Any) -> list[str]:
    return [name.strip() for each in types.NAMES.convert(value) for name in each.split(",")]


MODULES = types.FlagType(
    "NAME=PATH...",
    'name=path or {"name": ..., "path": ...}, with no name twice',
    _modules,
    words="many",
)
TARGETS = types.FlagType("NAME...", "the names of layers, or all", _targets, words="many")

"""Reading the values that several formats have in `quantization_config`.

Among them are the keys that GPTQModel adds to the config of each method that it writes.
"""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Callable
from typing import Generic, TypeVar

from stoker.checkpoint.config import Config
from stoker.checkpoint.patterns import Patterns
from stoker.checkpoint.quantized import GROUP_MULTIPLE
from stoker.errors import StartError
from stoker.weights.formats.scheme import Module, Scheme

S = TypeVar("S", bound=Scheme)

MAX_SCHEMES = 64  # each is tried on each matrix
MODULE_KEYS = ("bits", "group_size", "sym", "desc_act")  # others concern only the quantiser


def unsupported(settings: Config, key: str, supported: str) -> StartError:
    found = json.dumps(settings.values.get(key), default=str)[:80]
    return StartError(
        f"In {settings.source}, {key} is {found}, but stoker supports only {supported}: "
        "use such a checkpoint, or the 16-bit one with --quantization."
    )


def names(settings: Config, *keys: str) -> list[str]:
    """The entries of all of these lists."""
    found = []
    for key in filter(settings.has, keys):
        entries = settings.values[key]
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise settings.invalid(key, "a list of names")
        found += entries
    return found


def group_size(settings: Config, default: int | None = None) -> int:
    """How many inputs share a scale, or 0 for all of them."""
    size = max(settings.count("group_size", default, minimum=-1), 0)
    if size % GROUP_MULTIPLE:
        raise unsupported(settings, "group_size", f"multiples of {GROUP_MULTIPLE}, and -1")
    return size


def block_size(settings: Config, key: str) -> tuple[int, int]:
    """The outputs and the inputs of a block that shares a scale."""
    match settings.values.get(key):
        case [int(outputs), int(inputs)] if 0 < outputs < 2**31 and 0 < inputs < 2**31:
            if inputs % GROUP_MULTIPLE:
                raise unsupported(settings, key, f"widths that are multiples of {GROUP_MULTIPLE}")
            return outputs, inputs
    raise settings.invalid(key, "two positive whole numbers")


def refuse_additions(settings: Config) -> None:
    """Refuses the settings that need more at run time than a product with the stored matrix."""
    if settings.values.get("rotation"):
        raise unsupported(settings, "rotation", "checkpoints that need no Hadamard transform")
    if settings.values.get("adapter"):
        raise unsupported(settings, "adapter", "adapters that are given with --lora-modules")
    if settings.text("pack_dtype", "int32").removeprefix("torch.") != "int32":
        raise unsupported(settings, "pack_dtype", "int32")


class ByModule(Generic[S]):
    """The scheme of each module, where a config gives them different settings.

    `dynamic` maps patterns of module names to other settings, or after `-:` to none at all.
    """

    def __init__(self, settings: Config, scheme_of: Callable[[Config], S]) -> None:
        refuse_additions(settings)
        self.usual, self._matcher = scheme_of(settings), Patterns(settings.source)
        dynamic = settings.section("dynamic")
        self._rules: dict[str, S | None] = {
            key[2:]: None for key in dynamic.values if key.startswith("-:")
        }
        for key in dynamic.values:
            if not key.startswith("-:"):
                rule = dynamic.section(key)
                own = {name: rule.values[name] for name in MODULE_KEYS if rule.has(name)}
                changed = Config(ChainMap(own, settings.values), rule.source)  # type: ignore[arg-type]
                self._rules.setdefault(key.removeprefix("+:"), scheme_of(changed))
        self.schemes = list(dict.fromkeys([self.usual, *filter(None, self._rules.values())]))
        if len(self.schemes) > MAX_SCHEMES:
            raise settings.invalid("dynamic", f"at most {MAX_SCHEMES} different settings")

    def foreseeing(
        self, usual: Callable[[Module], Scheme | None]
    ) -> Callable[[Module], Scheme | None]:
        def foresee(module: Module) -> Scheme | None:
            ruled = (
                scheme
                for pattern, scheme in self._rules.items()
                if any(self._matcher.match(pattern, name) for name in module.names)
            )
            return usual(module) and next(ruled, self.usual)

        return foresee

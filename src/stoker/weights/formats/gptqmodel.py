"""The keys that GPTQModel adds to the config of each method that it writes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from typing import Generic, TypeVar

from stoker.checkpoint.config import Config
from stoker.checkpoint.patterns import Patterns
from stoker.weights.formats.scheme import Module, Scheme
from stoker.weights.formats.settings import unsupported

S = TypeVar("S", bound=Scheme)

MAX_SCHEMES = 64  # each is tried on each matrix
MODULE_KEYS = ("bits", "group_size", "sym", "desc_act")  # others concern only the quantiser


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

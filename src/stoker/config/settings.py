"""The dataclass base that turns flags into checked fields."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, NoReturn, TypeVar

from stoker.config.flags import FieldFlag, Flag, Foreign, Translated, keyword_of, suggestion
from stoker.config.foreign import foreign_flags
from stoker.config.types import FlagType
from stoker.errors import Problems, StartError

SomeSettings = TypeVar("SomeSettings", bound="Settings")


def option(flag_type: FlagType, default: Any, help: str, *, also: str = "") -> Any:
    """A field that is a flag too. A callable `default` is a factory; `also` has other spellings."""
    metadata = {"type": flag_type, "help": help, "also": also}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(init=False, repr=False, eq=False)
class Settings:
    """The base of a group of checked settings, whose fields are made by `option`.

    Takes every spelling of every flag as a keyword, and checks it. None counts as absent.

    The command line passes its keywords with their dashes ("--seed"), so that each message names
    a setting the way that its user wrote it.

    Each subclass is a frozen dataclass. They share the methods below, because generating those
    for each class would slow every start.
    """

    compat_flags: ClassVar[tuple[Translated, ...]] = ()

    def __init_subclass__(cls) -> None:
        dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, /, **keywords: Any) -> None:
        values, notices = self.read(keywords)
        vars(self).update(values)
        for notice in notices:
            logging.getLogger("stoker").warning("%s", notice)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(shown)})"

    @classmethod
    def read(cls, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The values of the fields, and the notices. Each keyword is checked on its own."""
        flags = cls.flags()
        by_keyword = {keyword_of(name): flag for flag in flags for name in flag.names}
        values = {
            keyword_of(flag.names[0]): flag.default for flag in flags if type(flag) is FieldFlag
        }
        notices, problems = [], Problems()
        for name, given in keywords.items():
            flag = by_keyword.get(keyword_of(name)) or _foreign_flag(cls, name)
            if flag is None:
                known = {*by_keyword, *foreign_flags(cls)} - {name}
                problems.append(f"Unknown setting {name!r}{suggestion(name, known)}")
            elif given is not None:
                with problems.gathering():
                    value = flag.type.read(name, given)
                    if isinstance(flag, Foreign):
                        notices += flag.judge(name, value)
                    elif isinstance(flag, Translated):
                        _merge(values, flag.to_fields(value))
                    else:
                        _merge(values, {keyword_of(flag.names[0]): value})
        problems.raise_if_any()
        return values, notices

    @classmethod
    def within(cls: type[SomeSettings], flag: str, values: Mapping[str, Any]) -> SomeSettings:
        """Creates the settings from the keys of one JSON flag, which errors then name."""
        try:
            return cls(**{str(key): value for key, value in values.items()})
        except StartError as error:
            raise StartError(*(f"{flag}: {problem}" for problem in error.problems)) from None

    @classmethod
    def flags(cls) -> list[Flag]:
        """Those that work."""
        return [*map(_flag_of, dataclasses.fields(cls)), *cls.compat_flags]


def _foreign_flag(group: type[Settings], name: str) -> Foreign | None:
    """A short spelling is no keyword: `-n` is --nnodes, but `LLM(n=4)` is a mistake."""
    flag = foreign_flags(group).get(keyword_of(name))
    return None if flag and f"-{name}" in flag.names else flag


def _flag_of(field: dataclasses.Field[Any]) -> FieldFlag:
    spellings = f"--{field.name.replace('_', '-')} {field.metadata['also']}"
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return FieldFlag(spellings, field.metadata["type"], field.metadata["help"], default)


def _merge(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """The later flag wins, but two flags may each add keys to one JSON field."""
    for field, value in changes.items():
        values[field] = values[field] | value if isinstance(value, dict) else value

"""The three sorts of flag, and the spelling of their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from stoker.config.types import SWITCH, FlagType
from stoker.errors import StartError
from stoker.records import Frozen

_BLANKS = ("", "[]", "['']", "{}")
_FILLERS = ("", "enable", "use", "num", "size")  # words that are easily added or left out


class Flag(Frozen):
    """A command-line flag, which is also a keyword of its `Settings` class."""

    spellings: str  # separated by spaces, the main one first
    type: FlagType
    help: str

    @property
    def names(self) -> list[str]:
        return self.spellings.split()


class FieldFlag(Flag):
    """A flag that sets the field of the same name."""

    default: Any = None


class Translated(Flag):
    """Another engine's way to set one of our fields."""

    to_fields: Callable[[Any], dict[str, Any]]


class Foreign(Flag):
    """Another engine's flag that does nothing here. `help` is the reason."""

    is_refused: bool  # otherwise it is accepted with a notice
    neutral: list[str]  # values that ask for what stoker does anyway, and pass in silence
    harmless: list[str]  # values of a refused flag that only get the notice

    def judge(self, name: str, value: Any) -> list[str]:
        """The notice for a value, if any. Raises if it cannot be ignored."""
        word = str(value).lower().removesuffix(".0")
        if word in (*_BLANKS, *(self.neutral or ("none", "false"))):
            return []
        if self.type is SWITCH and not value:
            name = f"--no-{name[2:]}" if name.startswith("--") else f"{name}=False"
        elif self.type is not SWITCH and self.neutral and "false" not in self.neutral:
            # Only a value that decides the outcome is shown: the others may be secrets.
            name = f"{name} {value}" if name.startswith("-") else f"{name}={value!r}"
        if self.is_refused and word not in self.harmless:
            raise StartError(f"{name} is not supported: {self.help}.")
        return [f"{name} has no effect: {self.help}."]


def keyword_of(name: str) -> str:
    """A flag's name as a Python keyword: `--top-p` is `top_p`."""
    return name.lstrip("-").replace("-", "_")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a sentence that says `name` is unknown. It offers only a near miss."""
    from difflib import SequenceMatcher, get_close_matches

    typed = keyword_of(name).lower()
    by_keyword = {keyword_of(candidate): candidate for candidate in known}
    for close in get_close_matches(typed, by_keyword, n=3, cutoff=0.75):
        # Shared words make any two names alike, as in moe_backend and lora_backend.
        given, meant = _other_words(typed, close), _other_words(close, typed)
        if given + meant in _FILLERS or SequenceMatcher(None, given, meant).ratio() > 0.65:
            return f"; did you mean {by_keyword[close]}?"
    return "."


def _other_words(keyword: str, other: str) -> str:
    return "".join(word for word in keyword.split("_") if word not in other.split("_"))

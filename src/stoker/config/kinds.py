"""Kinds of value. Each reads both the text of a command line and the Python value itself."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from stoker.errors import StartError

TRUTH = {"true": True, "false": False}


@dataclass(frozen=True)
class Kind:
    placeholder: str  # stands for the value in --help
    expects: str  # completes "X must be ..."
    convert: Callable[[Any], Any]  # raises ValueError or TypeError
    words: Literal["none", "one", "many"] = "one"  # how many follow the flag
    has_keys: bool = False  # `--flag.key value` sets one key
    # What follows if a flag that guards the server has no value. A blank is then an error.
    if_blank: str = ""

    def read(self, name: str, value: Any) -> Any:
        try:
            return self.convert(value)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise StartError(f"{name} must be {self.expects}, not {value!r:.80}.") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _boolean(value: Any) -> bool:
    if isinstance(value, str):
        value = TRUTH.get(value.strip().lower())
    _require(value in (True, False))
    return bool(value)


def _text(value: Any) -> str:
    text = os.fsdecode(value)
    _require(bool(text) and "\0" not in text)
    return text


def _path(value: Any) -> str:
    """No shell expands the `~` of `--flag=~/x`, of a config file or of a keyword."""
    return os.path.expanduser(_text(value))  # noqa: PTH111 (Path would also rewrite "./x")


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in _items(value)]


def _json_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    _require(isinstance(parsed, Mapping))
    return dict(parsed)


def _whole(value: Any) -> int:
    """`k m g t` are powers of 1000, and `K M G T` powers of 1024."""
    _require(not isinstance(value, bool))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return operator.index(value)
    if match := re.fullmatch(r"(\d+)([KMGT])", value.strip()):
        return int(match[1]) << 10 * (1 + "KMGT".index(match[2]))
    if match := re.fullmatch(r"(\d+)(?:\.(\d+))?([kmgt])", value.strip()):
        zeros = 3 * (1 + "kmgt".index(match[3]))
        return int(match[1] + (match[2] or "").ljust(zeros, "0")[:zeros])
    if re.search("[.eE]", value):
        _require(float(value).is_integer())
        return int(float(value))
    return int(value)


def integer(low: int, high: int | None = None) -> Kind:
    def convert(value: Any) -> int:
        whole = _whole(value)
        _require(low <= whole < 2**63 if high is None else low <= whole <= high)
        return whole

    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    return Kind("N", f"a whole number {span}", convert)


def number(expects: str, holds: Callable[[float], bool]) -> Kind:
    def convert(value: Any) -> float:
        _require(not isinstance(value, bool))
        real = float(value)
        _require(math.isfinite(real) and holds(real))
        return real

    return Kind("X", expects, convert)


def choice(*options: str, **synonyms: str) -> Kind:
    def convert(value: Any) -> str:
        name = str(value).lower().removeprefix("torch.")  # a torch.dtype counts as its name
        name = synonyms.get(name, name)
        _require(name in options)
        return name

    return Kind("{" + ",".join(options) + "}", "one of " + ", ".join(options), convert)


def or_none(kind: Kind, *words: str) -> Kind:
    """`kind`, for which each of `words` means that there is no value."""

    def convert(value: Any) -> Any:
        return None if str(value).lower() in words else kind.convert(value)

    return replace(kind, convert=convert)


def guard(kind: Kind, if_blank: str) -> Kind:
    return replace(kind, if_blank=if_blank)


SWITCH = Kind("", "true or false", _boolean, words="none")
TEXT = Kind("TEXT", "text that is not empty", _text)
MAYBE_EMPTY_TEXT = Kind("TEXT", "text", os.fsdecode)
PATH = Kind("PATH", "a name or a path", _path)
NAMES = Kind("NAME...", "one or more names", _texts, words="many")
JSON = Kind("JSON", 'a JSON object such as {"key": 1}', _json_object, has_keys=True)
COUNT = integer(1)
BYTES = Kind("BYTES", "a number of bytes such as 500m or 4G", COUNT.convert)
BYTES_OR_ZERO = replace(BYTES, convert=integer(0).convert)
LENGTH = or_none(
    Kind("N", "auto or a number of tokens such as 4096, 25.6k or 32K", COUNT.convert), "auto", "-1"
)
POSITIVE = number("a number above 0", lambda real: real > 0)
FRACTION = number("a number above 0 and at most 1", lambda real: 0 < real <= 1)
# For flags whose value stoker does not use.
ANY = Kind("VALUE", "anything", lambda value: value, has_keys=True)
ANY_LIST = Kind("VALUE...", "anything", _items, words="many")

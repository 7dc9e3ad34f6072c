"""A checkpoint's config, read so that a bad value is a sentence instead of a traceback."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from stoker.errors import StartError

MAX_COUNT = 2**31 - 1
MAX_NUMBER = 1e30  # well within float32
GGUF = "gguf"  # a section that only the config of a GGUF file has
GGUF_SOURCE = "the GGUF file"
MMPROJ_ARCHITECTURES = (
    "qwen2vl",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen35",
    "qwen35moe",
)  # may have towers


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` applied, also within nested objects."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if nested else value
    return result


class Config:
    """Typed access to `config.json` or an object within it. A null takes the caller's default."""

    def __init__(self, values: Mapping[str, Any], source: str | None = None) -> None:
        self.values = values
        self.source = source or (GGUF_SOURCE if GGUF in values else "config.json")

    def with_defaults(self, **defaults: Any) -> Config:
        """For keys that are absent. A key that is null stays null."""
        return Config({**defaults, **self.values}, self.source)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = MAX_COUNT
    ) -> int:
        value = self._get(key, default)
        if type(value) in (int, float) and value > maximum:
            raise self.invalid(key, f"at most {maximum}", default)
        if type(value) not in (int, float) or not minimum <= value or value % 1:
            raise self.invalid(key, f"a whole number from {minimum}", default)
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not value > 0:
            raise self.invalid(key, "a positive number")
        if not 1 / MAX_NUMBER <= value <= MAX_NUMBER:
            raise self.invalid(key, f"between {1 / MAX_NUMBER:g} and {MAX_NUMBER:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def section(self, key: str) -> Config:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Config(value, f"{self.source} ({key:.200})")

    def token_ids(self, key: str) -> list[int]:
        value = self._get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token_id) in (int, float) and token_id % 1 == 0 for token_id in ids):
            raise self.invalid(key, "a token id or a list of them")
        return [int(token_id) for token_id in ids]

    def invalid(self, key: str, expected: str, derived: int | None = None) -> StartError:
        """`derived` is what other keys make of this one, where it is absent."""
        found = json.dumps(self.values.get(key), default=str)[:80]
        if derived is not None and not self.has(key):
            found = f"absent, and the other sizes make it {derived}"
        match self.values.get(GGUF):
            case {"keys": dict(stored)} if key in stored:
                key = f"{stored[key]} ({key})"
        return StartError(f"In {self.source}, {key:.200} must be {expected}, but is {found}.")

    def _get(self, key: str, default: Any) -> Any:
        if self.has(key):
            return self.values[key]
        if default is None:
            source = "The GGUF file" if self.source == GGUF_SOURCE else self.source
            raise StartError(f"{source} lacks {key}, which this model needs.")
        return default

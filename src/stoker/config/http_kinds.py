"""Kinds of value that only the HTTP server's flags have."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from typing import Any

from stoker.config.kinds import ANY_LIST, NAMES, TEXT, Kind
from stoker.errors import StartError


class _Secret(Kind):
    """Its error does not quote the value."""

    def read(self, name: str, value: Any) -> Any:
        try:
            return super().read(name, value)
        except StartError:
            raise StartError(f"{name} must be {self.expects}.") from None


def _matching(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII):
        return match
    raise ValueError


def _keys(value: Any) -> list[str]:
    """A key that was read from a file often ends in a newline, which no header can hold."""
    return [_matching("[ -~]+", os.fsdecode(key).strip())[0] for key in ANY_LIST.convert(value)]


def _list_of(placeholder: str, expects: str, convert: Callable[[str], str]) -> Kind:
    """The items are words, or one JSON list as in vLLM."""

    def convert_all(value: Any) -> list[str]:
        words = NAMES.convert(value)
        if len(words) == 1 and re.match(r'\s*\[\s*["\]]', words[0]):
            words = NAMES.convert(json.loads(words[0]))
        return [convert(word) for word in words]

    return Kind(placeholder, expects, convert_all, words="many")


def _host(word: str) -> str:
    return _matching(r"(?:https?://)?(\*|(?:\*\.)?[\w.-]+)(?::\d+)?/?", word.lower())[1]


def _origin(word: str) -> str:
    origin = _matching(r"\*|null|[\w+.-]+://[\w.:\[\]-]*", re.sub(r"(?<!/)/$", "", word))[0]
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower())


def _prefix(value: Any) -> str | None:
    path = _matching(r"([\w.~@:+=,-]+(/|$))*", os.fsdecode(value).strip("/"))[0]
    return f"/{path}" if path else None


KEYS = _Secret(
    "KEY...",
    "one or more keys, each one line of ASCII text that is not blank",
    _keys,
    words="many",
    if_blank="let anyone in without a key",
)
PASSWORD = _Secret("TEXT", TEXT.expects, TEXT.convert)
HOSTS = _list_of("NAME...", "names such as llm.example.com, *.example.com or *", _host)
ORIGINS = _list_of("ORIGIN...", "origins such as https://example.com, or *", _origin)
WORDS = _list_of("NAME...", "names, or a JSON list", lambda word: _matching(r"[\w*-]+", word)[0])
PREFIX = Kind("PATH", "the start of a URL's path, such as /llm", _prefix)

"""Matching a config's regular expressions within a time limit, as a bad one may never end."""

from __future__ import annotations

import re
import time
from typing import Any

from stoker.errors import StartError

MAX_SECONDS = 3.0  # of processor time, for all the patterns of one config
MAX_LENGTH = 10_000
_CHOICE = re.compile(r"[*+?{|]")
_COUNT = re.compile(r"\{(\d+)")
_MAX_UNROLLED = 100_000  # `regex` compiles a counted repeat by writing it out


class Patterns:
    """The patterns of one config, which share a budget of time for compiling and matching."""

    def __init__(self, source: str) -> None:
        self._source, self._seconds_left = source, MAX_SECONDS
        self._compiled: dict[str, Any] = {}

    def match(self, pattern: str, name: str, *, whole: bool = False) -> bool:
        """Whether it matches the start of `name`, or with `whole` all of it. May raise."""
        began = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._compiled[pattern] = self._compile(pattern)
            compiled = self._compiled[pattern]
            match = compiled.fullmatch if whole else compiled.match
            if isinstance(compiled, re.Pattern):
                return bool(match(name))
            return bool(match(name, timeout=MAX_SECONDS))
        except TimeoutError:
            raise StartError(
                f"The patterns in {self._source}, such as {pattern!r:.80}, take more than "
                f"{MAX_SECONDS:g} seconds to match: simplify them."
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - began

    def _compile(self, pattern: str) -> Any:
        try:
            unrolled = len(pattern)
            for count in _COUNT.findall(pattern[:MAX_LENGTH]):
                unrolled *= int(count[:9]) or 1
            if len(pattern) > MAX_LENGTH or unrolled > _MAX_UNROLLED:
                raise OverflowError("it is too long")
            plain = re.compile(pattern)
            if not _CHOICE.search(pattern):  # so it cannot backtrack
                return plain
            import regex

            return regex.compile(pattern)
        except Exception as error:  # the two libraries' errors share no base class
            raise StartError(
                f"In {self._source}, {pattern!r:.80} is not a usable regular expression ({error})."
            ) from None
